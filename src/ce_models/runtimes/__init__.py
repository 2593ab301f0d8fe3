"""Runtimes that run a network on one tile: compiled int8 on the CPU, or torch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from ce_core.devices import has_cuda_driver
from ce_core.errors import InputError

if TYPE_CHECKING:
    from torch import nn

Runtime = Callable[[np.ndarray], list[np.ndarray]]
"""Maps an (H, W, 3) RGB array of `Program.input_dtype` to the network's outputs."""

DEVICES = ("auto", "cpu", "cuda", "reference")

_runtime_lock = threading.Lock()
_torch_runtimes: WeakValueDictionary[tuple[str, str], Runtime] = WeakValueDictionary()


@dataclass(frozen=True)
class Program:
    """Describes a network, which is built only if no compiled graph or loaded runtime exists."""

    cache_key: str
    """Hash of everything that determines the compiled graph."""
    build_network: Callable[[], "nn.Module"]
    """Returns the network with its BatchNorm layers folded."""
    input_shape: tuple[int, ...] = (1, -1, -1, 3)
    is_patched: bool = False
    input_dtype: str = "uint8"


def open_runtime(program: Program, device: str, threads: int) -> Runtime:
    """Device `cpu` is int8 on OpenVINO, and `reference` is float32 torch on the CPU.

    `threads=0` uses all cores. With torch, all callers of the same program share one runtime, which
    batches their tiles.
    """
    if (device := resolve_device(device)) == "cpu":
        from ce_models.runtimes.compiled import CompiledRuntime

        return CompiledRuntime(program, threads)
    from ce_models.runtimes.eager import EagerRuntime

    with _runtime_lock:
        if not (runtime := _torch_runtimes.get((program.cache_key, device))):
            is_gpu = device == "cuda"
            runtime = EagerRuntime(
                program, "cuda" if is_gpu else "cpu", threads, use_float16=is_gpu
            )
            _torch_runtimes[program.cache_key, device] = runtime
    return runtime


def resolve_device(device: str) -> str:
    if device not in DEVICES:
        raise InputError(f"device={device!r} is not one of {', '.join(DEVICES)}")
    return ("cuda" if _has_cuda() else "cpu") if device == "auto" else device


def _has_cuda() -> bool:
    """Checks for the driver first, so that a machine without a GPU never imports torch."""
    if not has_cuda_driver():
        return False
    import torch

    return torch.cuda.is_available()

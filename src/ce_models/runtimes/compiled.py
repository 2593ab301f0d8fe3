"""The int8 network on OpenVINO. Once its graph is in the cache, torch is never imported."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ce_core.formats.tensor_file import compute_digest
from ce_models.runtimes import Program
from ce_models.runtimes.engine import openvino

_GRAPH_VERSION = 2  # increment when the network's code or its quantisation changes
# For each cache directory. Every backbone patch and every pruning stage adds a graph.
_MAX_CACHED_GRAPHS = 24


class CompiledRuntime:
    def __init__(self, program: Program, threads: int) -> None:
        self._infer_request = _compile_graph(
            get_or_export_graph(program), threads
        ).create_infer_request()

    def __call__(self, tile: np.ndarray) -> list[np.ndarray]:
        outputs = self._infer_request.infer([tile[None]], share_inputs=tile.flags.writeable)
        return list(outputs.to_tuple())


def clear_compiled_models() -> None:
    """Free the most recently compiled models, which otherwise outlive their runtimes so that the
    next patch validation can reuse them."""
    _compile_graph.cache_clear()


@lru_cache(2)
def _compile_graph(graph_path: Path, threads: int) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # bfloat16, the default on newer CPUs, would round box corners to several pixels.
        "INFERENCE_PRECISION_HINT": "f32",
        # With pinning, every view on a host would use the same cores.
        "ENABLE_CPU_PINNING": False,
        # Kernels are cached for each input size and RoI count, by default 5,000 of each kind.
        "CPU_RUNTIME_CACHE_CAPACITY": "128",
    }
    return openvino.Core().compile_model(graph_path, "CPU", settings)


def get_or_export_graph(program: Program) -> Path:
    """Return the path of the cached graph. If several processes need it, only one exports it."""
    cache_directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cloud_edge"
    )
    cache_directory = cache_directory / "patched" if program.is_patched else cache_directory
    graph_path = (
        cache_directory
        / f"{program.cache_key}-{compute_digest({}, [_GRAPH_VERSION, openvino.__version__])}.xml"
    )
    required_paths = graph_path, graph_path.with_suffix(".bin")
    if not all(map(Path.exists, required_paths)):
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(graph_path.with_suffix(".lock")):
            if not all(map(Path.exists, required_paths)):
                from ce_models.runtimes.int8_export import export_int8

                export_int8(program, graph_path)
        _evict_old_graphs(cache_directory)
    else:
        with suppress(OSError):  # a cache may be read-only
            os.utime(graph_path)
    return graph_path


def _evict_old_graphs(cache_directory: Path) -> None:
    with FileLock(cache_directory / "trim.lock"):
        oldest_first = sorted(cache_directory.glob("*.xml"), key=lambda path: path.stat().st_mtime)
        for graph_path in oldest_first[:-_MAX_CACHED_GRAPHS]:
            for suffix in (".xml", ".bin", ".lock"):
                graph_path.with_suffix(suffix).unlink(missing_ok=True)

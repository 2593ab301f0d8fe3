"""Hardware-dependent settings that speed up training."""

import ctypes

import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def autocast(device: torch.device) -> torch.autocast:
    """Use bfloat16 if the hardware supports it. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
        has_bfloat16 = has_bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def move_to_device[M: nn.Module](module: M, device: torch.device) -> M:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed tensor memory to the kernel, which would cause page faults in
    every training step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

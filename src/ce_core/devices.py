"""GPU detection that does not import torch."""

import ctypes


def has_cuda_driver() -> bool:
    try:
        return not ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return False

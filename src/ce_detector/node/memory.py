"""Returns a detector process's unused memory to the operating system."""

import ctypes

from ce_models.runtimes.compiled import clear_compiled_models

MEMORY_RELEASE_PERIOD_SECONDS = 10.0


def release_unused_memory() -> None:
    """Evicted frames fragment the heap, and glibc can retain more memory than the cache's size."""
    clear_compiled_models()
    ctypes.CDLL(None).malloc_trim(0)

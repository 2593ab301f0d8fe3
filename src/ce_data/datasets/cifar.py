"""Reads the official CIFAR-10 files, in both the binary and the Python version."""

import itertools
import pickletools
import re
from pathlib import Path

import numpy as np

from ce_core.errors import InputError

CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_IMAGE_BYTES = 3 * 32 * 32
_BATCH_FILE_PATTERN = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?", re.IGNORECASE)


def get_batch_split(path: Path) -> str | None:
    """Return the split of a CIFAR-10 batch file, or None if the name is not that of a batch."""
    if not _BATCH_FILE_PATTERN.fullmatch(path.name):
        return None
    return "test" if path.name.lower().startswith("test") else "train"


def read_batch(data: bytes, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 32, 32, 3) RGB uint8 images and (N,) labels."""
    try:
        if path.suffix:
            records = np.frombuffer(data, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
            pixels, labels = records[:, 1:], records[:, 0].astype(np.int64)
        else:
            pixels, labels = _scan_pickle(data)
        if labels.min() < 0 or labels.max() >= len(CLASSES):
            raise ValueError
        return pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a complete CIFAR-10 batch") from error


def _scan_pickle(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Extract pixels and labels from the pickle's opcodes, since unpickling can execute code.

    The pixels are the longest byte string. The labels are the integers after the key `labels`.
    """
    values = [
        value.encode("latin-1") if isinstance(value, str) else value
        for opcode, value, _ in pickletools.genops(data)
        if value is not None and not re.search("PUT|GET|FRAME|GLOBAL", opcode.name)
    ]
    after_key = values[values.index(b"labels") + 1 :]
    labels = list(itertools.takewhile(lambda value: isinstance(value, int), after_key))
    pixels = max((value for value in values if isinstance(value, bytes | bytearray)), key=len)
    return np.frombuffer(pixels, np.uint8), np.array(labels, np.int64)

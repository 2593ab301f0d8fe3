"""Box regression arithmetic for both NumPy arrays and torch tensors.

Importing this module does not import torch.
"""

import math
import sys
from typing import Any

import numpy as np

TORCHVISION_LOG_SCALE_BOUNDS = (-math.inf, math.log(1000 / 16))
"""The `log_scale_bounds` of torchvision's box coder."""


def to_centres_and_sizes[Array: Any](boxes: Array) -> tuple[Array, Array]:
    """Convert (..., 4) corners to (..., 2) centres and (..., 2) widths and heights."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def apply_box_deltas[Array: Any](
    centres: Array,
    sizes: Array,
    deltas: Array,
    log_scale_bounds: tuple[float, float] = (-3.0, 3.0),
) -> Array:
    """Return the (..., 4) corners of reference boxes after applying (..., 4) regression deltas.

    The deltas are dx, dy, log dw and log dh. The last two are clipped to `log_scale_bounds`.
    """
    array_module: Any = np if isinstance(deltas, np.ndarray) else sys.modules["torch"]
    centres = centres + deltas[..., :2] * sizes
    half_sizes = sizes * array_module.exp(deltas[..., 2:].clip(*log_scale_bounds)) / 2
    boxes: Array = array_module.concatenate([centres - half_sizes, centres + half_sizes], -1)
    return boxes

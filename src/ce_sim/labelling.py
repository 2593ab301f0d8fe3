"""Computes the ground-truth box of a generated aircraft.

Real data sets label an aircraft either with its tight axis-aligned box, or with the axis-aligned
bounds of its oriented rectangle. At a heading of 45 degrees the second is 1.6 times as wide as the
first, so a model trained on one convention fails to match labels of the other. The size used here
is their geometric mean, which has an IoU above 0.5 with both.
"""

import numpy as np

from ce_sim.aircraft import Airframe
from ce_sim.planform import compute_outline

_BOX_PADDING_FACTOR = 1.03  # human annotators leave a small margin around an object


def compute_oriented_rectangle(airframe: Airframe) -> np.ndarray:
    """Return the (4,) complex corners of the length-by-span rectangle, in planform coordinates."""
    points = compute_outline(airframe)
    x_limits, y_limits = ((axis.min(), axis.max()) for axis in (points.real, points.imag))
    return np.array([complex(x, y) for x in x_limits for y in y_limits])


def compute_label_box(airframe_pixels: np.ndarray, rectangle_pixels: np.ndarray) -> np.ndarray:
    """Return x1, y1, x2, y2 from the (N, 2) pixels of the airframe and its oriented rectangle."""
    half_size = (
        _BOX_PADDING_FACTOR
        * np.sqrt(np.ptp(airframe_pixels, axis=0) * np.ptp(rectangle_pixels, axis=0))
        / 2
    )
    return np.concatenate(
        [rectangle_pixels.mean(0) - half_size, rectangle_pixels.mean(0) + half_size]
    )

"""Box matching that uses a k-d tree to avoid quadratic cost on large inputs."""

import numpy as np

from ce_core.geometry.boxes import compute_centres, compute_iou

MATCH_IOU = 0.5
"""The minimum IoU at which two boxes count as the same object."""
_NEIGHBOUR_COUNT = 6
_MAX_BRUTE_FORCE_PAIRS = 40_000  # Up to this count, testing all pairs is faster than a k-d tree.


def find_best_overlaps(boxes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and IoU of each box's best nearby target. The IoU is 0 without targets."""
    if not len(boxes) or not len(targets):
        return np.zeros(len(boxes), np.intp), np.zeros(len(boxes), np.float32)
    if len(boxes) * len(targets) <= _MAX_BRUTE_FORCE_PAIRS:
        ious = compute_iou(boxes[:, None], np.asfortranarray(targets))
        return ious.argmax(1), ious.max(1)
    # Imported here, so that the policy node does not load SciPy into its memory.
    from scipy.spatial import KDTree

    ranks = list(range(1, 1 + min(_NEIGHBOUR_COUNT, len(targets))))
    _, neighbours = KDTree(compute_centres(targets)).query(compute_centres(boxes), ranks)
    ious = compute_iou(boxes[:, None], targets[neighbours])
    return neighbours[np.arange(len(boxes)), ious.argmax(1)], ious.max(1)

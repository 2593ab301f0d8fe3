"""Class-agnostic association of the boxes of different views with objects."""

import numpy as np

from ce_core.geometry.boxes import compute_nms_indices
from ce_core.geometry.matching import MATCH_IOU, find_best_overlaps


def associate_boxes(boxes: np.ndarray, scores: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
    """Return each box's object index, from 0. No object gets two boxes from the same view.

    The boxes that survive non-maximum suppression each start an object, and every other box joins
    the object that it overlaps most. If two boxes of one view match the same object, the worse
    match is deferred to the next iteration. This keeps closely spaced objects separate.
    """
    object_indices = np.full(len(boxes), -1)
    unassigned, object_count = np.arange(len(boxes)), 0
    while len(unassigned):
        seed_indices = compute_nms_indices(boxes[unassigned], 1 + scores[unassigned], MATCH_IOU)
        nearest, overlap = find_best_overlaps(boxes[unassigned], boxes[unassigned[seed_indices]])
        nearest[seed_indices], overlap[seed_indices] = np.arange(len(seed_indices)), np.inf
        order = np.argsort(-overlap, kind="stable")
        order = order[overlap[order] >= MATCH_IOU]
        object_view_keys = (
            nearest[order] * (view_indices.max() + 1) + view_indices[unassigned[order]]
        )
        assigned = order[np.unique(object_view_keys, return_index=True)[1]]
        object_indices[unassigned[assigned]] = object_count + nearest[assigned]
        unassigned, object_count = np.delete(unassigned, assigned), object_count + len(seed_indices)
    return object_indices

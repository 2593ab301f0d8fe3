"""Arithmetic on (N, 4) arrays of x1, y1, x2, y2."""

from typing import Any

import cv2
import numpy as np


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def compute_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], compute_sizes(boxes)], axis=1)


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    return boxes.clip(0, np.array([width, height, width, height], boxes.dtype))


def compute_intersection_areas(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the intersection areas of two box arrays, with broadcasting."""
    a, b = boxes_a, boxes_b
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the IoU, with broadcasting: `compute_iou(a[:, None], b)` gives all pairs."""
    intersection = compute_intersection_areas(boxes_a, boxes_b)
    return intersection / np.maximum(
        compute_areas(boxes_a) + compute_areas(boxes_b) - intersection, 1e-12
    )


def compute_nms_indices(boxes: np.ndarray, scores: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the indices that NMS retains, by descending score. Scores must be positive."""
    # OpenCV accepts arrays, although its type stubs declare sequences.
    arrays: Any = to_xywh(boxes).astype(float), scores.astype(np.float32)
    indices = cv2.dnn.NMSBoxes(arrays[0], arrays[1], 0.0, max_iou)
    return np.asarray(indices, np.intp).reshape(-1)

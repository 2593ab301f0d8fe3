"""Average precision at IoU 0.5, as COCO defines it, with no cap on detections per image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ce_core.detections import CONFIDENT_SCORE, Detections
from ce_core.geometry.boxes import compute_areas, compute_intersection_areas, compute_iou
from ce_core.geometry.matching import MATCH_IOU, find_best_overlaps

MIN_IOU = 0.5
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_BLOCK_SIZE = 256
"""The number of detections compared at once. Bounds memory on scenes with thousands of objects."""


class LabelledFrame(Protocol):
    """The ground truth of one frame: a `Sample` or a `GroundTruth`."""

    @property
    def boxes(self) -> np.ndarray: ...
    @property
    def labels(self) -> np.ndarray: ...
    @property
    def crowd(self) -> np.ndarray | None: ...


@dataclass(frozen=True, eq=False)
class GroundTruth:
    boxes: np.ndarray
    """(N, 4): x1, y1, x2, y2 in pixels."""
    labels: np.ndarray
    """(N,) index into the classes passed to `evaluate_detections`."""
    crowd: np.ndarray | None = None
    """(N,) bool: crowd regions, in which a detection is neither a true nor a false positive."""


@dataclass(frozen=True)
class ClassMetrics:
    """Metrics from 0 to 1. A ratio with a zero denominator is 0."""

    ap50: float
    precision: float
    recall: float
    objects: int
    """The number of ground-truth objects, excluding crowd regions."""


@dataclass(frozen=True)
class DetectionMetrics:
    map50: float
    """Mean over the classes that have objects, and 0 if none has."""
    classes: dict[str, ClassMetrics]


def evaluate_detections(
    detections: Sequence[Detections],
    samples: Sequence[LabelledFrame],
    classes: tuple[str, ...],
    min_score: float = CONFIDENT_SCORE,
) -> DetectionMetrics:
    """Score one `Detections` per sample, matching classes by name and ignoring other names.

    AP uses every detection. Precision and recall use those with a score of at least `min_score`.
    """
    labels, scores, is_true_positive, object_counts = _match_dataset(detections, samples, classes)
    by_class = {
        name: _compute_class_metrics(
            scores[labels == i], is_true_positive[labels == i], int(object_counts[i]), min_score
        )
        for i, name in enumerate(classes)
    }
    average_precisions = [entry.ap50 for entry in by_class.values() if entry.objects]
    return DetectionMetrics(
        float(np.mean(average_precisions)) if average_precisions else 0.0, by_class
    )


def count_detections_by_score(
    detections: Sequence[Detections],
    samples: Sequence[LabelledFrame],
    classes: tuple[str, ...],
    bin_count: int,
) -> np.ndarray:
    """Return (classes, 1 + 2 * bin_count) counts which, unlike AP, can be summed over data sets.

    The columns are the object count, the true positives per score bin, and all detections per score
    bin. Bins are in descending order of score.
    """
    labels, scores, is_true_positive, object_counts = _match_dataset(detections, samples, classes)
    bins = (np.sqrt(1 - scores.clip(0, 1)) * bin_count).astype(int).clip(max=bin_count - 1)
    counts, is_known_class = np.zeros((len(classes), 1 + 2 * bin_count)), labels >= 0
    counts[:, 0] = object_counts
    np.add.at(counts, (labels[is_true_positive], 1 + bins[is_true_positive]), 1)
    np.add.at(counts, (labels[is_known_class], 1 + bin_count + bins[is_known_class]), 1)
    return counts


def compute_binned_map50(counts: np.ndarray) -> float:
    """Compute mAP50 from the result of `count_detections_by_score`, or any multiple of it."""
    object_counts, (true_positives, detection_counts) = (
        counts[:, 0],
        np.split(counts[:, 1:], 2, axis=1),
    )
    rows = zip(true_positives.cumsum(1), detection_counts.cumsum(1), object_counts, strict=True)
    average_precisions = [_compute_average_precision(*row) for row in rows if row[2]]
    return float(np.mean(average_precisions)) if average_precisions else 0.0


def _match_dataset(
    detections: Sequence[Detections], samples: Sequence[LabelledFrame], classes: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each detection's label, score and true-positive flag, and each class's object
    count."""
    index = {name: label for label, name in enumerate(classes)}
    object_counts = np.zeros(len(classes), np.int64)
    frames = [(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, bool))]
    for frame_detections, truth in zip(detections, samples, strict=True):
        true_labels = np.asarray(truth.labels, np.int64)
        crowd = np.zeros(len(true_labels), bool) if truth.crowd is None else truth.crowd != 0
        object_counts += np.bincount(true_labels[~crowd], minlength=len(classes))
        if not len(frame_detections):
            continue
        order = np.argsort(-frame_detections.scores, kind="stable")
        labels = np.array([index.get(name, -1) for name in frame_detections.classes])[
            frame_detections.labels[order]
        ]
        is_true_positive, in_crowd = _match_frame(
            frame_detections.boxes[order], labels, truth.boxes, true_labels, crowd
        )
        is_evaluated = is_true_positive | ~in_crowd
        frames.append(
            (
                labels[is_evaluated],
                frame_detections.scores[order][is_evaluated],
                is_true_positive[is_evaluated],
            )
        )

    labels, scores, is_true_positive = (
        np.concatenate(column) for column in zip(*frames, strict=True)
    )
    return labels, scores, is_true_positive, object_counts


def _match_frame(
    boxes: np.ndarray,
    labels: np.ndarray,
    true_boxes: np.ndarray,
    true_labels: np.ndarray,
    crowd: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return true-positive and in-crowd masks for detections sorted by descending score."""
    is_true_positive, in_crowd = np.zeros(len(boxes), bool), np.zeros(len(boxes), bool)
    if not len(true_labels):
        return is_true_positive, in_crowd
    boxes, true_boxes = boxes.astype(np.float64), true_boxes.astype(np.float64)
    matched_objects: set[int] = set()
    for start in range(0, len(boxes), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = boxes[rows, None]
        is_same_class = labels[rows, None] == true_labels
        if crowd.any():
            crowd_overlap = compute_intersection_areas(block, true_boxes[crowd]) / np.maximum(
                compute_areas(block), 1e-12
            )
            in_crowd[rows] = ((crowd_overlap >= MIN_IOU) & is_same_class[:, crowd]).any(1)
        ious = compute_iou(block, true_boxes)
        detection_indices, object_indices = np.nonzero((ious >= MIN_IOU) & is_same_class & ~crowd)
        # At equal IoU, pycocotools matches the later object.
        order = np.lexsort(
            (-object_indices, -ious[detection_indices, object_indices], detection_indices)
        )
        for row, column in zip(
            (detection_indices[order] + start).tolist(), object_indices[order].tolist(), strict=True
        ):
            if not is_true_positive[row] and column not in matched_objects:
                is_true_positive[row] = True
                matched_objects.add(column)
    return is_true_positive, in_crowd


def _compute_class_metrics(
    scores: np.ndarray, is_true_positive: np.ndarray, object_count: int, min_score: float
) -> ClassMetrics:
    if not object_count:
        return ClassMetrics(0.0, 0.0, 0.0, 0)
    true_positive_counts = is_true_positive[np.argsort(-scores, kind="stable")].cumsum()
    ap50 = _compute_average_precision(
        true_positive_counts, np.arange(1, len(true_positive_counts) + 1), object_count
    )
    confident = is_true_positive[scores >= min_score]
    correct_count = int(confident.sum())
    return ClassMetrics(
        ap50, correct_count / max(len(confident), 1), correct_count / object_count, object_count
    )


def _compute_average_precision(
    true_positive_counts: np.ndarray, detection_counts: np.ndarray, object_count: float
) -> float:
    """The counts are cumulative sums in descending order of score."""
    precision = true_positive_counts / np.where(detection_counts, detection_counts, 1)
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    return float(
        envelope[np.searchsorted(true_positive_counts / object_count, _RECALL_THRESHOLDS)].mean()
    )


def compute_type_accuracy(
    detections: Sequence[Detections], ground_truths: Sequence[GroundTruth], classes: tuple[str, ...]
) -> float | None:
    """Return the fraction of correctly classified objects among those detected as any class."""
    is_correct = []
    for frame_detections, truth in zip(detections, ground_truths, strict=True):
        frame_detections = frame_detections[frame_detections.class_scores.sum(1) >= CONFIDENT_SCORE]
        best_indices, ious = find_best_overlaps(truth.boxes, frame_detections.boxes)
        names, is_matched = frame_detections.names, ious >= MATCH_IOU
        is_matched &= True if truth.crowd is None else ~truth.crowd
        is_correct += [
            names[index] == classes[label]
            for index, label in zip(best_indices[is_matched], truth.labels[is_matched], strict=True)
        ]
    return float(np.mean(is_correct)) if is_correct else None

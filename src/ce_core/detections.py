"""The objects that a detector or fusion reports for one frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ce_core.geometry.homography import transform_boxes

CONFIDENT_SCORE = 0.5
"""The minimum score at which a detection counts towards agreement, precision and recall."""
DEFAULT_MIN_SCORE = 0.25
"""The default score threshold for topics, output files and drawings."""
CLASS_SHARE_EXPONENT = 0.1
"""The exponent of (top class score / sum of class scores) in `compute_reported_score`."""


def compute_reported_score(class_scores: np.ndarray) -> np.ndarray:
    """Reduce (..., C) class scores to objectness, lowered slightly if the class is ambiguous.

    With the top class score alone, a clearly visible aircraft that could be any of four types
    would fall below every useful threshold and rank below clutter.
    """
    best, total = class_scores.max(-1), class_scores.sum(-1)
    return np.asarray(
        np.minimum(total, 1) * (best / np.maximum(total, 1e-12)) ** CLASS_SHARE_EXPONENT
    )


@dataclass(frozen=True, eq=False)
class Detections:
    """One entry per object, each with a score for every class.

    To derive an instance from others, use indexing, `concatenate` or `dataclasses.replace`.
    Unlike the constructor, these preserve every field, including any that is added later.
    """

    boxes: np.ndarray
    """(N, 4) float32: x1, y1, x2, y2 in pixels, where (0, 0) is the image's top left corner."""
    class_scores: np.ndarray
    """(N, C) float32 from 0 to 1. The background score is 1 minus the sum of a row."""
    classes: tuple[str, ...]

    @classmethod
    def create_empty(cls, classes: tuple[str, ...]) -> Detections:
        return cls(np.zeros((0, 4), np.float32), np.zeros((0, len(classes)), np.float32), classes)

    @staticmethod
    def concatenate(parts: Sequence[Detections]) -> Detections:
        """Join one or more instances that have the same `classes`."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0]._get_arrays()
        }
        return replace(parts[0], **arrays)

    @cached_property
    def labels(self) -> np.ndarray:
        """(N,) index of each object's best class in `classes`."""
        return self.class_scores.argmax(1)

    @cached_property
    def scores(self) -> np.ndarray:
        """(N,) score of each object's best class."""
        return self.class_scores[np.arange(len(self)), self.labels]

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def filter_by_score(self, min_score: float) -> Detections:
        return self[self.scores >= min_score]

    def rescore_for_output(self, min_score: float) -> Detections:
        """Raise each top class score to `compute_reported_score`, sort descending and filter.

        The other classes are scaled down, so that the sum of each row is preserved.
        """
        scores, total = compute_reported_score(self.class_scores), self.class_scores.sum(1)
        other_class_factor = (total - scores).clip(0) / np.maximum(total - self.scores, 1e-12)
        class_scores = self.class_scores * other_class_factor.clip(max=1)[:, None]
        class_scores[np.arange(len(self)), self.labels] = scores
        order = np.argsort(-scores, kind="stable")
        return replace(self, class_scores=class_scores)[order].filter_by_score(min_score)

    def apply_homography(self, homography: np.ndarray) -> Detections:
        """Transform the boxes to another frame, dropping any that lie beyond its horizon."""
        transformed = replace(self, boxes=transform_boxes(homography, self.boxes))
        return transformed[np.isfinite(transformed.boxes).all(1)]

    def with_classes(self, classes: tuple[str, ...]) -> Detections:
        """Reorder the score columns to `classes`, matching by name. Unknown classes score 0."""
        if classes == self.classes:
            return self
        columns = [self.classes.index(name) if name in self.classes else -1 for name in classes]
        padded = np.pad(self.class_scores, ((0, 0), (0, 1)))
        return replace(self, class_scores=padded[:, columns], classes=classes)

    def __getitem__(self, index: np.ndarray | slice) -> Detections:
        return replace(self, **{name: array[index] for name, array in self._get_arrays().items()})

    def __len__(self) -> int:
        return len(self.boxes)

    def _get_arrays(self) -> dict[str, Any]:
        """Return the array fields by name. Each has one row per object."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

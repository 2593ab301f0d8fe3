"""Compares a candidate with the current model on held-out locations, using the fleet's labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ce_core.agreement import compute_agreement_ratio, count_agreement
from ce_core.detections import CONFIDENT_SCORE, Detections
from ce_data.metrics import GroundTruth, evaluate_detections
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example

_MIN_OBJECTS = 12
_MIN_GAIN, _SMALL_GAIN, _CLEAR_GAIN, _LARGE_GAIN = 0.002, 0.01, 0.025, 0.06
"""Gains in mAP50. On a healthy view, class patches show spurious gains of up to 0.02."""
_MIN_MAP50 = 0.25  # A lower value means that the labels belong to other ground than the frames.
_MIN_GAIN_Z_SCORE = 2.0  # standard errors
_MAX_REGRESSION_Z_SCORE = 3.0
_MAX_AGREED_LOSS_FRACTION = 0.02
"""The fraction of agreed objects that may be lost: scores near the threshold fluctuate."""


@dataclass(frozen=True, eq=False)
class ValidationMetrics:
    """How well a model's detections match the labels."""

    counts: np.ndarray
    """(frames, classes, 3): agreed, missed and extra."""
    map50: float
    """The mean over classes, weighted by object count. On a few frames, an unweighted mean would
    be dominated by a single object of a rare class."""

    @classmethod
    def compute(
        cls,
        frame_detections: Sequence[Detections],
        examples: Sequence[Example],
        classes: tuple[str, ...],
    ) -> ValidationMetrics:
        covered_detections, ground_truths, counts = [], [], []
        for detections, example in zip(frame_detections, examples, strict=True):
            labels = example.labels.with_classes(classes)
            covered_detections.append(
                detections[labels.get_coverage_mask(detections.boxes)].with_classes(classes)
            )
            objects = labels.objects.filter_by_score(CONFIDENT_SCORE)
            ground_truths.append(GroundTruth(objects.boxes, objects.labels))
            counts.append(count_agreement(covered_detections[-1], labels))
        class_metrics = evaluate_detections(
            covered_detections, ground_truths, classes
        ).classes.values()
        object_count = max(sum(metrics.objects for metrics in class_metrics), 1)
        return cls(
            np.array(counts),
            sum(metrics.ap50 * metrics.objects for metrics in class_metrics) / object_count,
        )

    @classmethod
    def evaluate_detector(
        cls, detector: Detector, examples: Sequence[Example]
    ) -> ValidationMetrics:
        detections = [detector.decode_detections(example.frame_features) for example in examples]
        return cls.compute(detections, examples, detector.classes)

    @property
    def agreed_count(self) -> int:
        return int(self.counts[..., 0].sum())

    @property
    def object_counts(self) -> np.ndarray:
        """(frames,): the number of labelled objects."""
        return np.asarray(self.counts[..., :2].sum((1, 2)))

    @property
    def error_counts(self) -> np.ndarray:
        """(frames, classes): the number of missed and extra objects."""
        return np.asarray(self.counts[..., 1:].sum(2))

    @property
    def agreement(self) -> float:
        return float(np.nan_to_num(compute_agreement_ratio(self.counts.sum((0, 1)))))


def summarize_metrics(
    before: ValidationMetrics, after: ValidationMetrics
) -> tuple[float, float, float, float]:
    """The four values of `ValidationResult.metrics`."""
    return before.agreement, after.agreement, before.map50, after.map50


def get_patch_rejection_reason(
    unpatched: ValidationMetrics,
    before: ValidationMetrics,
    after: ValidationMetrics,
    *,
    is_degraded: bool,
) -> str:
    """Return why the patches measured by `after` are rejected, or an empty string.

    They must outperform the current model (`before`), and outperform the `unpatched` model by more
    than chance. A few held-out frames rarely show a moderate gain to be significant, so the
    required gain is lower if `is_degraded`, where a wrong decision costs less.
    """
    if after.object_counts.sum() < _MIN_OBJECTS:
        return "too few objects"
    if after.map50 < _MIN_MAP50:
        return "too far from the other views"
    if after.map50 < before.map50 + _MIN_GAIN:
        return "no gain"
    # Agreement also rises if a view's scores fall and it drops objects that only it detects.
    if after.agreed_count < (1 - _MAX_AGREED_LOSS_FRACTION) * before.agreed_count:
        return "fewer objects found"
    if _has_class_regression(before, after):
        return "more errors in one class"
    has_fewer_errors = after.error_counts.sum() < before.error_counts.sum()
    outperforms_current = has_fewer_errors or after.map50 >= before.map50 + _SMALL_GAIN
    is_significant = (
        _compute_z_score(unpatched.error_counts - after.error_counts, None) >= _MIN_GAIN_Z_SCORE
    )
    min_gain = _SMALL_GAIN if is_degraded else _CLEAR_GAIN if is_significant else _LARGE_GAIN
    outperforms_unpatched = after.map50 >= unpatched.map50 + min_gain
    return "" if outperforms_current and outperforms_unpatched else "no significant gain"


def get_swap_rejection_reason(
    before: ValidationMetrics, after: ValidationMetrics, tolerance: float
) -> str:
    """Return why the pruned model measured by `after` is rejected, or an empty string."""
    if after.object_counts.sum() < _MIN_OBJECTS:
        return "too few objects"
    if after.map50 < max(before.map50 - tolerance, _MIN_MAP50):
        return f"mAP50 {100 * after.map50:.1f} against the current model's {100 * before.map50:.1f}"
    if _has_class_regression(before, after):
        return "more errors in one class"
    return ""


def _has_class_regression(before: ValidationMetrics, after: ValidationMetrics) -> bool:
    return bool(
        (
            _compute_z_score(after.error_counts - before.error_counts, 0) > _MAX_REGRESSION_Z_SCORE
        ).any()
    )


def _compute_z_score(changes: np.ndarray, axis: int | None) -> np.ndarray:
    """The sum of the paired `changes` in standard errors, assuming that their signs are random."""
    return np.asarray(changes.sum(axis) / np.sqrt(np.square(changes).sum(axis)).clip(1))

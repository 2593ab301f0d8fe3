"""Rolls back patches that no longer help, by comparing the model with and without them."""

from collections.abc import Sequence

import numpy as np

from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import (
    AUTOMATIC_PATCH_TYPES,
    CLASS_PATCH_TYPE,
    SENSOR_PATCH_TYPE,
    STATISTICS_PATCH_TYPE,
)
from ce_core.protocols import PatchReport
from ce_detector.detector import Detector, FrameFeatures
from ce_detector.patching.active_model import ActiveModel
from ce_detector.patching.cache import Example, FrameCache
from ce_detector.patching.executor import Executor
from ce_detector.patching.validation import ValidationMetrics

ROLLED_BACK_REASON = "rolled back: the unpatched model scores at least as well"
REVIEW_PERIOD_SECONDS = 3.0
_MAX_REVIEW_FRAMES = 16
_MIN_UNLABELLED_FRAMES = 3
"""The newest frames' labels may be in transit, so a view counts as unlabelled only after this."""
_MIN_ERROR_REDUCTION_PER_OBJECT = 0.02
"""Patches that prevent fewer errors per labelled object are no longer needed."""
_CUSUM_THRESHOLD = 12.0  # in errors
_MAX_FRAME_INCREMENT = _CUSUM_THRESHOLD / 3  # A single frame must not trigger a rollback.
_HIGH_CONFIDENCE_SCORE = 0.8
_HIGH_CONFIDENCE_COUNT_RATIO = 1.25

PatchGroup = tuple[str, ...]
"""The ids of patches that are evaluated and rolled back together."""


class RollbackMonitor:
    """Accumulates the errors that each patch group adds on new frames.

    The sum is clamped at zero (CUSUM), so a long history of good frames does not delay a rollback.
    """

    def __init__(
        self, active_model: ActiveModel, cache: FrameCache, *, executor: Executor, is_enabled: bool
    ) -> None:
        self._active_model, self._cache = active_model, cache
        self._executor, self._is_enabled = executor, is_enabled
        self._cumulative_sums: dict[PatchGroup, float] = {}
        self._last_reviewed_frame_id = 0
        self.reviewed_frame_count = 0
        self.frame_weight = 1.0
        """The weight of a frame in the sum. Overlapping frames repeat each other's errors."""

    @property
    def is_monitoring(self) -> bool:
        return self._is_enabled and bool(_list_patch_groups(self._active_model.detector.model))

    def review_patches(self) -> PatchReport | None:
        """Evaluate the frames since the last review. Returns a report if patches were reverted."""
        active_model = self._active_model
        with active_model.lock:
            detector = active_model.detector
            min_frame_id = max(self._last_reviewed_frame_id, active_model.activation_frame_id) + 1
        latest_frame_id = self._cache.latest_frame_id
        new_examples = self._cache.get_examples(min_frame_id)
        examples = [example for example in new_examples if example.has_label_coverage]
        examples = examples[-_MAX_REVIEW_FRAMES:]
        has_frames = examples or latest_frame_id - min_frame_id >= _MIN_UNLABELLED_FRAMES
        if not self.is_monitoring or not has_frames:
            return None
        if examples:
            unlabelled_frames = []
            self._last_reviewed_frame_id = examples[-1].labels.frame_number
        else:
            unlabelled_frames = [
                *(example.frame_features for example in new_examples),
                *self._cache.get_unlabelled_frames(min_frame_id),
            ][-_MAX_REVIEW_FRAMES:]
            self._last_reviewed_frame_id = latest_frame_id
        group = self._detect_regression(
            self._executor(_measure_added_errors, detector, examples, unlabelled_frames)
        )
        with active_model.lock:
            self.reviewed_frame_count += len(examples) + len(unlabelled_frames)
            if group is None or detector is not active_model.detector:
                return None
            # The patches that this group superseded were trained for the same conditions, so
            # they are reverted too.
            is_class_group = active_model.store.find_patch(group[0]).patch_type == CLASS_PATCH_TYPE
            patch_types = (CLASS_PATCH_TYPE,) if is_class_group else AUTOMATIC_PATCH_TYPES
            return active_model.revert_patches(
                active_model.list_patch_ids(patch_types), ROLLED_BACK_REASON
            )

    def _detect_regression(self, added_errors: dict[PatchGroup, list[float]]) -> PatchGroup | None:
        """Update the sums, and return the first group that reaches the threshold."""
        sums = {group: self._cumulative_sums.get(group, 0.0) for group in added_errors}
        for group, frame_errors in added_errors.items():
            for error_count in frame_errors:
                increment = min(max(error_count, -_MAX_FRAME_INCREMENT), _MAX_FRAME_INCREMENT)
                sums[group] = max(sums[group] + self.frame_weight * increment, 0.0)
                if sums[group] >= _CUSUM_THRESHOLD:
                    self._cumulative_sums = {}  # A patch that is applied again starts from zero.
                    return group
        self._cumulative_sums = sums
        return None


def _list_patch_groups(model: Model) -> list[PatchGroup]:
    """The backbone's patches first, and then the class patches that depend on them."""
    groups = (
        model.get_patches(STATISTICS_PATCH_TYPE, SENSOR_PATCH_TYPE),
        model.get_patches(CLASS_PATCH_TYPE),
    )
    return [tuple(patch.id for patch in patches) for patches in groups if patches]


def _measure_added_errors(
    detector: Detector, examples: Sequence[Example], unlabelled_frames: Sequence[FrameFeatures]
) -> dict[PatchGroup, list[float]]:
    """For each patch group, the number of errors that it adds on each frame.

    Without labelled `examples`, a group counts as harmful if the model finds clearly more
    high-confidence objects in `unlabelled_frames` without it.
    """

    def count_confident_objects(variant: Detector) -> np.ndarray:
        detections = map(variant.decode_detections, unlabelled_frames)
        return np.array([len(each.filter_by_score(_HIGH_CONFIDENCE_SCORE)) for each in detections])

    added_errors = {}
    best_metrics = ValidationMetrics.evaluate_detector(detector, examples) if examples else None
    for group in reversed(_list_patch_groups(detector.model)):
        unpatched = detector.with_model(detector.model.without_patches(group))
        if best_metrics:
            unpatched_metrics = ValidationMetrics.evaluate_detector(unpatched, examples)
            frame_errors = (
                _count_frame_errors(best_metrics)
                - _count_frame_errors(unpatched_metrics)
                + _MIN_ERROR_REDUCTION_PER_OBJECT * best_metrics.object_counts
            )
            # Errors that the class patches cause must not be attributed to the backbone's patches.
            best_metrics = min(
                best_metrics,
                unpatched_metrics,
                key=lambda metrics: _count_frame_errors(metrics).sum(),
            )
        else:
            expected_counts = _HIGH_CONFIDENCE_COUNT_RATIO * count_confident_objects(detector)
            frame_errors = count_confident_objects(unpatched) - expected_counts
        added_errors[group] = frame_errors.tolist()
    return dict(reversed(added_errors.items()))


def _count_frame_errors(metrics: ValidationMetrics) -> np.ndarray:
    """(frames,): the larger of the missed and the extra object counts.

    A misclassified object thus counts once. Counted twice, it would favour detecting nothing.
    """
    return np.asarray(metrics.counts[..., 1:].sum(1).max(1))

"""Weighted voting in one scene: the fused objects, and each view's labels from the other views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ce_core.agreement import count_agreement
from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import CONFIDENT_SCORE, Detections
from ce_core.geometry.boxes import clip_boxes, compute_centres
from ce_core.geometry.homography import compute_footprint_mask
from ce_core.protocols import MIN_REFERENCE_VIEWS, AgreementCounts, Labels, Observation
from ce_fusion.reliability import ReliabilityEstimator, compute_relative_weights
from ce_fusion.static_cameras.association import associate_boxes

# Labels with lower scores are not worth their bandwidth.
MIN_LABEL_SCORE = 0.05
# A view gets labels only if another view's reliability weight is at least this fraction of its own.
_MIN_REFERENCE_WEIGHT_RATIO = 0.5


@dataclass(frozen=True, eq=False)
class ViewEvidence:
    """An observation, with its transform into the frame that the views share."""

    observation: Observation
    image_to_shared: np.ndarray
    """3x3 homography from this image's pixels. It may differ from frame to frame."""
    weight: float = 1.0
    """The view's configured weight."""
    reliability: float = 1.0

    @classmethod
    def from_static_camera(
        cls, observation: Observation, view_settings: ViewFusionSettings
    ) -> "ViewEvidence":
        """Use the fixed transform and the weight in `view_settings`."""
        return cls(
            observation,
            view_settings.view_transform.compute_homography(observation.width, observation.height),
            view_settings.weight,
        )

    @property
    def footprint(self) -> np.ndarray:
        """3x3 homography from the shared frame to image coordinates normalised to [0, 1]."""
        size = [[self.observation.width], [self.observation.height], [1]]
        return np.linalg.inv(self.image_to_shared) / size


class SceneVote:
    """An object's class scores are the weighted mean over the views that cover its position.

    A covering view with no detection there votes zero for every class that its model has.
    """

    def __init__(self, evidence: Sequence[ViewEvidence], *, include_own_vote: bool = False) -> None:
        """With `include_own_vote`, a view's own detections contribute to its labels."""
        self._includes_own_vote = include_own_vote
        self._evidence = sorted(evidence, key=lambda entry: entry.observation.view)
        observations = [entry.observation for entry in self._evidence]
        self.stamp_ns = min(observation.stamp_ns for observation in observations)
        self.classes = tuple(
            dict.fromkeys(c for observation in observations for c in observation.detections.classes)
        )
        self._detections = [
            observation.detections.with_classes(self.classes) for observation in observations
        ]
        self._class_mask = np.array(
            [
                [c in observation.detections.classes for c in self.classes]
                for observation in observations
            ]
        )
        self._reliability = np.array([entry.reliability for entry in self._evidence])
        self._reliability_weights = compute_relative_weights(self._reliability)
        self._weights = self._reliability_weights * [entry.weight for entry in self._evidence]
        self._footprints = np.stack([entry.footprint for entry in self._evidence])

        shared_detections = [
            view_detections.apply_homography(entry.image_to_shared)
            for entry, view_detections in zip(self._evidence, self._detections, strict=True)
        ]
        boxes = np.concatenate([detections.boxes for detections in shared_detections])
        self._scores = scores = np.concatenate(
            [detections.class_scores for detections in shared_detections]
        )
        self._view_indices = np.repeat(
            np.arange(len(shared_detections)), [len(detections) for detections in shared_detections]
        )
        self._object_indices = associate_boxes(boxes, scores.max(1), self._view_indices)

        # One row per box, so that an object's sums, with or without one view, are simple additions.
        weights = self._weights[self._view_indices, None]
        box_weights = weights * (scores.sum(1, keepdims=True) + 1e-6)
        self._weighted_rows = np.concatenate(
            [box_weights, box_weights * boxes, weights * scores], 1
        )
        self._object_sums = np.zeros(
            (self._object_indices.max(initial=-1) + 1, self._weighted_rows.shape[1])
        )
        np.add.at(self._object_sums, self._object_indices, self._weighted_rows)
        self._coverage_mask = compute_footprint_mask(
            self._footprints, compute_centres(self._object_sums[:, 1:5] / self._object_sums[:, :1])
        )
        self._coverage_mask[self._view_indices, self._object_indices] = True
        self._total_weights = (self._weights * self._coverage_mask.T) @ self._class_mask

    @property
    def fused_detections(self) -> Detections:
        """In the shared frame, sorted by descending score."""
        objects = self._average_detections(self._object_sums, self._total_weights)
        return objects[np.argsort(-objects.scores, kind="stable")]

    def compute_agreement(self) -> tuple[list[Labels], AgreementCounts]:
        """Return each view's labels and agreement counts; both are empty with too few views.

        A view that is much more reliable than all the others gets no labels from them.
        """
        view_indices = range(
            len(self._evidence) if len(self._evidence) > MIN_REFERENCE_VIEWS else 0
        )
        reference_coverage = self._coverage_mask & (
            self._coverage_mask.sum(0) > MIN_REFERENCE_VIEWS
        )
        labels = [self._create_labels(index, reference_coverage[index]) for index in view_indices]
        counts = np.array(
            [count_agreement(self._detections[index], labels[index]) for index in view_indices],
            np.int64,
        )
        counts = counts.reshape(len(labels), len(self.classes), 3)
        counts *= self._class_mask[: len(labels), :, None]
        agreement = AgreementCounts(
            self.stamp_ns,
            tuple(view_labels.view for view_labels in labels),
            self.classes,
            counts,
            tuple(view_labels.frame_number for view_labels in labels),
            np.array(
                [self._evidence[index].observation.image_statistics for index in view_indices]
            ),
            self._reliability[: len(labels)],
        )
        receives_labels = (
            np.delete(self._reliability_weights, i).max()
            >= _MIN_REFERENCE_WEIGHT_RATIO * self._reliability_weights[i]
            for i in view_indices
        )
        return list(compress(labels, receives_labels)), agreement

    def update_reliability(self, estimator: ReliabilityEstimator) -> None:
        """Add this scene's evidence about each view to `estimator`."""
        views = [entry.observation.view for entry in self._evidence]
        estimator.add_scene(
            views, self._get_scores_by_view(), self._coverage_mask, self._class_mask
        )

    def count_consistent_detections(self) -> np.ndarray:
        """Return (classes, 2) counts over the pairs of a fused object and a view that covers it.

        Column 0 counts the pairs in which the view detected the object with the fused class. Column
        1 counts all pairs.
        """
        fused = self._average_detections(self._object_sums, self._total_weights)
        scores = self._get_scores_by_view()
        pairs = self._coverage_mask & (fused.scores >= CONFIDENT_SCORE)
        consistent_pairs = (
            pairs & (scores.argmax(2) == fused.labels) & (scores.max(2) >= CONFIDENT_SCORE)
        )
        counts = [
            np.bincount(fused.labels, mask.sum(0), len(self.classes))
            for mask in (consistent_pairs, pairs)
        ]
        return np.column_stack(counts)

    def _get_scores_by_view(self) -> np.ndarray:
        """(views, objects, classes) scores."""
        scores = np.zeros((*self._coverage_mask.shape, len(self.classes)))
        scores[self._view_indices, self._object_indices] = self._scores
        return scores

    def _create_labels(self, view_index: int, covered_mask: np.ndarray) -> Labels:
        evidence, own_rows = self._evidence[view_index], self._view_indices == view_index
        sums, total_weights = self._object_sums.copy(), self._total_weights
        if not self._includes_own_vote:
            sums[self._object_indices[own_rows]] -= self._weighted_rows[own_rows]
            total_weights = total_weights - self._weights[view_index] * self._class_mask[view_index]
        labelled_mask = covered_mask & (sums[:, 0] > 0)
        reference_detections = self._average_detections(
            sums[labelled_mask], total_weights[labelled_mask]
        )
        reference_detections = reference_detections.filter_by_score(
            MIN_LABEL_SCORE
        ).apply_homography(np.linalg.inv(evidence.image_to_shared))
        observation = evidence.observation
        objects = replace(
            reference_detections,
            boxes=clip_boxes(reference_detections.boxes, observation.width, observation.height),
        )
        footprints = np.delete(self._footprints, view_index, 0) @ evidence.image_to_shared
        return Labels(observation.view, observation.frame_number, objects, footprints)

    def _average_detections(self, sums: np.ndarray, total_weights: np.ndarray) -> Detections:
        boxes = sums[:, 1:5] / sums[:, :1]
        scores = (
            sums[:, 5:] / np.where(total_weights > self._weights.min() / 2, total_weights, np.inf)
        ).clip(0)
        # Views may have different classes, so the scores can sum to more than 1.
        scores /= np.maximum(scores.sum(1, keepdims=True), 1)
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), self.classes)

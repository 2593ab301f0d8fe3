"""Builds a map from moving views' observations, and yields labels and agreement for each frame."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ce_core.agreement import count_agreement
from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import CONFIDENT_SCORE
from ce_core.formats.object_map import ObjectMap
from ce_core.geometry.geodesy import rebase_viewpoint
from ce_core.geometry.viewpoint import Viewpoint
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES
from ce_core.protocols import (
    MAP_VIEW_NAME,
    MIN_REFERENCE_VIEWS,
    AgreementCounts,
    Labels,
    Observation,
)
from ce_fusion.mapping.class_evidence import FrameEvidence
from ce_fusion.mapping.coverage import Coverage
from ce_fusion.mapping.ground_detections import GroundDetections
from ce_fusion.mapping.labelling import CELL_CENTRES, PendingFrame, label_frame
from ce_fusion.mapping.registration import Registration, register_detections
from ce_fusion.mapping.track import Track
from ce_fusion.mapping.tracker import Tracker
from ce_fusion.reliability import ReliabilityEstimator, compute_absolute_weight

LABEL_TIMEOUT_SECONDS = 300.0
"""How long a frame waits for another pass over its ground."""
_RETRY_SECONDS = 4.0
# A frame is labelled once other passes cover this fraction of its ground.
_MIN_COVERAGE = 0.7
# After this timeout, the minimum coverage drops to a third of `_MIN_COVERAGE`.
_COVERAGE_TIMEOUT_SECONDS = 60.0
# A frame of another pass is a reference only if it has this fraction of the frame's weight.
_MIN_REFERENCE_WEIGHT_RATIO = 0.3
_RELIABILITY_MARGIN = 0.15
"""The reliability of healthy views differs by this much, since they see different objects from
different angles. The margin applies unless the image statistics differ clearly from those of the
reference frames."""
_STATISTICS_DRIFT_THRESHOLD = 0.6
# Agreement is sampled at this interval, so that a policy decision covers several locations.
_AGREEMENT_INTERVAL_SECONDS = 1.4
_LOW_DETAIL_WEIGHT = 0.2
_MAX_PATH_POINTS = 10_000
# Standard deviation of an image stamp relative to the pose clock.
_STAMP_STD_SECONDS = 0.1

LabellingResult = tuple[Labels, AgreementCounts | None]


def _compute_rotation_degrees(first: Observation, second: Observation) -> float:
    """Return the angle between the camera attitudes of two frames."""
    assert first.viewpoint and second.viewpoint
    cosine = (np.vdot(first.viewpoint.rotation, second.viewpoint.rotation) - 1) / 2
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


class Mapper:
    """Time is in seconds, on one clock for all views."""

    def __init__(
        self, view_settings: Mapping[str, ViewFusionSettings], origin: tuple[float, ...] = ()
    ) -> None:
        self._view_settings, self._origin = view_settings, origin[:2]
        self._tracker = Tracker()
        self._coverage = Coverage()
        self.reliability = ReliabilityEstimator()
        self._latest_observations: dict[str, tuple[float, Observation]] = {}
        self._last_agreement_times: dict[str, float] = {}
        self._paths: dict[str, deque[np.ndarray]] = {}
        self._pending_frames: list[tuple[float, int, PendingFrame]] = []
        self._sequence_counter = itertools.count()
        self.time = -1e18

    def build_object_map(self, min_score: float = 0.0) -> ObjectMap:
        objects = [
            map_object
            for map_object in self._tracker.build_map_objects(self.time)
            if map_object.score >= min_score
        ]
        paths = {view: np.array(path) for view, path in sorted(self._paths.items())}
        return ObjectMap(self._origin, tuple(objects), paths)

    def add_observation(self, observation: Observation, time: float) -> list[LabellingResult]:
        """Update the map. Return the results of all frames that can now be labelled."""
        assert observation.viewpoint
        self._origin = self._origin or observation.viewpoint.origin
        viewpoint = rebase_viewpoint(observation.viewpoint, self._origin)
        view_settings = self._view_settings[observation.view]
        self._extend_path(observation.view, viewpoint)
        previous_time, previous_observation = self._latest_observations.get(
            observation.view, (-np.inf, observation)
        )
        self._latest_observations[observation.view] = (time, observation)
        elapsed_seconds = max(time - previous_time, 0.01)
        tracker = self._tracker
        if time // 1 > self.time // 1:
            tracker.expire_tracks(time)
        self.time = max(self.time, time)
        if not viewpoint.gsd:
            return []

        # While the camera rotates, a small stamp error causes a large attitude error.
        stamp_error_degrees = (
            _compute_rotation_degrees(previous_observation, observation)
            / elapsed_seconds
            * _STAMP_STD_SECONDS
        )
        settings_update = {
            "attitude_error": float(np.hypot(view_settings.attitude_error, stamp_error_degrees))
        }
        view_settings = view_settings.model_copy(update=settings_update)
        tracker.register_classes(observation.detections.classes)
        self.reliability.record_model(observation.view, observation.model_id)
        ground_detections = GroundDetections.from_detections(
            observation.detections.with_classes(tracker.classes), viewpoint, view_settings
        )
        class_mask = np.isin(tracker.classes, observation.detections.classes)
        log_detail = float(
            sum(
                observation.image_statistics[IMAGE_STATISTIC_NAMES.index(name)]
                for name in ("contrast", "detail")
            )
        )
        frame_evidence = FrameEvidence(
            observation.view,
            time,
            min(elapsed_seconds, 1),
            view_settings.weight,
            class_mask,
            log_detail,
        )
        tracks = tracker.find_nearby_tracks(viewpoint)
        registration = register_detections(ground_detections, tracks, time)
        visible_mask = tracker.compute_visible_mask(tracks, ground_detections, registration, time)
        frame_quality = self._assess_frame(
            frame_evidence, ground_detections, tracks, registration, visible_mask
        )
        reliability = self.reliability.get_reliability(observation.view)
        frame_evidence = replace(
            frame_evidence,
            weight=frame_evidence.weight * frame_quality * compute_absolute_weight(reliability),
        )
        tracker.update_tracks(frame_evidence, ground_detections, tracks, registration, visible_mask)
        if observation.is_frame_retained:
            self._coverage.add_frame(
                frame_evidence, viewpoint, reliability, observation.image_statistics
            )
            frame = PendingFrame(observation, frame_evidence, ground_detections, reliability)
            heapq.heappush(self._pending_frames, (time, next(self._sequence_counter), frame))
        return list(self._label_pending_frames())

    def _extend_path(self, view: str, viewpoint: Viewpoint) -> None:
        path = self._paths.setdefault(view, deque(maxlen=_MAX_PATH_POINTS))
        if (
            not path
            or np.linalg.norm(viewpoint.position - path[-1])
            > 1 + 0.02 * viewpoint.ground_span_metres
        ):
            path.append(viewpoint.position)

    def _assess_frame(
        self,
        frame_evidence: FrameEvidence,
        ground_detections: GroundDetections,
        tracks: list[Track],
        registration: Registration,
        visible_mask: np.ndarray,
    ) -> float:
        """Compare the frame with other passes, and update the view's reliability.

        Reliability takes several frames to reflect a fault, so this also returns a quality factor
        for this frame alone, from 0 to 1.
        """
        own_scores = np.zeros((len(tracks), len(frame_evidence.class_mask)))
        own_scores[registration.track_indices] = ground_detections.detections.class_scores[
            registration.detection_indices
        ]
        reference_scores = np.zeros_like(own_scores)
        for track_index in np.flatnonzero(visible_mask):
            if (track := tracks[track_index]).is_confirmed and not track.is_moving:
                reference_scores[track_index] = (
                    track.class_evidence.compute_scores_excluding_pass(
                        frame_evidence.view, frame_evidence.time
                    )[0]
                    * frame_evidence.class_mask
                )
        # A single object that is missing from a clear image has left, which is not a fault of the
        # view.
        missed_indices = np.flatnonzero(
            (reference_scores.sum(1) >= CONFIDENT_SCORE) & ~own_scores.any(1)
        )
        if len(missed_indices) == 1 and not tracks[missed_indices[0]].is_low_detail_frame(
            frame_evidence
        ):
            reference_scores[missed_indices] = 0
        confident_scores = ground_detections.detections.class_scores[
            ground_detections.detections.class_scores >= CONFIDENT_SCORE
        ]
        self.reliability.record_scores(
            frame_evidence.view, own_scores, reference_scores, confident_scores
        )
        missed_score = np.maximum(reference_scores.sum(1) - own_scores.sum(1), 0).sum()
        low_detail_flags = [
            tracks[track_index].is_low_detail_frame(frame_evidence)
            for track_index in np.flatnonzero(reference_scores.any(1))
        ]
        frame_quality = max(1 - missed_score / max(reference_scores.sum(), 1), 0.05) ** 4
        return frame_quality * (
            _LOW_DETAIL_WEIGHT if 2 * sum(low_detail_flags) > len(low_detail_flags) else 1
        )

    def _label_pending_frames(self) -> Iterator[LabellingResult]:
        while self._pending_frames and self._pending_frames[0][0] <= self.time:
            *_, frame = heapq.heappop(self._pending_frames)
            frame_evidence, viewpoint = frame.evidence, frame.ground_detections.viewpoint
            points = viewpoint.project_to_ground(CELL_CENTRES * viewpoint.image_size)
            counts, reference_frames = self._coverage.find_reference_frames(
                frame_evidence, points, _MIN_REFERENCE_WEIGHT_RATIO * frame_evidence.weight
            )
            covered_cells, age_seconds = (
                counts >= MIN_REFERENCE_VIEWS,
                self.time - frame_evidence.time,
            )
            covered_fraction = covered_cells.sum() / np.isfinite(points[:, 0]).sum()
            if covered_fraction >= (
                _MIN_COVERAGE if age_seconds < _COVERAGE_TIMEOUT_SECONDS else _MIN_COVERAGE / 3
            ):
                labels = label_frame(frame, self._tracker, covered_cells)
                yield labels, self._count_agreement(frame, labels, reference_frames)
            elif age_seconds < LABEL_TIMEOUT_SECONDS:
                retry_time = self.time + max(_RETRY_SECONDS, age_seconds / 8)
                heapq.heappush(
                    self._pending_frames, (retry_time, next(self._sequence_counter), frame)
                )

    def _count_agreement(
        self, frame: PendingFrame, labels: Labels, reference_frames: np.ndarray
    ) -> AgreementCounts | None:
        """Return None unless the frame is recent enough: the policy needs the current state.

        The frame must come from the view's current model, and follow the last counted frame by
        `_AGREEMENT_INTERVAL_SECONDS`.
        """
        observation, classes = frame.observation, labels.objects.classes
        latest_observation, time = (
            self._latest_observations[observation.view][1],
            frame.evidence.time,
        )
        if (
            time
            < self._last_agreement_times.get(observation.view, -np.inf)
            + _AGREEMENT_INTERVAL_SECONDS
            or observation.model_id != latest_observation.model_id
        ):
            return None
        self._last_agreement_times[observation.view] = time
        counts = count_agreement(observation.detections.with_classes(classes), labels)
        counts *= np.isin(classes, observation.detections.classes)[:, None]
        reference_statistics, reliability = (
            np.average(reference_frames[name], 0, reference_frames["weight"])
            for name in ("image_statistics", "reliability")
        )
        margin = _RELIABILITY_MARGIN * (
            np.abs(observation.image_statistics - reference_statistics).max()
            < _STATISTICS_DRIFT_THRESHOLD
        )
        return AgreementCounts(
            observation.stamp_ns,
            (observation.view, MAP_VIEW_NAME),
            classes,
            np.stack([counts, 0 * counts]),
            (observation.frame_number, 0),
            np.stack([observation.image_statistics, reference_statistics]),
            np.array([frame.reliability, reliability * (1 - margin)]),
        )

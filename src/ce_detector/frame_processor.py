"""Turns one view's images into observations, for the detector node and for a replay."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ce_core.config.settings import DetectorSettings, NavigationSettings
from ce_core.detections import Detections
from ce_core.geometry.pose_buffer import PoseBuffer
from ce_core.image_statistics import compute_image_statistics
from ce_core.protocols import Observation
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.detector import FrameFeatures
from ce_detector.patching.location_index import Location, compute_ground_location

_MIN_SCALED_SIDE_PIXELS = 96  # Bounds the scale of a drone that is on or near the ground.
_MAX_SCALE = 2.0
_LOG_SCALE_STEP = 0.01  # The scale is quantised, so that a level flight keeps one input size.
_MOVING_VIEW_FRAME_WEIGHT = 0.2  # An object appears in five or more cached frames of a pass.
_MIN_CACHE_INTERVAL_SECONDS, _SAME_CELL_CACHE_INTERVAL_SECONDS = 0.4, 2.0


@dataclass(frozen=True, eq=False)
class InferenceResult:
    stamp_ns: int
    frame_features: FrameFeatures
    detections: Detections
    model_id: str


class FrameProcessor:
    """`detect_frame` and `create_observation` may each run in a separate thread."""

    def __init__(
        self,
        view: AdaptiveView,
        settings: DetectorSettings,
        navigation: NavigationSettings,
        first_frame_id: int,
    ) -> None:
        self.view = view
        self.pose_buffer = PoseBuffer(navigation) if navigation.pose else None
        view.rollback_monitor.frame_weight = _MOVING_VIEW_FRAME_WEIGHT if self.pose_buffer else 1.0
        self._is_scale_from_altitude = not settings.scale and not settings.gsd
        self._frame_ids = itertools.count(first_frame_id)
        self._last_cached_cell_id, self._last_cached_stamp_ns = -1, 0

    def detect_frame(self, image: np.ndarray, stamp_ns: int) -> InferenceResult:
        detector = self.view.detector  # Read once, so that a patch takes effect between frames.
        scale = 0.0
        if self.pose_buffer and self._is_scale_from_altitude:
            gsd = self.pose_buffer.estimate_gsd(stamp_ns, image.shape[1], image.shape[0])
            if target_scale := detector.model.spec.compute_scale(gsd):
                step_count = round(math.log(target_scale) / _LOG_SCALE_STEP)
                min_scale = _MIN_SCALED_SIDE_PIXELS / max(image.shape)
                scale = min(max(math.exp(_LOG_SCALE_STEP * step_count), min_scale), _MAX_SCALE)
        frame_features = detector.extract_features(image, scale)
        detections = detector.decode_detections(frame_features)
        return InferenceResult(stamp_ns, frame_features, detections, detector.model.identity)

    def create_observation(
        self, result: InferenceResult, timeout_seconds: float = 0.0
    ) -> Observation:
        """Cache the frame until its labels arrive, and describe it for fusion.

        A moving view waits up to `timeout_seconds` for the first pose after the frame's stamp,
        and raises `InputError` if none arrives.
        """
        frame_features, frame_id = result.frame_features, next(self._frame_ids)
        width, height = frame_features.width, frame_features.height
        viewpoint, location = None, None
        if self.pose_buffer:
            viewpoint = self.pose_buffer.get_viewpoint(
                result.stamp_ns, width, height, timeout_seconds
            )
            if viewpoint.gsd:
                ground_location = compute_ground_location(viewpoint)
                location = self._throttle_caching(ground_location, result.stamp_ns)
        else:
            location = self.view.location_index.locate_image(frame_features.pixels)
        if location:
            self.view.cache.add_frame(frame_id, location, frame_features)
        return Observation(
            view=self.view.name,
            frame_number=frame_id,
            stamp_ns=result.stamp_ns,
            width=width,
            height=height,
            detections=self.view.detector.suppress_duplicates(result.detections),
            model_id=result.model_id,
            image_statistics=compute_image_statistics(frame_features.pixels),
            viewpoint=viewpoint,
            is_frame_retained=bool(location),
        )

    def _throttle_caching(self, location: Location, stamp_ns: int) -> Location | None:
        """Return None if the frame follows the last cached one too closely.

        Otherwise a fast camera's frames would be evicted before their labels arrive.
        """
        is_same_cell = location.cell_id == self._last_cached_cell_id
        min_interval_seconds = (
            _SAME_CELL_CACHE_INTERVAL_SECONDS if is_same_cell else _MIN_CACHE_INTERVAL_SECONDS
        )
        if 0 <= (stamp_ns - self._last_cached_stamp_ns) / 1e9 < min_interval_seconds:
            return None
        self._last_cached_cell_id, self._last_cached_stamp_ns = location.cell_id, stamp_ns
        return location

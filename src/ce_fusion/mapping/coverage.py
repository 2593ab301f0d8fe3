"""A history of frame footprints, with each frame's time and weight."""

import numpy as np

from ce_core.geometry.homography import compute_footprint_mask
from ce_core.geometry.viewpoint import MAX_RANGE_TO_HEIGHT, Viewpoint
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES
from ce_fusion.mapping.class_evidence import MAX_PASS_SECONDS, PASS_GAP_SECONDS, FrameEvidence

_MAX_FRAMES = 8192
# Only this central fraction of a frame counts as covered. Nearer the border, an object may have
# been truncated and discarded.
_INNER_FRACTION = 0.7
_FRAME_DTYPE = np.dtype(
    [
        ("view", int),
        ("time", float),
        ("weight", float),
        ("reliability", float),
        ("image_statistics", float, len(IMAGE_STATISTIC_NAMES)),
        ("camera_position", float, 3),
        ("centre", float, 2),
        ("span", float),
        ("footprint", float, (3, 3)),
    ]
)


class Coverage:
    def __init__(self) -> None:
        self._frames, self._frame_count = np.zeros(_MAX_FRAMES, _FRAME_DTYPE), 0
        self._view_indices: dict[str, int] = {}

    def add_frame(
        self,
        frame_evidence: FrameEvidence,
        viewpoint: Viewpoint,
        reliability: float,
        image_statistics: np.ndarray,
    ) -> None:
        # Lens distortion is ignored, since it is small in the central part.
        fx, fy, cx, cy = viewpoint.camera_model.intrinsics
        projection = np.array([(fx, 0, cx), (0, fy, cy), (0, 0, 1)]) @ viewpoint.rotation.T
        projection = np.column_stack([projection[:, :2], -projection @ viewpoint.position])
        footprint = projection / [
            [viewpoint.camera_model.width],
            [viewpoint.camera_model.height],
            [1],
        ]
        footprint[:2] = (footprint[:2] - (1 - _INNER_FRACTION) / 2 * footprint[2]) / _INNER_FRACTION
        source_fields = (
            self._view_indices.setdefault(frame_evidence.view, len(self._view_indices)),
            frame_evidence.time,
            frame_evidence.weight,
        )
        geometry_fields = (
            viewpoint.position,
            viewpoint.ground_points.mean(0),
            viewpoint.ground_span_metres,
            footprint,
        )
        self._frames[self._frame_count % _MAX_FRAMES] = (
            *source_fields,
            reliability,
            image_statistics,
            *geometry_fields,
        )
        self._frame_count += 1

    def find_reference_frames(
        self, frame_evidence: FrameEvidence, ground_points: np.ndarray, min_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count the frames of other passes that cover each of the (N, 2) `ground_points`.

        Also return the records of the frames that cover the points best.
        """
        frames = self._frames[: self._frame_count]
        finite_points = ground_points[np.isfinite(ground_points[:, 0])]
        is_other_pass = (
            np.abs(frames["time"] - frame_evidence.time) > MAX_PASS_SECONDS + PASS_GAP_SECONDS
        )
        is_other_pass |= frames["view"] != self._view_indices[frame_evidence.view]
        max_distance = np.ptp(finite_points, axis=0).max() + frames["span"]
        is_nearby = np.abs(frames["centre"] - finite_points.mean(0)).max(1) < max_distance
        frames = frames[is_other_pass & is_nearby & (frames["weight"] >= min_weight)]
        cameras = frames["camera_position"][:, None]
        is_in_range = (
            np.square(ground_points - cameras[..., :2]).sum(2)
            < (MAX_RANGE_TO_HEIGHT * cameras[..., 2]) ** 2
        )
        is_visible = compute_footprint_mask(frames["footprint"], ground_points) & is_in_range
        # The view's own passes may share its fault, so they have the lowest priority.
        suitability = is_visible.mean(1) * np.where(
            frames["view"] == self._view_indices[frame_evidence.view], 0.1, 1
        )
        return is_visible.sum(0), frames[suitability > 0.5 * suitability.max(initial=0)]

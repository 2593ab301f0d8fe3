"""The set of tracks, and its update with each frame."""

import itertools
from collections.abc import Sequence

import numpy as np

from ce_core.detections import compute_reported_score
from ce_core.formats.object_map import MapObject
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_core.geometry.matching import find_best_overlaps
from ce_core.geometry.viewpoint import Viewpoint
from ce_fusion.mapping.class_evidence import FrameEvidence
from ce_fusion.mapping.ground_detections import GroundDetections, is_inside_image
from ce_fusion.mapping.registration import Registration
from ce_fusion.mapping.track import MAX_COASTING_SECONDS, Track, TrackMeasurement

NEW_TRACK_MIN_SCORE = 0.3
"""A detection starts a track if the sum of its class scores reaches this value."""
# The total score that a track needs to appear on the map: with several detections, and with one.
_MIN_MAP_SCORE = 0.4
_MIN_SINGLE_DETECTION_SCORE = 0.8
# Two tracks whose ground boxes exceed this IoU are the same object.
_DUPLICATE_IOU = 0.4
# Fraction of the image size. Tracks closer to the border are not expected to be detected.
_VISIBILITY_MARGIN = 0.04
# A confirmed object that has disappeared retains its id for this long.
_LOST_TRACK_TIMEOUT_SECONDS = 600.0


def compute_ground_boxes(tracks: Sequence[Track], time: float) -> np.ndarray:
    boxes = [
        (*(centre := track.get_position(time)) - track.size / 2, *centre + track.size / 2)
        for track in tracks
    ]
    return np.array(boxes).reshape(-1, 4)


def project_tracks(tracks: Sequence[Track], viewpoint: Viewpoint, time: float) -> np.ndarray:
    """Return (N, 4) pixel boxes. Tracks behind the camera get zeros."""
    heights = np.array([track.static_position[2] for track in tracks])
    return np.nan_to_num(
        viewpoint.project_boxes_to_pixels(compute_ground_boxes(tracks, time), heights)
    )


class Tracker:
    def __init__(self) -> None:
        self.classes: tuple[str, ...] = ()
        self._tracks: dict[int, Track] = {}
        self._id_counter = itertools.count(1)

    def register_classes(self, classes: tuple[str, ...]) -> None:
        if new_classes := [name for name in dict.fromkeys(classes) if name not in self.classes]:
            self.classes += tuple(new_classes)
            for track in self._tracks.values():
                track.class_evidence.add_classes(len(new_classes))

    def find_nearby_tracks(self, viewpoint: Viewpoint) -> list[Track]:
        """Return the tracks in or near the frame's footprint, with a wide margin."""
        tracks = list(self._tracks.values())
        positions = np.array([track.static_position for track in tracks]).reshape(-1, 3)
        low, high = viewpoint.ground_points.min(0), viewpoint.ground_points.max(0)
        margin_metres = 0.4 * (high - low).max() + 10
        nearby = (
            (positions[:, :2] > low - margin_metres) & (positions[:, :2] < high + margin_metres)
        ).all(1)
        return list(itertools.compress(tracks, nearby))

    def compute_visible_mask(
        self,
        tracks: list[Track],
        ground_detections: GroundDetections,
        registration: Registration,
        time: float,
    ) -> np.ndarray:
        """True for each track that the frame detects or is expected to detect."""
        viewpoint = ground_detections.get_corrected_viewpoint(registration.pose_error)
        visible_mask = is_inside_image(
            project_tracks(tracks, viewpoint, time), viewpoint.image_size, _VISIBILITY_MARGIN
        )
        visible_mask &= viewpoint.get_visibility_mask(
            compute_centres(compute_ground_boxes(tracks, time))
        )
        visible_mask[registration.track_indices] = True
        return visible_mask

    def update_tracks(
        self,
        frame_evidence: FrameEvidence,
        ground_detections: GroundDetections,
        tracks: list[Track],
        registration: Registration,
        visible_mask: np.ndarray,
    ) -> None:
        points, extents = ground_detections.points, compute_sizes(ground_detections.boxes)
        covariances = ground_detections.pose_jacobians @ ground_detections.pose_jacobians.swapaxes(
            1, 2
        )
        covariances += ground_detections.centre_variances[:, None, None] * np.eye(2)

        def create_measurement(row: int) -> TrackMeasurement:
            position_fields = (
                points[row],
                covariances[row],
                registration.corrected_points[row],
                registration.variances[row],
            )
            geometry_fields = (
                ground_detections.parallax_factors[row],
                extents[row],
                ground_detections.viewpoint.position[2],
            )
            return TrackMeasurement(
                *position_fields, *geometry_fields, ground_detections.detections.class_scores[row]
            )

        matched_tracks = [tracks[track_index] for track_index in registration.track_indices]
        for row, track in zip(registration.detection_indices, matched_tracks, strict=True):
            track.record_detection(frame_evidence, create_measurement(row))
        matched_boxes = compute_ground_boxes(matched_tracks, frame_evidence.time)

        missed_tracks = [
            track
            for track in itertools.compress(tracks, visible_mask)
            if track not in matched_tracks
        ]
        nearest, overlap = find_best_overlaps(
            compute_ground_boxes(missed_tracks, frame_evidence.time), matched_boxes
        )
        for track, index, iou in zip(missed_tracks, nearest, overlap, strict=True):
            # An object that moves across a stationary one must not be merged with it.
            if iou > _DUPLICATE_IOU and not (
                matched_tracks[index].is_moving and track.is_confirmed
            ):
                matched_tracks[index] = self._merge_tracks(matched_tracks[index], track)
            else:
                track.record_miss(frame_evidence)

        is_new = (
            find_best_overlaps(
                np.tile(registration.corrected_points - points, 2) + ground_detections.boxes,
                matched_boxes,
            )[1]
            <= _DUPLICATE_IOU
        )
        is_new[registration.detection_indices] = False
        for row in np.flatnonzero(
            is_new & (ground_detections.detections.class_scores.sum(1) >= NEW_TRACK_MIN_SCORE)
        ).tolist():
            track = Track(next(self._id_counter), frame_evidence, create_measurement(row))
            self._tracks[track.id] = track

    def expire_tracks(self, time: float) -> None:
        for track in list(self._tracks.values()):
            unseen_seconds = time - track.last_seen_time
            if unseen_seconds > MAX_COASTING_SECONDS and (track.is_lost or track.is_moving):
                should_retain = (
                    track.detection_count >= 3 and unseen_seconds < _LOST_TRACK_TIMEOUT_SECONDS
                )
                if not (track.restore_static_position() if track.is_moving else should_retain):
                    del self._tracks[track.id]

    def build_map_objects(self, time: float) -> list[MapObject]:
        """Return the objects that are currently present, oldest first."""
        objects = []
        for track in self._tracks.values():
            scores = track.class_evidence.compute_scores()
            if not track.is_lost and scores.sum() >= (
                _MIN_MAP_SCORE if track.detection_count > 1 else _MIN_SINGLE_DETECTION_SCORE
            ):
                objects.append(
                    MapObject(
                        track.id,
                        self.classes[scores.argmax()],
                        float(compute_reported_score(scores)),
                        tuple(track.get_position(time).tolist()),
                        tuple(track.size.tolist()),
                        tuple(np.where(track.is_moving, track.velocity, 0).tolist()),
                        track.position_variance**0.5,
                        track.detection_count,
                        tuple(track.class_evidence.views),
                        track.last_seen_time,
                    )
                )
        return objects

    def _merge_tracks(self, first: Track, second: Track) -> Track:
        older, younger = sorted((first, second), key=lambda track: track.id)
        older.merge_track(self._tracks.pop(younger.id))
        return older

"""Labelling a frame with the objects that other passes detected, projected into its pixels."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from ce_core.detections import CONFIDENT_SCORE, DEFAULT_MIN_SCORE, Detections
from ce_core.geometry.boxes import (
    clip_boxes,
    compute_areas,
    compute_centres,
    compute_intersection_areas,
)
from ce_core.geometry.matching import find_best_overlaps
from ce_core.geometry.viewpoint import create_unit_grid
from ce_core.protocols import MIN_REFERENCE_VIEWS, Labels, Observation
from ce_fusion.mapping.class_evidence import FrameEvidence
from ce_fusion.mapping.ground_detections import EDGE_MARGIN, GroundDetections, is_inside_image
from ce_fusion.mapping.registration import register_detections
from ce_fusion.mapping.track import Track
from ce_fusion.mapping.tracker import NEW_TRACK_MIN_SCORE, Tracker, project_tracks
from ce_fusion.static_cameras.voting import MIN_LABEL_SCORE

_GRID_SIZE = 16
"""Cells along each side of a frame. Reference coverage is decided per cell."""
CELL_CENTRES = create_unit_grid(_GRID_SIZE, _GRID_SIZE)
_MIN_VISIBLE_FRACTION, _MIN_MATCH_IOU = 0.2, 0.4
_UNCERTAIN_SCORE = (DEFAULT_MIN_SCORE + CONFIDENT_SCORE) / 2
# If at least this many objects are missing from one frame, a degraded view is the likelier cause
# than their departure.
_MIN_MISSES_FOR_FAULT = 3
# Above this IoU the view's own box is used, since it has the correct parallax.
_OWN_BOX_MIN_IOU = 0.6


@dataclass(frozen=True, eq=False)
class PendingFrame:
    """An observation that is queued until other passes cover its ground."""

    observation: Observation
    evidence: FrameEvidence
    ground_detections: GroundDetections
    reliability: float


def label_frame(frame: PendingFrame, tracker: Tracker, covered_cells: np.ndarray) -> Labels:
    """Return the frame's labels. `covered_cells` marks the `CELL_CENTRES` that other passes cover.

    An object is uncertain if it is truncated, or may have arrived or left between the passes. It
    gets a label with an intermediate score, which training ignores. Its centre is excluded from the
    coverage, so that it does not count towards agreement.
    """
    observation, frame_evidence, ground_detections = (
        frame.observation,
        frame.evidence,
        frame.ground_detections,
    )
    tracks, image_size = (
        tracker.find_nearby_tracks(ground_detections.viewpoint),
        ground_detections.viewpoint.image_size,
    )
    registration = register_detections(ground_detections, tracks, frame_evidence.time)
    unclipped_boxes = project_tracks(
        tracks,
        ground_detections.get_corrected_viewpoint(registration.pose_error),
        frame_evidence.time,
    )
    boxes = clip_boxes(unclipped_boxes, observation.width, observation.height)
    own_boxes = observation.detections.boxes[
        observation.detections.class_scores.sum(1) >= NEW_TRACK_MIN_SCORE
    ]
    nearest, overlap = find_best_overlaps(boxes, own_boxes)
    boxes[overlap > _OWN_BOX_MIN_IOU] = own_boxes[nearest[overlap > _OWN_BOX_MIN_IOU]]

    reference_evidence = [
        track.class_evidence.compute_scores_excluding_pass(frame_evidence.view, frame_evidence.time)
        for track in tracks
    ]
    scores = np.array([track_scores for track_scores, _ in reference_evidence]).reshape(
        len(tracks), len(tracker.classes)
    )
    own_scores = np.zeros(len(tracks))
    own_scores[registration.track_indices] = ground_detections.detections.class_scores[
        registration.detection_indices
    ].sum(1)
    is_inside = is_inside_image(unclipped_boxes, image_size, 0) & is_inside_image(
        boxes, image_size, EDGE_MARGIN
    )
    is_labellable = is_inside & np.array([weight > 0 for _, weight in reference_evidence], bool)
    is_labellable &= _compute_labellable_mask(
        frame_evidence, tracks, scores.sum(1) * is_inside, own_scores
    )
    is_present = np.array([not track.is_lost for track in tracks], bool)
    is_stationary = is_present & np.array([not track.is_moving for track in tracks], bool)
    uncertain_boxes = boxes[
        is_stationary
        & ~is_labellable
        & (compute_areas(boxes) > _MIN_VISIBLE_FRACTION * compute_areas(unclipped_boxes))
    ]
    is_matched = (
        find_best_overlaps(own_boxes, np.concatenate([boxes[is_labellable], uncertain_boxes]))[1]
        > _MIN_MATCH_IOU
    )
    uncertain_boxes = np.concatenate([uncertain_boxes, own_boxes[~is_matched]])

    cells = np.concatenate(
        [CELL_CENTRES - 0.5 / _GRID_SIZE, CELL_CENTRES + 0.5 / _GRID_SIZE], 1
    ) * np.tile(image_size, 2)
    box_cores = 0.7 * np.tile(compute_centres(uncertain_boxes), 2) + 0.3 * uncertain_boxes
    footprints = _compute_footprints(
        covered_cells & ~compute_intersection_areas(cells[:, None], box_cores).any(1), image_size
    )
    labels = Labels(
        observation.view,
        observation.frame_number,
        Detections.create_empty(tracker.classes),
        footprints,
    )
    is_certain = is_labellable & is_present & labels.get_coverage_mask(boxes)
    ignored_boxes = np.concatenate(
        [uncertain_boxes, boxes[is_labellable & is_present & ~is_certain]]
    )
    all_scores = np.concatenate(
        [scores[is_certain], np.zeros((len(ignored_boxes), len(tracker.classes)))]
    )
    all_scores[is_certain.sum() :, 0] = _UNCERTAIN_SCORE
    all_boxes = np.concatenate([boxes[is_certain], ignored_boxes]).astype(np.float32)
    objects = Detections(all_boxes, all_scores.astype(np.float32), tracker.classes)
    return replace(labels, objects=objects.filter_by_score(MIN_LABEL_SCORE))


def _compute_labellable_mask(
    frame_evidence: FrameEvidence,
    tracks: list[Track],
    reference_scores: np.ndarray,
    own_scores: np.ndarray,
) -> np.ndarray:
    """True for each track that other passes can label in this frame.

    That requires that the object did not move, arrive or leave in between. `reference_scores` are
    the tracks' total scores from other passes, and `own_scores` those from this frame.
    """
    missed_mask = (reference_scores >= CONFIDENT_SCORE) & (own_scores == 0)
    is_view_degraded = missed_mask.sum() >= max(
        _MIN_MISSES_FOR_FAULT, (reference_scores >= CONFIDENT_SCORE).sum() / 2
    )
    labellable = []
    for track, reference_score, own_score, is_missed in zip(
        tracks, reference_scores, own_scores, missed_mask, strict=True
    ):
        is_seen_before_and_after = (
            track.first_seen_time < frame_evidence.time < track.last_seen_time
        )
        has_arrived_or_left = is_missed and not (
            is_view_degraded
            or track.is_low_detail_frame(frame_evidence)
            or is_seen_before_and_after
        )
        is_only_in_this_pass = (
            own_score >= NEW_TRACK_MIN_SCORE
            and track.detection_count >= 3
            and (reference_score < CONFIDENT_SCORE or track.is_lost)
        )
        labellable.append(
            track.last_moved_time < frame_evidence.time
            and not has_arrived_or_left
            and not is_only_in_this_pass
        )
    return np.array(labellable, bool)


def _compute_footprints(covered_cells: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Encode the mask as rectangular footprints, each repeated `MIN_REFERENCE_VIEWS` times."""
    matrices, top = [], 0
    for row, equal_rows in itertools.groupby(
        covered_cells.reshape(_GRID_SIZE, _GRID_SIZE).tolist()
    ):
        height = len(list(equal_rows))
        for left, right in np.flatnonzero(np.diff([0, *row, 0])).reshape(-1, 2):
            extent = np.array([right - left, height])
            matrix = np.diag([*(_GRID_SIZE / image_size / extent), 1])
            matrix[:2, 2] = -np.array([left, top]) / extent
            matrices += [matrix] * MIN_REFERENCE_VIEWS
        top += height
    return np.array(matrices).reshape(-1, 3, 3)

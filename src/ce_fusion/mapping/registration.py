"""Associating a frame's ground detections with tracks, in metres.

A pose error shifts all of a frame's objects together, often by more than their spacing. So the pose
error is estimated first, from the layout of the objects, and detections are assigned afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ce_core.geometry.boxes import compute_sizes
from ce_fusion.mapping.ground_detections import GroundDetections
from ce_fusion.mapping.track import Track

MAHALANOBIS_GATE = 14.0
"""Squared Mahalanobis distance that a true match exceeds with a probability of 0.001."""
# A single match could be a moving object, which must not be mistaken for a pose error.
_MIN_LANDMARKS = 2
# Fraction of the object's size. A box centre shifts with the viewing direction.
_CENTRE_STD_FRACTION = 0.07
_LOG_SIZE_STD, _MAX_SIZE_RATIO = 0.25, 2.0
_MAX_HYPOTHESES = 48


@dataclass(frozen=True, eq=False)
class Registration:
    detection_indices: np.ndarray
    track_indices: np.ndarray
    """(M,) indices. `detection_indices[i]` is matched with `track_indices[i]`."""
    pose_error: np.ndarray
    """(6,) estimated pose error, in standard deviations."""
    corrected_points: np.ndarray
    """(N, 2) centres of all detections, with the pose error removed."""
    variances: np.ndarray
    """(N,) variances of `corrected_points`."""


def register_detections(
    ground_detections: GroundDetections, tracks: Sequence[Track], time: float
) -> Registration:
    """Estimate the pose error and match detections to tracks, at the frame's `time` in seconds."""
    positions = np.array([track.static_position for track in tracks]).reshape(-1, 3)
    lengths = np.array([track.size.max() for track in tracks])
    height_corrected_points = (
        ground_detections.points[:, None]
        - ground_detections.parallax_factors[:, None] * positions[:, 2:]
    )
    offsets = height_corrected_points - positions[:, :2]
    log_size_ratios = np.log(compute_sizes(ground_detections.boxes).max(1)[:, None] / lengths)
    size_costs = np.where(
        np.abs(log_size_ratios) < np.log(_MAX_SIZE_RATIO),
        (log_size_ratios / _LOG_SIZE_STD) ** 2,
        np.inf,
    )
    shape_variances = (_CENTRE_STD_FRACTION * lengths) ** 2
    variances = (
        ground_detections.centre_variances[:, None]
        + shape_variances
        + [track.position_variance for track in tracks]
    )

    is_stationary = np.array([not track.is_moving for track in tracks], bool)
    is_landmark = is_stationary & np.array([not track.is_lost for track in tracks], bool)
    pose_error, pose_covariance = _estimate_pose_error(
        ground_detections.pose_jacobians,
        offsets,
        variances,
        np.where(is_landmark, size_costs, np.inf),
    )
    shifts = ground_detections.pose_jacobians @ pose_error
    pose_variances = (
        np.einsum(
            "nak,kl,nal->n",
            ground_detections.pose_jacobians,
            pose_covariance,
            ground_detections.pose_jacobians,
        )
        / 2
    )

    costs = _compute_costs(offsets - shifts[:, None], variances + pose_variances[:, None])
    costs[:, ~is_stationary] = np.inf
    for track_index, track in enumerate(tracks):
        if prediction := track.predict_position(time):
            residuals = height_corrected_points[:, track_index] - shifts - prediction[0]
            motion_costs = _compute_costs(
                residuals,
                ground_detections.centre_variances
                + pose_variances
                + shape_variances[track_index]
                + prediction[1],
            )
            costs[:, track_index] = np.minimum(costs[:, track_index], motion_costs)
    # Penalise low scores, so that a weak duplicate does not displace a track's true detection.
    costs += size_costs - 4 * np.log(
        ground_detections.detections.class_scores.sum(1, keepdims=True)
    )
    return Registration(
        *_solve_assignment(costs),
        pose_error,
        ground_detections.points - shifts,
        ground_detections.centre_variances + pose_variances,
    )


def _compute_costs(offsets: np.ndarray, variances: np.ndarray) -> np.ndarray:
    distances = np.square(offsets).sum(-1) / variances
    return np.where(distances < MAHALANOBIS_GATE, distances + 2 * np.log(variances), np.inf)


def _solve_assignment(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Imported lazily: it takes 11 MB, and static cameras do not need it.
    from scipy.optimize import linear_sum_assignment

    is_feasible = np.isfinite(costs)
    # Each match adds a bounded score, so that a chain of poor matches cannot displace a good one.
    rewards = np.where(is_feasible, costs - costs[is_feasible].max(initial=0) - 1, 0)
    rows, columns = linear_sum_assignment(rewards)
    return rows[is_feasible[rows, columns]], columns[is_feasible[rows, columns]]


def _estimate_pose_error(
    jacobians: np.ndarray, offsets: np.ndarray, variances: np.ndarray, size_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of the pose error.

    As in RANSAC, each plausible match gives a hypothesis. The hypothesis that most other matches
    support is refined on its inliers.
    """
    pose_error, pose_covariance = np.zeros(6), np.eye(6)
    total_variances = variances + np.square(jacobians).sum((1, 2))[:, None] / 2
    prior_costs = np.square(offsets).sum(2) / total_variances + size_costs
    rows, columns = np.nonzero(prior_costs < MAHALANOBIS_GATE)
    if len(rows) < _MIN_LANDMARKS:
        return pose_error, pose_covariance
    jacobians = jacobians[rows]
    offsets = offsets[rows, columns]
    variances = variances[rows, columns]
    hypothesis_indices = np.argsort(prior_costs[rows, columns], kind="stable")[
        :: 1 + len(rows) // _MAX_HYPOTHESES
    ]
    hypotheses = np.array(
        [
            _fit_pose_error(jacobians[[k]], offsets[[k]], variances[[k]])[0]
            for k in hypothesis_indices
        ]
    )
    residuals = (
        np.square(offsets - np.einsum("pak,gk->gpa", jacobians, hypotheses)).sum(2) / variances
    )
    row_starts = np.flatnonzero(np.diff(rows, prepend=-1))
    support = np.maximum.reduceat(np.exp(-residuals / 4), row_starts, axis=1).sum(1)
    estimate = hypotheses[np.argmax(support - np.square(hypotheses).sum(1) / 8)]
    for _ in range(2):
        residuals = np.square(offsets - jacobians @ estimate).sum(1) / variances
        nearest = np.lexsort((residuals, rows))[row_starts]
        inliers = nearest[residuals[nearest] < MAHALANOBIS_GATE / 2]
        if len(inliers) < _MIN_LANDMARKS:
            return pose_error, pose_covariance
        estimate, covariance = _fit_pose_error(
            jacobians[inliers], offsets[inliers], variances[inliers]
        )
    return estimate, covariance


def _fit_pose_error(
    jacobians: np.ndarray, offsets: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, ...]:
    weighted = jacobians / variances[:, None, None]
    covariance = np.linalg.inv(np.eye(6) + np.einsum("nak,nal->kl", weighted, jacobians))
    return covariance @ np.einsum("nak,na->k", weighted, offsets), covariance

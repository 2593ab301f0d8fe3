"""The track of one ground object: its position or motion, and whether it is still present."""

from dataclasses import dataclass

import numpy as np

from ce_fusion.mapping.class_evidence import ClassEvidence, FrameEvidence

MAX_COASTING_SECONDS = 5.0
"""How long a moving object is extrapolated without a detection."""
# Prior standard deviation of an object's height, as a fraction of its size. Parallax refines it.
_HEIGHT_STD_FRACTION = 0.2
# Standard deviations, in m/s for the speeds and m/s² for the acceleration.
_INITIAL_SPEED_STD = 10.0
_STATIONARY_SPEED_STD = 2.0
_ACCELERATION_STD = 1.0
_MIN_MOVING_SPEED = 1.5
# Squared Mahalanobis distance above which an object counts as displaced or moving.
_MOTION_GATE = 12.0
_MIN_MOTION_COUNT = 2
_MAX_DETAIL_DROP = 0.6
_MAX_RESTORE_METRES = 50.0
_CONFIRMATION_SECONDS = 4.0
"""Observation time that confirms an object, and time of misses after which it is lost."""
# Measurements decay beyond this much observation time, so that slow drift is tracked.
_AVERAGING_WINDOW_SECONDS = 120.0


@dataclass(frozen=True, eq=False)
class TrackMeasurement:
    point: np.ndarray
    covariance: np.ndarray
    """`point` and `covariance` use the reported pose. Its errors average out over many frames,
    which makes the map accurate."""
    registered_point: np.ndarray
    registered_variance: float
    """The registered values use the pose fitted to the map. Only they reveal object motion."""
    parallax_factor: np.ndarray
    size: np.ndarray
    camera_height: float
    scores: np.ndarray


class Track:
    static_position: np.ndarray
    """East, north, and the height of the object's centre, in metres."""
    position_variance: float

    def __init__(
        self, track_id: int, frame_evidence: FrameEvidence, measurement: TrackMeasurement
    ) -> None:
        self.id, self.class_evidence = track_id, ClassEvidence(len(measurement.scores))
        self.size = measurement.size
        self.first_seen_time = self.last_seen_time = frame_evidence.time
        self.last_moved_time = -np.inf
        """The last time at which motion was detected."""
        self.is_moving, self.detection_count = False, 0
        self.velocity = np.zeros(2)
        self._observed_seconds = self._missed_seconds = self._size_weight = 0.0
        self._mean_log_detail = frame_evidence.log_detail
        self._motion_count = 0
        self._saved_static_state: tuple[np.ndarray, float, np.ndarray, float] | None = None
        self._reset_filter(
            measurement.registered_point, measurement.registered_variance, _INITIAL_SPEED_STD
        )
        self._reset_static_position()
        self._update_static_position(
            measurement, measurement.registered_point, frame_evidence.interval_seconds
        )
        self._update_appearance(frame_evidence, measurement)

    @property
    def is_lost(self) -> bool:
        return self._missed_seconds > 0.9 * min(self._observed_seconds, _CONFIRMATION_SECONDS)

    @property
    def is_confirmed(self) -> bool:
        return self.detection_count >= 3 and not self.is_lost

    def get_position(self, time: float) -> np.ndarray:
        prediction = self.predict_position(time) if self.is_moving else None
        return prediction[0] if prediction else self.static_position[:2]

    def predict_position(self, time: float) -> tuple[np.ndarray, float] | None:
        """Return the extrapolated position and its variance, or None beyond the coasting time."""
        if abs(elapsed_seconds := time - self.last_seen_time) > MAX_COASTING_SECONDS:
            return None
        return self._filter_position + elapsed_seconds * self.velocity, float(
            self._predict_covariance(elapsed_seconds)[0, 0]
        )

    def record_detection(
        self, frame_evidence: FrameEvidence, measurement: TrackMeasurement
    ) -> None:
        if self.is_lost:
            # Another object may now occupy this position.
            self.class_evidence.decay_weights(0.25)
        point = measurement.registered_point - measurement.parallax_factor * self.static_position[2]
        self._update_filter(point, measurement.registered_variance, frame_evidence.time)
        total_variance = (
            measurement.registered_variance + self.position_variance + (0.07 * self.size.max()) ** 2
        )
        is_displaced = (
            np.square(point - self.static_position[:2]).sum() > _MOTION_GATE * total_variance
        )
        squared_speed = np.square(self.velocity).sum()
        # The gate is lower for an object that moved recently than for one that starts to move.
        velocity_gate = _MOTION_GATE / (
            6 if frame_evidence.time - self.last_moved_time < 4 * MAX_COASTING_SECONDS else 1
        )
        is_fast = squared_speed > max(
            velocity_gate * self._filter_covariance[1, 1], _MIN_MOVING_SPEED**2
        )
        # A low-score box often covers only part of the object, which would look like motion.
        if measurement.scores.sum() > 0.5:
            self._motion_count = self._motion_count + 1 if is_displaced or is_fast else 0
        if self._motion_count >= _MIN_MOTION_COUNT:
            if self._stationary_seconds >= _CONFIRMATION_SECONDS:
                self._saved_static_state = (
                    self._normal_equations,
                    self._stationary_seconds,
                    self.static_position,
                    self.position_variance,
                )
            self.last_moved_time = frame_evidence.time
            self._reset_static_position()
        self.is_moving = frame_evidence.time - self.last_moved_time < MAX_COASTING_SECONDS / 2
        if self.last_moved_time == frame_evidence.time or not is_displaced:
            self._update_static_position(
                measurement,
                measurement.point,
                frame_evidence.interval_seconds * measurement.scores.sum(),
            )
        self._update_appearance(frame_evidence, measurement)

    def restore_static_position(self) -> bool:
        """Restore the last static position of a moving track that is no longer detected.

        A pose error also looks like motion, and the next pass resolves which it was. Returns False
        if there is no such position, or it is more than `_MAX_RESTORE_METRES` away.
        """
        if (
            not self._saved_static_state
            or np.linalg.norm(self._saved_static_state[2] - self.static_position)
            > _MAX_RESTORE_METRES
        ):
            return False
        (
            self._normal_equations,
            self._stationary_seconds,
            self.static_position,
            self.position_variance,
        ) = self._saved_static_state
        self._saved_static_state, self.is_moving, self._motion_count = None, False, 0
        return True

    def is_low_detail_frame(self, frame_evidence: FrameEvidence) -> bool:
        """Whether the frame has far less contrast or sharpness than those that detected the
        object."""
        return frame_evidence.log_detail < self._mean_log_detail - _MAX_DETAIL_DROP

    def record_miss(self, frame_evidence: FrameEvidence) -> None:
        """Record a missed detection. It counts less from a view with a lower weight than the
        best."""
        if frame_evidence.class_mask[self.class_evidence.compute_scores().argmax()] and not (
            self.is_lost or self.is_low_detail_frame(frame_evidence)
        ):
            self._missed_seconds += frame_evidence.interval_seconds * min(
                2 * frame_evidence.weight / self.class_evidence.max_weight, 1
            )
            self.class_evidence.add_scores(frame_evidence, 0.0)

    def merge_track(self, duplicate: "Track") -> None:
        """Merge a newer track of the same object into this one."""
        self.class_evidence.merge_evidence(duplicate.class_evidence)
        if duplicate._observed_seconds > self._observed_seconds or duplicate.is_moving:
            retained_fields = (
                self.id,
                self.class_evidence,
                self.first_seen_time,
                self.detection_count,
            )
            vars(self).update(vars(duplicate))
            self.id, self.class_evidence, self.first_seen_time, self.detection_count = (
                retained_fields
            )
        self.detection_count += duplicate.detection_count
        self.last_seen_time = max(self.last_seen_time, duplicate.last_seen_time)
        self._missed_seconds = 0.0

    def _update_appearance(
        self, frame_evidence: FrameEvidence, measurement: TrackMeasurement
    ) -> None:
        # Classification is most accurate from directly above.
        weight = 1 / (1 + np.square(measurement.parallax_factor).sum())
        self.class_evidence.add_scores(frame_evidence, measurement.scores, weight)
        weight *= frame_evidence.interval_seconds * measurement.scores.sum() ** 2
        self._size_weight = min(self._size_weight + weight, _AVERAGING_WINDOW_SECONDS)
        size = measurement.size * np.clip(
            1 - self.static_position[2] / measurement.camera_height, 0.5, 1.5
        )
        self.size = self.size + (size - self.size) * weight / self._size_weight
        # The mean adapts slowly to low-detail frames, or a foggy view would soon become the
        # baseline.
        update_rate = weight / self._size_weight
        self._mean_log_detail += (
            (frame_evidence.log_detail - self._mean_log_detail)
            * update_rate
            * (0.1 if self.is_low_detail_frame(frame_evidence) else 1)
        )
        self.last_seen_time = max(self.last_seen_time, frame_evidence.time)
        self._missed_seconds = 0.0
        self._observed_seconds = self._observed_seconds + frame_evidence.interval_seconds
        self.detection_count = self.detection_count + 1

    def _reset_static_position(self) -> None:
        self._normal_equations, self._stationary_seconds = np.zeros((3, 4)), 0.0

    def _update_static_position(
        self, measurement: TrackMeasurement, point: np.ndarray, weight: float
    ) -> None:
        """Update the least-squares estimate of east, north and height.

        The measurement model is `point = position + height * parallax_factor`.
        """
        rows = np.column_stack([np.eye(2), measurement.parallax_factor, point])
        self._stationary_seconds += weight
        decay_factor = 1 - weight / _AVERAGING_WINDOW_SECONDS * (
            self._stationary_seconds > _AVERAGING_WINDOW_SECONDS
        )
        terms = rows[:, :3].T @ np.linalg.solve(measurement.covariance, rows)
        self._normal_equations = decay_factor * self._normal_equations + weight * terms
        prior = np.diag(
            [0, 0, min(self._stationary_seconds, 1) / (_HEIGHT_STD_FRACTION * self.size.max()) ** 2]
        )
        covariance = np.linalg.inv(self._normal_equations[:, :3] + prior)
        self.static_position = covariance @ self._normal_equations[:, 3]
        self.position_variance = (
            float(covariance[:2, :2].trace()) / 2 * min(self._stationary_seconds, 1)
        )

    def _reset_filter(self, point: np.ndarray, variance: float, speed_std: float) -> None:
        self._filter_position, self.velocity = point, np.zeros(2)
        self._filter_covariance = np.diag([variance, speed_std**2])

    def _predict_covariance(self, elapsed_seconds: float) -> np.ndarray:
        transition, acceleration_gain = (
            np.array([(1, elapsed_seconds), (0, 1)]),
            np.array([elapsed_seconds / 2, 1]),
        )
        noise = (
            _ACCELERATION_STD**2
            * abs(elapsed_seconds)
            * np.outer(acceleration_gain, acceleration_gain)
        )
        return np.asarray(transition @ self._filter_covariance @ transition.T + noise)

    def _update_filter(self, point: np.ndarray, variance: float, time: float) -> None:
        """Update a constant-velocity Kalman filter, whose two axes share one covariance."""
        if (elapsed_seconds := time - self.last_seen_time) > MAX_COASTING_SECONDS:
            self._reset_filter(point, variance, _STATIONARY_SPEED_STD)
        elif elapsed_seconds >= 0:
            covariance = self._predict_covariance(elapsed_seconds)
            predicted_position = self._filter_position + elapsed_seconds * self.velocity
            gain, innovation = (
                covariance[0] / (covariance[0, 0] + variance),
                point - predicted_position,
            )
            self._filter_position = predicted_position + gain[0] * innovation
            self.velocity = self.velocity + gain[1] * innovation
            self._filter_covariance = covariance - np.outer(gain, covariance[0])

"""On-board behaviour of a simulated drone: waypoint following, pose noise and lens fogging."""

import numpy as np
from scipy.spatial.transform import Rotation

from ce_sim import faults
from ce_sim.gazebo.flight import Drone, FlightSettings

_CRUISE_SPEED = 15.0  # m/s
_DECELERATION = 2.5  # m/s²
_WAYPOINT_RADIUS_METRES = 15.0
_DRIFT_SECONDS = 3.0
"""Correlation time of the pose error, a Gauss-Markov process that models estimator drift."""
_FOG_RAMP_SECONDS, _FOG_DENSITY, _FOG_BLUR_SIGMA = 5.0, 0.85, 1.0


class Avionics:
    def __init__(self, drone: Drone, flight: FlightSettings, drone_index: int) -> None:
        self.drone = drone
        self._fog_start_seconds = flight.fog_at if drone.has_fog_fault else np.inf
        self._route = np.concatenate([drone.waypoints, drone.waypoints[-2:0:-1]])
        self._waypoint_index = 0
        self._rng = np.random.default_rng([flight.seed, 2, drone_index])
        self._pose_std = np.repeat([flight.position_noise, np.radians(flight.attitude_noise)], 3)
        self._pose_error, self._last_error_time = self._rng.standard_normal(6), 0.0

    def compute_velocity_command(
        self, position: np.ndarray, attitude: Rotation
    ) -> tuple[np.ndarray, float]:
        """Return the linear velocity in the body frame (m/s) and the yaw rate (rad/s)."""
        waypoint_offset = self._route[self._waypoint_index] - position
        if (distance := float(np.linalg.norm(waypoint_offset[:2]))) < _WAYPOINT_RADIUS_METRES:
            self._waypoint_index = (self._waypoint_index + 1) % len(self._route)
        speed = min(_CRUISE_SPEED, np.sqrt(2 * _DECELERATION * distance))
        velocity = [
            *(waypoint_offset[:2] * speed / max(distance, _WAYPOINT_RADIUS_METRES)),
            np.clip(waypoint_offset[2], -2, 2),
        ]
        yaw_rate = np.sin(self.drone.yaw - attitude.as_euler("xyz")[2])
        return attitude.inv().apply(velocity), float(yaw_rate)

    def estimate_pose(
        self, time: float, position: np.ndarray, attitude: Rotation
    ) -> tuple[np.ndarray, Rotation]:
        correlation = np.exp(-abs(time - self._last_error_time) / _DRIFT_SECONDS)
        self._last_error_time = time
        innovation = np.sqrt(1 - correlation**2) * self._rng.standard_normal(6)
        self._pose_error = correlation * self._pose_error + innovation
        position_error, attitude_error = np.split(self._pose_error * self._pose_std, 2)
        return position + position_error, Rotation.from_rotvec(attitude_error) * attitude

    def apply_camera_fault(self, flight_seconds: float, image: np.ndarray) -> np.ndarray:
        severity = min((flight_seconds - self._fog_start_seconds) / _FOG_RAMP_SECONDS, 1)
        if severity <= 0:
            return image
        return faults.add_haze(
            faults.apply_gaussian_blur(image, _FOG_BLUR_SIGMA * severity), _FOG_DENSITY * severity
        )

"""Buffers a drone's poses, gimbal attitudes, GNSS fixes and calibration to compute viewpoints."""

import bisect
import math
import threading
from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from ce_core.config.settings import NavigationSettings
from ce_core.errors import InputError
from ce_core.geometry.camera_model import CameraModel
from ce_core.geometry.geodesy import to_degrees
from ce_core.geometry.viewpoint import OPTICAL_TO_BODY, Viewpoint

MAX_GAP_SECONDS = 2.5
"""The longest interval between two samples across which a pose is interpolated."""
_HISTORY_NS = 30 * 10**9
_STAMP_TOLERANCE_SECONDS = 0.02
"""How far a stamp may lie outside the buffered range. A drone barely rotates in this time."""
_MAX_FIX_COUNT = 50
_NADIR_MOUNT_DEGREES = (0.0, 90.0, 0.0)
_FRD_TO_FLU = Rotation.from_quat([1, 0, 0, 0])
"""180 degrees about x: between forward-right-down and forward-left-up axes."""


class ViewpointUnavailableError(InputError):
    """The messages received so far are insufficient to compute a frame's viewpoint."""


class _PoseSeries:
    """A time series of positions and attitudes from one topic."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self.stamps_ns: list[int] = []
        self._samples: list[np.ndarray] = []

    def add_sample(
        self, stamp_ns: int, position: Sequence[float], quaternion: Sequence[float]
    ) -> None:
        sample = np.array([*position, *quaternion], float)
        if not np.isfinite(sample).all() or not 0.9 < math.hypot(*quaternion) < 1.1:
            raise InputError(
                f"{self._topic}: invalid pose: position={sample[:3].tolist()}, "
                f"quaternion={sample[3:].tolist()}"
            )
        # A large backward jump in time means that a bag has looped.
        if self.stamps_ns and stamp_ns < self.stamps_ns[-1] - MAX_GAP_SECONDS * 1e9:
            self.stamps_ns, self._samples = [], []
        start = bisect.bisect_left(self.stamps_ns, stamp_ns)
        end = bisect.bisect(self.stamps_ns, stamp_ns)
        self.stamps_ns[start:end], self._samples[start:end] = [stamp_ns], [sample]
        expired_count = bisect.bisect(self.stamps_ns, stamp_ns - _HISTORY_NS)
        del self.stamps_ns[:expired_count], self._samples[:expired_count]

    def interpolate_pose(
        self, stamp_ns: int, tolerance_seconds: float
    ) -> tuple[np.ndarray, Rotation]:
        if not self.stamps_ns:
            raise ViewpointUnavailableError(f"no message received on {self._topic}")
        after = min(bisect.bisect_left(self.stamps_ns, stamp_ns), len(self.stamps_ns) - 1)
        before = after - (after > 0 and self.stamps_ns[after] > stamp_ns)
        before_ns, after_ns = self.stamps_ns[before], self.stamps_ns[after]
        if before == after and abs(stamp_ns - before_ns) > tolerance_seconds * 1e9:
            raise ViewpointUnavailableError(
                f"the image stamp is {(stamp_ns - before_ns) / 1e9:+.2f} s from the nearest "
                f"message on {self._topic}; if the two clocks differ, set camera_offset"
            )
        if after_ns - before_ns > MAX_GAP_SECONDS * 1e9:
            raise ViewpointUnavailableError(f"{self._topic} has a gap of over {MAX_GAP_SECONDS} s")
        fraction = (stamp_ns - before_ns) / (after_ns - before_ns) if after_ns > before_ns else 0.0
        samples = np.array([self._samples[before], self._samples[after]])
        positions, attitudes = samples[:, :3], Rotation.from_quat(samples[:, 3:])
        position = positions[0] + fraction * (positions[1] - positions[0])
        return position, Slerp([0, 1], attitudes)(fraction)


class PoseBuffer:
    """Thread-safe. Stamps are in nanoseconds, and quaternions are in x, y, z, w order."""

    def __init__(self, settings: NavigationSettings) -> None:
        self.settings = settings
        self.camera_model: CameraModel | None = None
        self._condition = threading.Condition()
        self._poses = _PoseSeries(settings.pose)
        self._gimbal_attitudes = _PoseSeries(settings.gimbal)
        self._pending_fixes: deque[tuple[int, Sequence[float]]] = deque(maxlen=_MAX_FIX_COUNT)
        self._origin_estimates: deque[tuple[float, ...]] = deque(maxlen=_MAX_FIX_COUNT)
        angles = settings.mount or ((0, 0, 0) if settings.gimbal else _NADIR_MOUNT_DEGREES)
        self._mount_rotation = Rotation.from_euler("xyz", angles, degrees=True)

    def add_pose(
        self, stamp_ns: int, position: Sequence[float], quaternion: Sequence[float]
    ) -> None:
        with self._condition:
            self._poses.add_sample(stamp_ns, position, quaternion)
            self._match_fixes_to_poses()
            self._condition.notify_all()

    def add_gimbal_attitude(self, stamp_ns: int | None, quaternion: Sequence[float]) -> None:
        """If `stamp_ns` is None, the stamp of the latest pose is used."""
        with self._condition:
            if stamp_ns is not None or self._poses.stamps_ns:
                sample_stamp_ns = self._poses.stamps_ns[-1] if stamp_ns is None else stamp_ns
                self._gimbal_attitudes.add_sample(sample_stamp_ns, (0, 0, 0), quaternion)
                self._condition.notify_all()

    def add_fix(self, stamp_ns: int, latitude: float, longitude: float, altitude: float) -> None:
        if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):
            with self._condition:
                self._pending_fixes.append((stamp_ns, (latitude, longitude, altitude)))
                self._match_fixes_to_poses()
                self._condition.notify_all()

    def get_viewpoint(
        self, stamp_ns: int, width: int, height: int, timeout_seconds: float = 0.0
    ) -> Viewpoint:
        """Wait up to `timeout_seconds` for missing data, then raise `ViewpointUnavailableError`."""
        with self._condition:
            viewpoint = self._condition.wait_for(
                lambda: self.try_get_viewpoint(stamp_ns, width, height), timeout_seconds
            )
            return viewpoint or self._compute_viewpoint(
                stamp_ns, width, height, _STAMP_TOLERANCE_SECONDS
            )

    def try_get_viewpoint(self, stamp_ns: int, width: int, height: int) -> Viewpoint | None:
        """Return the viewpoint, or None unless samples before and after `stamp_ns` are buffered."""
        try:
            with self._condition:
                return self._compute_viewpoint(stamp_ns, width, height, 0)
        except InputError:
            return None

    def estimate_gsd(self, stamp_ns: int, width: int, height: int) -> float:
        """Estimate the ground sample distance without waiting for the next pose; 0 if unknown."""
        try:
            with self._condition:
                return self._compute_viewpoint(stamp_ns, width, height, MAX_GAP_SECONDS).gsd
        except InputError:
            return 0.0

    def _compute_viewpoint(
        self, stamp_ns: int, width: int, height: int, tolerance_seconds: float
    ) -> Viewpoint:
        settings = self.settings
        stamp_ns -= round(settings.camera_offset * 1e9)
        position, body_attitude = self._poses.interpolate_pose(stamp_ns, tolerance_seconds)
        camera_attitude = (
            self._compute_gimbal_attitude(body_attitude, stamp_ns, tolerance_seconds)
            if settings.gimbal
            else body_attitude
        ) * self._mount_rotation
        if settings.fov:
            camera_model = CameraModel.create_pinhole(width, height, math.radians(settings.fov))
        elif self.camera_model:
            camera_model = self.camera_model.scale_to_size(width, height)
        else:
            raise ViewpointUnavailableError(
                "no CameraInfo received; set camera_info to its topic, or set fov"
            )
        origin = self._estimate_origin()
        position = position + body_attitude.apply(settings.mount_offset or (0, 0, 0))
        if settings.elevation is not None:
            position[2] += sum(origin[2:]) - settings.elevation
        return Viewpoint(
            camera_model, position, camera_attitude.as_matrix() @ OPTICAL_TO_BODY, origin[:2]
        )

    def _compute_gimbal_attitude(
        self, body_attitude: Rotation, stamp_ns: int, tolerance_seconds: float
    ) -> Rotation:
        """Return the gimbal's attitude in the world frame."""
        frame, is_frd = self.settings.gimbal_frame, self.settings.gimbal_axes == "frd"
        _, attitude = self._gimbal_attitudes.interpolate_pose(stamp_ns, tolerance_seconds)
        if is_frd:
            attitude = _FRD_TO_FLU * attitude * _FRD_TO_FLU.inv()
        if frame == "body":
            return body_attitude * attitude
        east, north, _ = body_attitude.apply([1, 0, 0])
        # With FRD axes the world frame is north-east-down, whose x axis is 90 degrees from east.
        heading = np.arctan2(north, east) if frame == "level" else is_frd * np.pi / 2
        return Rotation.from_rotvec([0, 0, heading]) * attitude

    def _estimate_origin(self) -> tuple[float, ...]:
        if self.settings.origin or not self.settings.fix:
            return self.settings.origin
        if not self._origin_estimates:
            raise ViewpointUnavailableError(f"no valid fix received on {self.settings.fix}")
        # The median of recent estimates tracks odometry drift and rejects outlier fixes.
        return tuple(np.sort(self._origin_estimates, 0)[len(self._origin_estimates) // 2].tolist())

    def _match_fixes_to_poses(self) -> None:
        """Estimate the pose frame's origin by subtracting the pose at each fix's stamp from the
        fix."""
        while (
            self._pending_fixes
            and self._poses.stamps_ns
            and self._pending_fixes[0][0] <= self._poses.stamps_ns[-1]
        ):
            stamp_ns, fix = self._pending_fixes.popleft()
            try:
                position, _ = self._poses.interpolate_pose(stamp_ns, 0.1)
            except ViewpointUnavailableError:
                continue
            self._origin_estimates.append(
                (*to_degrees(fix, -position[:2])[0], fix[2] - position[2])
            )

"""Camera intrinsics and distortion: maps pixels to rays in the optical frame (x right, y down)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from ce_core.errors import InputError

FISHEYE_MODEL = "equidistant"
_COEFFICIENT_COUNTS = {
    "plumb_bob": (4, 5, 8),
    "rational_polynomial": (8, 12, 14),
    FISHEYE_MODEL: (4,),
}
# OpenCV stops after five iterations, which leaves an error of several pixels in a wide-angle lens.
# `unproject_pixels` corrects the residual this many times.
_UNDISTORT_ITERATIONS = 3
_ZERO_VECTOR, _IDENTITY_MATRIX = np.zeros(3), np.eye(3)


@dataclass(frozen=True)
class CameraModel:
    width: int
    height: int
    intrinsics: tuple[float, ...]
    """fx, fy, cx, cy in pixels. The origin is the image's top left corner, as for boxes."""
    distortion_model: str = ""
    distortion: tuple[float, ...] = ()
    """The distortion coefficients, as in `sensor_msgs/CameraInfo`."""

    def __post_init__(self) -> None:
        sizes = self.width, self.height, *self.intrinsics[:2]
        if min(sizes) <= 0 or not np.isfinite([*self.intrinsics, *self.distortion]).all():
            raise InputError(
                f"the camera is not calibrated: size={self.width}x{self.height}, "
                f"intrinsics={self.intrinsics}, distortion={self.distortion}"
            )
        supported_counts = _COEFFICIENT_COUNTS.get(self.distortion_model, ())
        if self.distortion and len(self.distortion) not in supported_counts:
            raise InputError(
                f"distortion model {self.distortion_model!r} with {len(self.distortion)} "
                f"coefficients is not supported: use {', '.join(_COEFFICIENT_COUNTS)}"
            )

    @classmethod
    def create_pinhole(cls, width: int, height: int, fov_radians: float) -> CameraModel:
        """`fov_radians` is the horizontal field of view."""
        focal_length = width / 2 / math.tan(fov_radians / 2)
        return cls(width, height, (focal_length, focal_length, width / 2, height / 2))

    @property
    def fov_radians(self) -> float:
        return 2 * math.atan(self.width / 2 / self.intrinsics[0])

    def scale_to_size(self, width: int, height: int) -> CameraModel:
        if (width, height) == (self.width, self.height):
            return self
        scale_factors = width / self.width, height / self.height
        if abs(scale_factors[0] / scale_factors[1] - 1) > 0.01:
            raise InputError(
                f"image size {width}x{height} has a different aspect ratio than the "
                f"calibration size {self.width}x{self.height}"
            )
        intrinsics = tuple(np.multiply(self.intrinsics, scale_factors * 2).tolist())
        return replace(self, width=width, height=height, intrinsics=intrinsics)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (N, 2) pixels to (N, 3) rays with z = 1."""
        normalised = (pixels - np.array(self.intrinsics[2:])) / self.intrinsics[:2]
        if self.distortion and len(normalised):
            target = corrected = normalised
            for _ in range(_UNDISTORT_ITERATIONS):
                corrected = (
                    corrected + target - self._distort_points(self._undistort_points(corrected))
                )
            normalised = self._undistort_points(corrected)
        return np.column_stack([normalised, np.ones(len(normalised))])

    def project_rays(self, rays: np.ndarray) -> np.ndarray:
        """Convert (N, 3) rays to (N, 2) pixels. Rays behind the camera give NaN."""
        normalised = rays[:, :2] / np.where(rays[:, 2:] > 0, rays[:, 2:], np.nan)
        if self.distortion and len(normalised):
            # The polynomial is valid only within the image, and may not be monotonic outside it.
            # Beyond `_max_radius`, the distortion factor is held constant.
            radius_ratio = np.maximum(
                np.linalg.norm(normalised, axis=1, keepdims=True) / self._max_radius, 1
            )
            normalised = self._distort_points(normalised / radius_ratio) * radius_ratio
        return np.asarray(normalised * self.intrinsics[:2] + self.intrinsics[2:])

    def _distort_points(self, normalised_points: np.ndarray) -> np.ndarray:
        points = np.column_stack([normalised_points, np.ones(len(normalised_points))])[:, None]
        distorted = self._opencv_module.projectPoints(
            points, _ZERO_VECTOR, _ZERO_VECTOR, _IDENTITY_MATRIX, np.array(self.distortion)
        )
        return np.asarray(distorted[0].reshape(-1, 2))

    def _undistort_points(self, normalised_points: np.ndarray) -> np.ndarray:
        undistorted = self._opencv_module.undistortPoints(
            normalised_points[:, None], _IDENTITY_MATRIX, np.array(self.distortion)
        )
        return np.asarray(undistorted.reshape(-1, 2))

    @property
    def _opencv_module(self) -> Any:
        return cv2.fisheye if self.distortion_model == FISHEYE_MODEL else cv2

    @cached_property
    def _max_radius(self) -> float:
        corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * (self.width, self.height)
        return min(float(np.linalg.norm(self.unproject_pixels(corners)[:, :2], axis=1).max()), 10.0)

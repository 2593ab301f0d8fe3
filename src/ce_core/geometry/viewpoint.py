"""A frame's camera pose, and the projection between its pixels and a level ground plane.

Ground points are metres east and north. Rotations follow REP 103.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ce_core.geometry.boxes import compute_centres
from ce_core.geometry.camera_model import CameraModel

OPTICAL_TO_BODY = np.array([(0, 0, 1), (-1, 0, 0), (0, -1, 0)], float)
"""The rotation from the optical frame (z forward) to the camera body frame (x forward, z up)."""
MAX_RANGE_TO_HEIGHT = 4.0
"""Ground beyond this multiple of the camera's height is seen too obliquely to be localised."""
_EDGE_MIDPOINTS = np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)])


def create_unit_grid(column_count: int, row_count: int) -> np.ndarray:
    """Return the (rows * columns, 2) cell centres of a grid on the unit square, row by row."""
    cells = np.mgrid[:row_count, :column_count].reshape(2, -1).T[:, ::-1]
    return (cells + 0.5) / (column_count, row_count)


@dataclass(frozen=True, eq=False)
class Viewpoint:
    camera_model: CameraModel
    position: np.ndarray
    """East, north and height above the ground, in metres."""
    rotation: np.ndarray
    """3x3, from the optical frame to east, north and up."""
    origin: tuple[float, ...] = ()
    """The latitude and longitude at which east and north are zero; empty if unknown."""

    @property
    def image_size(self) -> np.ndarray:
        return np.array([self.camera_model.width, self.camera_model.height])

    def project_to_ground(self, pixels: np.ndarray) -> np.ndarray:
        """Map (N, 2) pixels to the ground. NaN above the horizon or past `MAX_RANGE_TO_HEIGHT`."""
        rays = self.camera_model.unproject_pixels(pixels) @ self.rotation.T
        is_in_range = np.hypot(rays[:, 0], rays[:, 1]) < -MAX_RANGE_TO_HEIGHT * rays[:, 2]
        downward = np.where(is_in_range & (self.position[2] > 0), -rays[:, 2], np.nan)
        return np.asarray(self.position[:2] + rays[:, :2] * (self.position[2] / downward)[:, None])

    def project_to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Map (N, 3) points or (N, 2) ground points to (N, 2) pixels. NaN behind the camera."""
        points_3d = np.zeros((len(points), 3))
        points_3d[:, : points.shape[1]] = points
        return self.camera_model.project_rays((points_3d - self.position) @ self.rotation)

    def get_visibility_mask(self, points: np.ndarray) -> np.ndarray:
        pixels = self.project_to_pixels(points)
        distances = np.linalg.norm(points[:, :2] - self.position[:2], axis=1)
        inside = ((pixels >= 0) & (pixels <= self.image_size)).all(1)
        return np.asarray(inside & (distances < MAX_RANGE_TO_HEIGHT * self.position[2]))

    def project_boxes_to_ground(self, boxes: np.ndarray) -> np.ndarray:
        """Return (N, 4) west, south, east and north bounds of each inscribed ellipse, or NaN."""
        return _compute_ellipse_boxes(
            self.project_to_ground(_compute_edge_midpoints(boxes)),
            self.project_to_ground(compute_centres(boxes)),
        )

    def project_boxes_to_pixels(self, boxes: np.ndarray, heights: np.ndarray) -> np.ndarray:
        edges = np.column_stack(
            [_compute_edge_midpoints(boxes), heights.repeat(len(_EDGE_MIDPOINTS))]
        )
        centres = self.project_to_pixels(np.column_stack([compute_centres(boxes), heights]))
        return _compute_ellipse_boxes(self.project_to_pixels(edges), centres)

    @cached_property
    def ground_points(self) -> np.ndarray:
        """(N, 2) sample points on the visible ground. Empty if no ground is visible."""
        points = self.project_to_ground(create_unit_grid(5, 5) * self.image_size)
        return points[np.isfinite(points[:, 0])]

    @cached_property
    def gsd(self) -> float:
        """Median ground sample distance across the line of sight, in m/pixel; 0 without ground."""
        if not len(self.ground_points):
            return 0.0
        offsets = (
            np.column_stack([self.ground_points, np.zeros(len(self.ground_points))]) - self.position
        )
        return float(np.median(offsets @ self.rotation[:, 2]) / self.camera_model.intrinsics[0])

    @property
    def ground_span_metres(self) -> float:
        """The approximate ground distance that the frame's longer side covers."""
        return self.gsd * max(self.camera_model.width, self.camera_model.height)


def _compute_edge_midpoints(boxes: np.ndarray) -> np.ndarray:
    """Return (4 * N, 2) midpoints of each box's left, right, top and bottom edges."""
    return (
        boxes[:, None, :2] * (1 - _EDGE_MIDPOINTS) + boxes[:, None, 2:] * _EDGE_MIDPOINTS
    ).reshape(-1, 2)


def _compute_ellipse_boxes(edge_midpoints: np.ndarray, projected_centres: np.ndarray) -> np.ndarray:
    """Bound the projected inscribed ellipses, since bounding rotated corners would enlarge a
    box."""
    left, right, top, bottom = edge_midpoints.reshape(-1, len(_EDGE_MIDPOINTS), 2).swapaxes(0, 1)
    half_sizes = np.hypot(right - left, bottom - top) / 2
    # Under perspective, the ellipse's centre is not the projection of the box's centre.
    centres = (left + right + top + bottom) / 2 - projected_centres
    return np.concatenate([centres - half_sizes, centres + half_sizes], 1)

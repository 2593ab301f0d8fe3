"""One frame's detections projected to the ground, with their sensitivity to camera pose error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import Detections
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_core.geometry.viewpoint import Viewpoint

MIN_TOTAL_SCORE = 0.05
# Standard deviation of a box centre, as a fraction of the object's size.
_BOX_STD_FRACTION = 0.04
_BOX_STD_PIXELS = 1.5
# Fraction of the image size. A box that is closer to the border may be truncated.
EDGE_MARGIN = 0.008


@dataclass(frozen=True, eq=False)
class GroundDetections:
    """Excludes objects truncated by the image border, whose centre and class are unreliable."""

    viewpoint: Viewpoint
    pose_std: np.ndarray
    """(6,) standard deviations of the pose: metres east, north and up, and radians about them."""
    detections: Detections
    boxes: np.ndarray
    """(N, 4) boxes where the camera rays intersect the ground, in metres."""
    parallax_factors: np.ndarray
    """(N, 2) apparent ground displacement of a point per metre of its height."""
    centre_variances: np.ndarray
    """(N,) variance of each centre, excluding pose error."""
    pose_jacobians: np.ndarray
    """(N, 2, 6) displacement of each centre per standard deviation of each pose component."""

    @classmethod
    def from_detections(
        cls, detections: Detections, viewpoint: Viewpoint, view_settings: ViewFusionSettings
    ) -> GroundDetections:
        detections = detections[
            (detections.class_scores.sum(1) >= MIN_TOTAL_SCORE)
            & is_inside_image(detections.boxes, viewpoint.image_size, EDGE_MARGIN)
            & (compute_sizes(detections.boxes) > 0).all(1)
        ]
        boxes = viewpoint.project_boxes_to_ground(detections.boxes)
        is_on_ground = np.isfinite(boxes).all(1)
        detections, boxes, height = (
            detections[is_on_ground],
            boxes[is_on_ground],
            viewpoint.position[2],
        )
        parallax_factors = (compute_centres(boxes) - viewpoint.position[:2]) / height
        obliquity_factors = 1 + np.square(parallax_factors).sum(1)
        box_variances = (_BOX_STD_FRACTION * compute_sizes(boxes).max(1)) ** 2 + (
            _BOX_STD_PIXELS * viewpoint.gsd
        ) ** 2
        # Maps a 3D displacement of the camera, or of a ray's end point, to one on the ground.
        translation_jacobians = np.concatenate(
            [np.tile(np.eye(2), (len(boxes), 1, 1)), parallax_factors[..., None]], 2
        )
        rays = np.column_stack([parallax_factors, -np.ones(len(boxes))]) * height
        ray_rotation_jacobians = np.cross(np.eye(3), rays[:, None]).swapaxes(1, 2)
        pose_std = np.repeat(
            [view_settings.position_error, np.radians(view_settings.attitude_error)], 3
        )
        pose_jacobians = (
            np.concatenate(
                [translation_jacobians, translation_jacobians @ ray_rotation_jacobians], 2
            )
            * pose_std
        )
        return cls(
            viewpoint,
            pose_std,
            detections,
            boxes,
            parallax_factors,
            box_variances * obliquity_factors,
            pose_jacobians,
        )

    @property
    def points(self) -> np.ndarray:
        return compute_centres(self.boxes)

    def get_corrected_viewpoint(self, pose_error: np.ndarray) -> Viewpoint:
        """Return the viewpoint with `pose_error`, in standard deviations, removed."""
        translation, rotation_vector = np.split(pose_error * self.pose_std, 2)
        rotation = Rotation.from_rotvec(-rotation_vector).as_matrix() @ self.viewpoint.rotation
        return replace(
            self.viewpoint, position=self.viewpoint.position - translation, rotation=rotation
        )

    def __len__(self) -> int:
        return len(self.boxes)


def is_inside_image(
    boxes: np.ndarray, image_size: np.ndarray, margin_fraction: float
) -> np.ndarray:
    """True for each box that is over `margin_fraction` of `image_size` from every border."""
    return np.asarray(
        (boxes[:, :2] > margin_fraction * image_size).all(1)
        & (boxes[:, 2:] < (1 - margin_fraction) * image_size).all(1)
    )

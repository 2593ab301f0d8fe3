"""3x3 homographies between a view's pixels and the fleet's shared coordinate frame."""

from dataclasses import dataclass

import numpy as np

from ce_core.geometry.boxes import compute_centres, compute_sizes


@dataclass(frozen=True)
class ViewTransform:
    """The transform from a static camera's pixels to the shared frame."""

    rotation: float = 0.0
    """The counter-clockwise rotation of the view's images about their centre, in degrees."""
    homography: tuple[float, ...] = ()
    """Nine numbers in row-major order. Mutually exclusive with `rotation`."""

    def compute_homography(self, width: int, height: int) -> np.ndarray:
        # Imported here, so that the policy node does not load SciPy into its memory.
        from scipy.spatial.transform import Rotation

        if self.homography:
            matrix = np.reshape(self.homography, (3, 3))
            # A homography is defined up to sign. Make w positive for points in front of the camera.
            return matrix * np.sign(matrix[2] @ (width / 2, height / 2, 1))
        # Rounding makes multiples of 90 degrees exact.
        matrix = Rotation.from_euler("z", self.rotation, degrees=True).as_matrix().round(12)
        swaps_axes = abs(matrix[1, 0]) > abs(matrix[0, 0])
        upright_size = (height, width) if swaps_axes else (width, height)
        matrix[:2, 2] = (upright_size - matrix[:2, :2] @ (width, height)) / 2
        return np.asarray(matrix)


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply (..., 3, 3) matrices to (N, 2) points. Points beyond the horizon become NaN."""
    mapped = points @ matrix[..., :2].swapaxes(-1, -2) + matrix[..., None, :, 2]
    return mapped[..., :2] / np.where(mapped[..., 2:] > 0, mapped[..., 2:], np.nan)


def transform_boxes(matrix: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Transform each box's inscribed ellipse, since bounding rotated corners would enlarge it."""
    points = compute_centres(boxes)
    mapped_centres = transform_points(matrix, points)
    depth = points @ matrix[2, :2] + matrix[2, 2]
    jacobians = (matrix[:2, :2] - mapped_centres[:, :, None] * matrix[2, :2]) / depth[:, None, None]
    squares = np.square(jacobians * compute_sizes(boxes)[:, None] / 2)
    half_sizes = np.sqrt(squares[..., 0] + squares[..., 1])
    return np.concatenate([mapped_centres - half_sizes, mapped_centres + half_sizes], 1).astype(
        np.float32
    )


def compute_footprint_mask(footprints: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a (V, N) mask of the points that (V, 3, 3) footprints map into the unit square."""
    rows = footprints.swapaxes(0, 1)
    x, y, depth = rows[..., :2] @ points.T + rows[..., 2:]
    return np.asarray((np.minimum(x, y) >= 0) & (np.maximum(x, y) <= depth) & (depth > 0))

"""Draws shapes given in ground coordinates on an arbitrarily rotated overhead image.

Ground points are complex numbers in metres from the image centre. Colours are RGB, 0 to 255.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

Colour = tuple[float, ...]
Points = Sequence[complex] | np.ndarray

FIXED_POINT_BITS = 4
"""Number of fractional bits in the coordinates passed to OpenCV (its `shift` argument)."""


@dataclass(frozen=True)
class Canvas:
    size: int
    gsd: float
    """Metres per pixel."""
    rotation: complex
    """Unit complex number that rotates ground coordinates into image coordinates."""

    @property
    def half_extent(self) -> float:
        """Metres from the centre to the image's farthest corner, along either ground axis."""
        return self.size * self.gsd / 2 * (abs(self.rotation.real) + abs(self.rotation.imag))

    def to_pixels(self, points: Points) -> np.ndarray:
        """Convert ground points to x + iy in pixels, with the origin at the top left corner."""
        return np.asarray(points, complex) * (self.rotation / self.gsd) + self.size / 2 * (1 + 1j)

    def contains_point(self, point: complex, margin_metres: float) -> bool:
        """Whether the point lies in the image or within `margin_metres` of it."""
        point *= self.rotation
        return max(abs(point.real), abs(point.imag)) < self.size * self.gsd / 2 + margin_metres

    def fill_polygon(self, layer: np.ndarray, points: Points, colour: Colour) -> None:
        """Fill a convex polygon."""
        cv2.fillConvexPoly(
            layer, to_fixed_point(self.to_pixels(points)), colour, cv2.LINE_AA, FIXED_POINT_BITS
        )

    def draw_polylines(
        self,
        layer: np.ndarray,
        lines: Sequence[Points] | np.ndarray,
        colour: Colour,
        width_metres: float = 0.0,
    ) -> None:
        """Draw polylines of equal point count, `width_metres` wide but at least 1 pixel."""
        if len(lines):
            paths = list(to_fixed_point(self.to_pixels(np.asarray(lines))))
            thickness = max(1, round(width_metres / self.gsd))
            cv2.polylines(layer, paths, False, colour, thickness, cv2.LINE_AA, FIXED_POINT_BITS)


def to_fixed_point(pixels: np.ndarray) -> np.ndarray:
    """Convert complex pixels to OpenCV's (..., 2) fixed-point format, relative to pixel centres."""
    scaled = (pixels - (0.5 + 0.5j)) * (1 << FIXED_POINT_BITS)
    return np.rint(scaled).view(np.float64).astype(np.int32).reshape(*pixels.shape, 2)


def make_unit_vector(radians: float) -> complex:
    return cmath.rect(1, radians)


def make_rectangle(
    centre: complex, length: float, width: float, axis: complex = 1
) -> list[complex]:
    half_length, half_width = axis * length / 2, axis * 0.5j * width
    back, front = centre - half_length, centre + half_length
    return [back - half_width, front - half_width, front + half_width, back + half_width]


def make_arc(
    centre: complex, radius: float, start_radians: float = 0, end_radians: float = 2 * np.pi
) -> np.ndarray:
    """Return 21 points on a circular arc from `start_radians` to `end_radians`."""
    return centre + radius * np.exp(
        1j * (start_radians + (end_radians - start_radians) / 20 * np.arange(21))
    )


def scale_colour(colour: Colour, gain: float) -> Colour:
    return (min(colour[0] * gain, 255), min(colour[1] * gain, 255), min(colour[2] * gain, 255))


def choose_random[T](rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.random() * len(options))]

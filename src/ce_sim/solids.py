"""Extruded polygons, the sun, and shadow rendering."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ce_sim.canvas import FIXED_POINT_BITS, Canvas, Colour, Points, make_unit_vector, to_fixed_point


class Solid(NamedTuple):
    """A convex polygon extruded from `base_height` to `top_height`, in metres.

    It casts no shadow if `top_height` is 0.
    """

    points: Points
    colour: Colour
    top_height: float = 0.0
    base_height: float = 0.0


@dataclass(frozen=True)
class Sun:
    shadow_offset: complex
    """Horizontal displacement of a point's shadow, in metres per metre of height."""
    shadow_opacity: float
    """The fraction of light that a shadow blocks."""

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Sun:
        elevation = np.radians(rng.uniform(33, 74))
        shadow_offset = make_unit_vector(rng.uniform(0, 2 * np.pi)) / float(np.tan(elevation))
        return cls(shadow_offset, rng.uniform(0.45, 0.75))


def draw_solid_shadows(
    shadow_mask: np.ndarray, canvas: Canvas, solids: list[Solid], sun: Sun
) -> None:
    """Draw the shadows of `solids` into `shadow_mask`, a (size, size) uint8 array."""
    shadow_polygons: list[Points] = [
        [
            point + sun.shadow_offset * height
            for height in (solid.base_height, solid.top_height)
            for point in solid.points
        ]
        for solid in solids
        if solid.top_height
    ]
    for points in _polygons_to_fixed_point(canvas, shadow_polygons):
        cv2.fillConvexPoly(
            shadow_mask, cv2.convexHull(points), (255,), cv2.LINE_AA, FIXED_POINT_BITS
        )


def apply_shadows(image: np.ndarray, shadow_mask: np.ndarray, sun: Sun) -> np.ndarray:
    # Only skylight illuminates a shadow, so red is attenuated more than blue.
    attenuations = [sun.shadow_opacity * channel_weight for channel_weight in (1.06, 1.0, 0.92)]
    illumination = cv2.merge(
        [
            cv2.convertScaleAbs(shadow_mask, alpha=-attenuation, beta=255)
            for attenuation in attenuations
        ]
    )
    return cv2.multiply(image, illumination, scale=1 / 255)


def paint_solids(image: np.ndarray, canvas: Canvas, solids: list[Solid]) -> None:
    polygons = _polygons_to_fixed_point(canvas, [solid.points for solid in solids])
    for solid, points in zip(solids, polygons, strict=True):
        cv2.fillConvexPoly(image, points, solid.colour, cv2.LINE_AA, FIXED_POINT_BITS)


def _polygons_to_fixed_point(canvas: Canvas, polygons: list[Points]) -> list[np.ndarray]:
    """Convert in one batch, since a separate conversion costs more than drawing a small polygon."""
    points = to_fixed_point(canvas.to_pixels([point for polygon in polygons for point in polygon]))
    ends = np.cumsum([0, *map(len, polygons)]).tolist()
    return [points[start:end] for start, end in pairwise(ends)]

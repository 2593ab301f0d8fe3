"""Renders an aircraft and its shadow with sub-pixel accuracy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ce_sim.canvas import (
    FIXED_POINT_BITS,
    Canvas,
    Colour,
    choose_random,
    scale_colour,
    to_fixed_point,
)
from ce_sim.layout import ParkingStand
from ce_sim.planform import Part, build_planform, compute_outline
from ce_sim.solids import Sun

_SUPERSAMPLING_FACTOR = 4
LIVERY_COLOURS = (
    *((186, 48, 48), (36, 62, 128), (60, 126, 190), (30, 44, 78), (226, 128, 44)),
    *((44, 122, 88), (228, 192, 60), (108, 52, 116), (142, 188, 218), (150, 154, 158)),
)


@dataclass(frozen=True)
class Livery:
    body: Colour
    wings: Colour
    tailplanes: Colour
    fin: Colour
    nacelles: Colour
    tips: Colour
    rear: Colour

    @classmethod
    def sample_random(
        cls, rng: np.random.Generator, colours: Sequence[Colour] = LIVERY_COLOURS
    ) -> Livery:
        """Sample independently of the aircraft type, so that colour does not predict the class."""
        white = scale_colour((250, 250, 247), rng.uniform(0.93, 1.02))
        accent = choose_random(rng, colours)
        wings = scale_colour((238, 241, 243), rng.triangular(0.72, 0.97, 1.05))
        body = white if rng.random() < 0.88 else accent
        return cls(
            body=body,
            wings=wings,
            tailplanes=choose_random(rng, (wings, scale_colour(white, 0.95))),
            fin=choose_random(rng, (accent, accent, accent, scale_colour(white, 0.8))),
            nacelles=choose_random(rng, (white, white, wings, accent)),
            tips=choose_random(rng, (wings, wings, white, accent)),
            rear=choose_random(rng, (body, body, body, accent)),
        )


def draw_aircraft_shadow(
    shadow_mask: np.ndarray, canvas: Canvas, stand: ParkingStand, sun: Sun
) -> None:
    """Draw the aircraft's shadow into `shadow_mask`, a (size, size) uint8 array."""
    planform = build_planform(stand.airframe)
    polygons = [
        stand.to_ground(part.points) + sun.shadow_offset * part.heights for part in planform.parts
    ]
    # The fuselage is a cylinder, so at a low sun elevation its shadow is wider than its outline.
    polygons += [
        polygons[0] + sun.shadow_offset * stand.airframe.fuselage_width * height_fraction
        for height_fraction in (-0.3, 0.3)
    ]
    for polygon in polygons:
        cv2.fillPoly(
            shadow_mask,
            [to_fixed_point(canvas.to_pixels(polygon))],
            (255,),
            cv2.LINE_8,
            FIXED_POINT_BITS,
        )


def paint_aircraft(
    image: np.ndarray, canvas: Canvas, stand: ParkingStand, livery: Livery, sun: Sun
) -> None:
    """Paint an aircraft that lies fully inside the image."""
    x1, y1, x2, y2 = compute_bounding_box(canvas, stand)
    left, top = int(x1), int(y1)
    region = image[top : int(np.ceil(y2)), left : int(np.ceil(x2))]
    height, width = region.shape[:2]
    supersampled = cv2.resize(
        region,
        None,
        fx=_SUPERSAMPLING_FACTOR,
        fy=_SUPERSAMPLING_FACTOR,
        interpolation=cv2.INTER_NEAREST,
    )
    nose_pixel = (
        canvas.to_pixels([stand.nose_position])[0] - complex(left, top)
    ) * _SUPERSAMPLING_FACTOR
    scale = stand.aft_direction * canvas.rotation / canvas.gsd * _SUPERSAMPLING_FACTOR
    for points, colour in _generate_polygons(
        stand, livery, sun.shadow_offset / stand.aft_direction
    ):
        cv2.fillPoly(
            supersampled,
            [to_fixed_point(nose_pixel + scale * points)],
            colour,
            cv2.LINE_8,
            FIXED_POINT_BITS,
        )
    # Downsampling twice by 2 averages each 4x4 block several times faster than one resize by 4.
    half_resolution = cv2.resize(
        supersampled, (2 * width, 2 * height), interpolation=cv2.INTER_AREA
    )
    region[:] = cv2.resize(half_resolution, (width, height), interpolation=cv2.INTER_AREA)


def compute_bounding_box(canvas: Canvas, stand: ParkingStand) -> tuple[float, float, float, float]:
    """Return the airframe's tight bounding box as x1, y1, x2, y2 in pixels."""
    pixels = canvas.to_pixels(stand.to_ground(compute_outline(stand.airframe)))
    return pixels.real.min(), pixels.imag.min(), pixels.real.max(), pixels.imag.max()


def _generate_polygons(
    stand: ParkingStand, livery: Livery, shadow_offset: complex
) -> Iterator[tuple[np.ndarray, Colour]]:
    """Yield (points, colour) from bottom to top. `shadow_offset` is in planform coordinates."""
    airframe, planform = stand.airframe, build_planform(stand.airframe)
    for fitting in planform.fittings:
        yield fitting.points, scale_colour(livery.wings, 0.75)
    if airframe.engines.mount == "wing":
        for nacelle in planform.nacelles:
            yield from _generate_tube_polygons(nacelle, livery.nacelles, shadow_offset)
    if airframe.wing.is_high_wing:
        yield from _generate_fuselage_polygons(stand, livery, shadow_offset)
    for wing, tip, side in zip(planform.wings, planform.tips, (1, -1), strict=True):
        # Dihedral tilts one wing towards the sun and the other away.
        colour = scale_colour(livery.wings, 1 + 0.04 * side * shadow_offset.imag)
        yield wing.points, colour
        yield wing.extract_strip(0.18, 0.6), scale_colour(colour, 0.93)
        yield wing.extract_strip(0.72, 0.75), scale_colour(colour, 0.8)
        yield tip.points, livery.tips
    if airframe.engines.mount != "wing":
        for nacelle in planform.nacelles:
            yield from _generate_tube_polygons(nacelle, livery.nacelles, shadow_offset)
    tailplanes = [(part.points, livery.tailplanes) for part in planform.tailplanes]
    if not airframe.tail.is_t_tail:
        yield from tailplanes
    if not airframe.wing.is_high_wing:
        # The fuselage casts a shadow on the wing root that faces away from the sun.
        offset = (
            0.5 * airframe.fuselage_width * (np.sign(shadow_offset.imag) + 0.7 * shadow_offset.imag)
        )
        leading_edge_station, chord = airframe.wing.root_station, airframe.wing.root_chord
        corners = [0, 0.1 * chord + 1j * offset, chord + 1j * offset, chord]
        yield leading_edge_station + np.array(corners), scale_colour(livery.wings, 0.5)
        yield from _generate_fuselage_polygons(stand, livery, shadow_offset)
    yield planform.fin.points, scale_colour(livery.fin, 0.85)
    if airframe.tail.is_t_tail:
        yield from tailplanes


def _generate_fuselage_polygons(
    stand: ParkingStand, livery: Livery, shadow_offset: complex
) -> Iterator[tuple[np.ndarray, Colour]]:
    airframe, fuselage = stand.airframe, build_planform(stand.airframe).fuselage
    yield from _generate_tube_polygons(fuselage, livery.body, shadow_offset)
    if livery.rear != livery.body:
        is_rear = fuselage.points.real > 0.8 * airframe.length
        yield from _generate_tube_polygons(
            Part(fuselage.points[is_rear], fuselage.heights[is_rear]), livery.rear, shadow_offset
        )
    half_windscreen = np.array([0.3, 0.42 + 0.26j, 0.52 + 0.27j, 0.41])
    half_windscreen = (
        half_windscreen.real * airframe.nose_length
        + 1j * half_windscreen.imag * airframe.fuselage_width
    )
    yield (
        np.concatenate([half_windscreen, half_windscreen[::-1].conj()]),
        scale_colour(livery.body, 0.5),
    )


def _generate_tube_polygons(
    tube: Part, colour: Colour, shadow_offset: complex
) -> Iterator[tuple[np.ndarray, Colour]]:
    """Yield nested strips that approximate the diffuse shading of a cylinder."""
    highlight_fraction = 0.5 - 0.4 * shadow_offset.imag / np.hypot(1, abs(shadow_offset))
    yield tube.points, scale_colour(colour, 0.72)
    for width_fraction, gain in ((0.8, 0.9), (0.52, 1.0)):
        yield (
            tube.extract_strip(
                highlight_fraction * (1 - width_fraction),
                highlight_fraction + (1 - highlight_fraction) * width_fraction,
            ),
            scale_colour(colour, gain),
        )

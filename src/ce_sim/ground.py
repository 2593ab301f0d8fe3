"""Paints the ground texture: concrete, asphalt, grass, markings and stains."""

from __future__ import annotations

import cv2
import numpy as np

from ce_sim.canvas import (
    Canvas,
    Colour,
    choose_random,
    make_arc,
    make_rectangle,
    make_unit_vector,
    scale_colour,
)
from ce_sim.layout import Band, Layout, ParkingStand

_CONCRETE_COLOURS = (
    (172, 168, 158),
    (182, 172, 154),
    (150, 150, 146),
    (122, 124, 122),
    (192, 190, 184),
)
_ASPHALT_COLOURS = ((88, 90, 90), (106, 104, 96), (68, 72, 76), (120, 120, 116))
_SOIL_COLOURS = ((84, 104, 66), (62, 86, 60), (116, 120, 84), (150, 134, 104), (176, 158, 126))
_YELLOW, _WHITE, _RED = (232, 196, 84), (240, 240, 234), (186, 84, 72)
_UNITY_GAIN = 128
"""The pixel value that represents a gain of 1 in a uint8 gain layer."""


def paint_ground(rng: np.random.Generator, canvas: Canvas, layout: Layout) -> np.ndarray:
    """Return the ground texture as (size, size, 3) uint8 RGB."""
    asphalt = scale_colour(choose_random(rng, _ASPHALT_COLOURS), rng.uniform(0.9, 1.1))
    concrete = scale_colour(
        choose_random(rng, (*_CONCRETE_COLOURS, asphalt)), rng.uniform(0.9, 1.08)
    )
    soil = choose_random(rng, _SOIL_COLOURS)
    image = _paint_concrete_slabs(rng, canvas, concrete)
    grass_mask = np.zeros(image.shape[:2], np.uint8)
    length = 2 * canvas.half_extent
    for band in layout.bands:
        rectangle = make_rectangle(1j * band.centre_offset, length, band.depth)
        if band.kind == "grass":
            canvas.fill_polygon(image, rectangle, scale_colour(asphalt, 1.1))
        elif band.kind in ("runway", "landside") or (band.kind == "taxiway" and rng.random() < 0.6):
            canvas.fill_polygon(image, rectangle, scale_colour(asphalt, rng.uniform(0.85, 1.1)))
    edge_lines = []
    for band in layout.bands:
        if band.kind == "grass":
            edge_lines += _paint_grass_areas(rng, canvas, band, soil, image, grass_mask)

    # Painted lines are narrower than a pixel, so they cover only a part of the pixels they cross.
    marked_image = image.copy()
    canvas.draw_polylines(marked_image, edge_lines, _YELLOW)
    for band in layout.bands:
        _draw_band_markings(rng, canvas, band, marked_image)
    _draw_stand_markings(rng, canvas, layout.stands, marked_image)
    line_coverage = min(rng.uniform(0.14, 0.3) / canvas.gsd, 1)
    image = cv2.addWeighted(marked_image, line_coverage, image, 1 - line_coverage, 0)
    gain = cv2.cvtColor(
        _generate_weathering_gain(rng, canvas, layout, grass_mask), cv2.COLOR_GRAY2RGB
    )
    return cv2.multiply(image, gain, scale=1 / _UNITY_GAIN)


def _paint_concrete_slabs(rng: np.random.Generator, canvas: Canvas, colour: Colour) -> np.ndarray:
    """Return a texture of concrete slabs, with resurfaced areas of different brightness."""
    slab_metres, texels_per_slab = rng.uniform(5, 8), 6
    slab_count = int(2 * canvas.half_extent / slab_metres) + 2
    gain = 1 + rng.normal(0, rng.uniform(0.005, 0.025), (slab_count, slab_count))
    gain += rng.normal(0, 0.012, slab_count)
    for _ in range(slab_count**2 // 130):
        (x, y), (width, height) = rng.integers(slab_count, size=2), rng.integers(1, 16, 2)
        gain[y : y + height, x : x + width] *= rng.uniform(0.84, 1.13)
    tiles = (
        (gain * _UNITY_GAIN)
        .clip(0, 255)
        .astype(np.uint8)
        .repeat(texels_per_slab, 0)
        .repeat(texels_per_slab, 1)
    )
    joint_darkness = int(rng.integers(0, 6))
    tiles[::texels_per_slab] -= joint_darkness
    tiles[:, ::texels_per_slab] -= joint_darkness
    step = canvas.rotation * slab_metres / texels_per_slab / canvas.gsd
    origin = canvas.to_pixels([-canvas.half_extent * (1 + 1j)])[0]
    matrix = np.array([[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]])
    grey = cv2.warpAffine(tiles, matrix, (canvas.size,) * 2, borderMode=cv2.BORDER_REPLICATE)
    return cv2.merge([cv2.convertScaleAbs(grey, alpha=level / _UNITY_GAIN) for level in colour])


def _paint_grass_areas(
    rng: np.random.Generator,
    canvas: Canvas,
    band: Band,
    soil_colour: Colour,
    image: np.ndarray,
    grass_mask: np.ndarray,
) -> list[np.ndarray]:
    """Paint rounded grass areas between connecting taxiways, and return their edge markings."""
    lines = []
    start_x, radius = -canvas.half_extent - rng.uniform(0, 150), band.depth / 2 - 3
    while start_x < canvas.half_extent:
        end_x = start_x + rng.uniform(40, 300)
        caps = ((end_x, -np.pi / 2), (start_x, np.pi / 2))
        grass_outline, edge_line = (
            np.concatenate(
                [
                    make_arc(x + 1j * band.centre_offset, arc_radius, angle, angle + np.pi)
                    for x, angle in caps
                ]
            )
            for arc_radius in (radius, radius + 5)
        )
        canvas.fill_polygon(image, grass_outline, scale_colour(soil_colour, rng.uniform(0.9, 1.1)))
        canvas.fill_polygon(grass_mask, grass_outline, (255,))
        lines.append(np.append(edge_line, edge_line[0]))
        start_x = end_x + 2 * radius + rng.uniform(28, 45)
    return lines


def _make_dashed_line(
    canvas: Canvas, lateral_offset: float, length: float, period: float
) -> np.ndarray:
    starts = np.arange(-canvas.half_extent, canvas.half_extent, period) + 1j * lateral_offset
    return starts[:, None] + np.array([0, length])


def _draw_band_markings(
    rng: np.random.Generator, canvas: Canvas, band: Band, image: np.ndarray
) -> None:
    centre_line = np.array([-canvas.half_extent, canvas.half_extent]) + 1j * band.centre_offset
    if band.kind == "runway":
        canvas.draw_polylines(image, [centre_line - 22j, centre_line + 22j], _WHITE, 1)
        canvas.draw_polylines(
            image, _make_dashed_line(canvas, band.centre_offset, 30, 50), _WHITE, 1
        )
        start = rng.uniform(-canvas.half_extent, canvas.half_extent) + 1j * band.centre_offset
        for offset in (-18, -14.5, -11, -7.5, 7.5, 11, 14.5, 18):
            canvas.fill_polygon(image, make_rectangle(start + 1j * offset, 30, 1.6), _WHITE)
            canvas.fill_polygon(image, make_rectangle(start + 150 + 0.8j * offset, 45, 3), _WHITE)
    elif band.kind == "taxiway":
        canvas.draw_polylines(image, [centre_line], _YELLOW)
        for side in (-1, 1):
            road_offset = side * (band.depth / 2 - 4)
            if rng.random() < 0.65:
                kerbs = [centre_line + 1j * (road_offset + kerb) for kerb in (-3.5, 3.5)]
                canvas.draw_polylines(image, kerbs, _WHITE)
                canvas.draw_polylines(
                    image, _make_dashed_line(canvas, band.centre_offset + road_offset, 3, 8), _WHITE
                )
        for x in rng.uniform(-canvas.half_extent, canvas.half_extent, int(canvas.half_extent / 45)):
            side, radius = choose_random(rng, (-1, 1)), band.depth / 2
            start, point = -side * np.pi / 2, complex(x, band.centre_offset)
            end = start + choose_random(rng, (-1, 1)) * np.pi / 2
            canvas.draw_polylines(
                image, [make_arc(point + 1j * side * radius, radius, start, end)], _YELLOW
            )
            canvas.fill_polygon(
                image, make_rectangle(point + 4j * side, 5, 3), choose_random(rng, (_YELLOW, _RED))
            )


def _draw_stand_markings(
    rng: np.random.Generator, canvas: Canvas, stands: list[ParkingStand], image: np.ndarray
) -> None:
    lead_in_lines, envelopes = [], []
    for stand in stands:
        if stand.kind != "taxiway":
            length, half_width = stand.airframe.length, 0.5j * stand.airframe.wing.span + 1.5j
            half_envelope = np.array(
                [-4 + 0.3 * half_width, 0.3 * length + half_width, length + 4 + half_width]
            )
            envelopes.append(
                stand.to_ground(np.concatenate([half_envelope[::-1].conj(), half_envelope]))
            )
            lead_in_lines.append(stand.to_ground(np.array([-2, length + 25])))
    canvas.draw_polylines(image, lead_in_lines, _YELLOW)
    if rng.random() < 0.7:
        canvas.draw_polylines(image, envelopes, choose_random(rng, (_RED, _RED, _WHITE)))


def _generate_smooth_noise(
    rng: np.random.Generator, size: int, cell_pixels: float, amplitude: float
) -> np.ndarray:
    """Return (size, size) float32 value noise with a feature size of about `cell_pixels`."""
    cell_count = int(size / max(cell_pixels, 1)) + 2
    grid = (rng.random((cell_count, cell_count), np.float32) - 0.5) * np.float32(3.5 * amplitude)
    return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)


def _generate_weathering_gain(
    rng: np.random.Generator, canvas: Canvas, layout: Layout, grass_mask: np.ndarray
) -> np.ndarray:
    """Return the uint8 gain layer for oil stains, tyre marks, weathering and uneven grass."""
    # The layer has only low spatial frequencies, so half the resolution is sufficient.
    coarse_canvas = Canvas((canvas.size + 1) // 2, 2 * canvas.gsd, canvas.rotation)
    stains = np.zeros((coarse_canvas.size, coarse_canvas.size), np.uint8)
    for band in layout.bands:
        if band.kind in ("taxiway", "runway"):
            for offset in rng.normal(0, 4, 4):
                track = np.array([-canvas.half_extent, canvas.half_extent]) + 1j * (
                    band.centre_offset + offset
                )
                coarse_canvas.draw_polylines(
                    stains, [track], (rng.uniform(3, 20),), rng.uniform(1, 5)
                )
    for stand in layout.stands:
        for side in (-1, 0, 1, choose_random(rng, (-2, 2))):
            position = complex(
                stand.airframe.wing.root_station, side * stand.airframe.engines.offsets[0]
            )
            position += complex(rng.normal(0, 4), rng.normal(0, 1))
            stain_line = np.array([0, rng.uniform(1, 11) * make_unit_vector(rng.normal(0, 0.3))])
            darkness = rng.uniform(5, 16 if stand.kind == "taxiway" else 50)
            coarse_canvas.draw_polylines(
                stains, [stand.to_ground(position + stain_line)], (darkness,), rng.uniform(1, 5)
            )
    for x, y, length, angle_fraction in rng.random(
        (int(canvas.half_extent**2 * rng.random() / 300), 4)
    ).tolist():
        start = canvas.half_extent * complex(2 * x - 1, 2 * y - 1)
        skid_mark = [start, start + 25 * length**3 * make_unit_vector(7 * angle_fraction)]
        coarse_canvas.draw_polylines(stains, [skid_mark], (rng.uniform(8, 45),))
    fine_noise = _generate_smooth_noise(rng, coarse_canvas.size, 1.6 / coarse_canvas.gsd, 1)
    coarse_noise = _generate_smooth_noise(rng, coarse_canvas.size, 8 / coarse_canvas.gsd, 1)
    blurred_stains = cv2.GaussianBlur(stains.astype(np.float32), (0, 0), 1.2 / coarse_canvas.gsd)
    grass_coverage = cv2.resize(grass_mask, stains.shape).astype(np.float32) / 255
    gain = _UNITY_GAIN + _generate_smooth_noise(
        rng, coarse_canvas.size, 55 / coarse_canvas.gsd, rng.uniform(2, 7)
    )
    gain += (fine_noise + coarse_noise) * (rng.uniform(0.8, 2.2) + 4 * grass_coverage)
    gain -= blurred_stains * (1 + 0.25 * (fine_noise + coarse_noise))
    return cv2.resize(gain.clip(0, 255).astype(np.uint8), grass_mask.shape)

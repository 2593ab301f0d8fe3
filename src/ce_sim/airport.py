"""Generates overhead images of airports with ground-truth labels, deterministically from a seed."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ce_sim.aircraft_paint import Livery, draw_aircraft_shadow, paint_aircraft
from ce_sim.canvas import Canvas, make_unit_vector
from ce_sim.ground import paint_ground
from ce_sim.labelling import compute_label_box, compute_oriented_rectangle
from ce_sim.layout import (
    AircraftTypeSampler,
    Layout,
    ParkingStand,
    generate_layout,
    sample_standard_type,
)
from ce_sim.planform import compute_outline
from ce_sim.solids import Solid, Sun, apply_shadows, draw_solid_shadows, paint_solids
from ce_sim.structures import build_structures

_AIRCRAFT_PER_KM2 = (50, 125)
_MAX_LAYOUT_ATTEMPTS = 60
_SPARSE_LAYOUT_ATTEMPTS = 12
"""Number of attempts that include runways, grass and roads. Later attempts use only aprons."""


@dataclass(frozen=True, eq=False)
class Airport:
    image: np.ndarray
    """(size, size, 3) uint8 RGB."""
    boxes: np.ndarray
    """(N, 4) float32: x1, y1, x2, y2 in pixels, in the convention of `ce_sim.labelling`."""
    labels: np.ndarray
    """(N,) int64 index into `ce_sim.aircraft.CLASSES`."""


def generate_airport(
    seed: int, size: int = 800, aircraft: int | None = None, gsd: float = 0.5
) -> Airport:
    """Generate an image of `size` by `size` pixels, at `gsd` metres per pixel.

    If `aircraft` is None, the aircraft count is proportional to the area. Otherwise the scene has
    exactly that many aircraft; ValueError is raised if they do not fit.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1 pixel, not {size}")
    if not 0 < gsd < math.inf:
        raise ValueError(f"gsd must be a positive number of metres per pixel, not {gsd}")
    if aircraft is not None and aircraft < 0:
        raise ValueError(f"aircraft must be 0 or more, not {aircraft}")
    rng = np.random.default_rng(seed)
    canvas = Canvas(size, gsd, make_unit_vector(rng.uniform(0, 2 * np.pi)))
    layout, occupied_stands = generate_occupied_layout(rng, canvas, aircraft)
    sun = Sun.sample_random(rng)
    solids = build_structures(rng, canvas, layout)
    image = paint_site(paint_ground(rng, canvas, layout), canvas, solids, occupied_stands, sun)
    for stand in occupied_stands:
        paint_aircraft(image, canvas, stand, Livery.sample_random(rng), sun)
    return create_labelled_airport(_simulate_sensor(rng, image), canvas, occupied_stands)


def create_labelled_airport(
    image: np.ndarray, canvas: Canvas, occupied_stands: list[ParkingStand]
) -> Airport:
    boxes = np.array([_compute_stand_box(canvas, stand) for stand in occupied_stands], np.float32)
    labels = np.array([stand.label for stand in occupied_stands], np.int64)
    return Airport(image, boxes.reshape(-1, 4), labels)


def generate_occupied_layout(
    rng: np.random.Generator,
    canvas: Canvas,
    aircraft_count: int | None,
    *,
    margin_pixels: float = 1,
    sample_type: AircraftTypeSampler = sample_standard_type,
) -> tuple[Layout, list[ParkingStand]]:
    """Return a layout and its occupied stands, at least `margin_pixels` from the image border.

    If `aircraft_count` is None, it is sampled in proportion to the area.
    """
    if aircraft_count is None:
        area_km2 = (canvas.size * canvas.gsd / 1000) ** 2
        min_count = round(_AIRCRAFT_PER_KM2[0] * area_km2)
        target_count = max(1, round(rng.uniform(*_AIRCRAFT_PER_KM2) * area_km2))
    else:
        min_count = target_count = aircraft_count
    for attempt in range(_MAX_LAYOUT_ATTEMPTS):
        layout = generate_layout(
            rng, canvas, is_crowded=attempt >= _SPARSE_LAYOUT_ATTEMPTS, sample_type=sample_type
        )
        visible_stands = [
            stand for stand in layout.stands if _is_inside_image(canvas, stand, margin_pixels)
        ]
        if len(visible_stands) >= min_count:
            return layout, [
                visible_stands[index]
                for index in rng.permutation(len(visible_stands))[:target_count]
            ]
    raise ValueError(
        f"{min_count} aircraft do not fit in {canvas.size} pixels at {canvas.gsd} metres per pixel"
    )


def _is_inside_image(canvas: Canvas, stand: ParkingStand, margin_pixels: float) -> bool:
    if not canvas.contains_point(stand.nose_position, 0):
        return False
    box = _compute_stand_box(canvas, stand)
    return bool(box.min() >= margin_pixels and box.max() <= canvas.size - margin_pixels)


def _compute_stand_box(canvas: Canvas, stand: ParkingStand) -> np.ndarray:
    shapes = compute_outline(stand.airframe), compute_oriented_rectangle(stand.airframe)
    pixels = (canvas.to_pixels(stand.to_ground(shape)) for shape in shapes)
    return compute_label_box(*(np.column_stack([points.real, points.imag]) for points in pixels))


def paint_site(
    ground_image: np.ndarray,
    canvas: Canvas,
    solids: list[Solid],
    occupied_stands: list[ParkingStand],
    sun: Sun,
) -> np.ndarray:
    """Paint `solids` and all shadows on the ground. The aircraft are painted separately."""
    shadows = np.zeros((canvas.size, canvas.size), np.uint8)
    draw_solid_shadows(shadows, canvas, solids, sun)
    for stand in occupied_stands:
        draw_aircraft_shadow(shadows, canvas, stand, sun)
    penumbra = cv2.GaussianBlur(shadows, (3, 3), 0.7)
    image = apply_shadows(ground_image, penumbra, sun)
    paint_solids(image, canvas, solids)
    return image


def _simulate_sensor(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Apply the slight blur, colour cast and noise of a fault-free sensor."""
    image = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.35, 0.7))
    red_blue_shift = rng.uniform(-0.02, 0.045)
    gains = rng.uniform(0.95, 1.18) * np.array(
        [1 + red_blue_shift, rng.uniform(0.99, 1.015), 1 - red_blue_shift]
    )
    saturation = rng.uniform(0.65, 1)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    image = cv2.transform(image, np.diag(gains) @ saturation_matrix)
    noise = np.frombuffer(rng.bytes(image[..., 0].size), np.uint8).reshape(image.shape[:2])
    noise_gain = rng.uniform(3, 9) / 255
    return cv2.addWeighted(
        image, 1, cv2.cvtColor(noise, cv2.COLOR_GRAY2RGB), noise_gain, -127.5 * noise_gain
    )

"""Compose street scenes from vehicle chips. Points are complex numbers, x + iy in pixels."""

from dataclasses import dataclass

import cv2
import numpy as np
from backgrounds import (
    build_mosaic,
    clip_boxes,
    colourise_thermal,
    generate_noise,
    generate_terrain,
)
from coco_output import Scene
from sources import SourceDirectories, read_vehicle_frames
from vehicle_chips import CHIP_GSD, sample_paint_colour, sample_vehicle_chip

from ce_sim import faults
from ce_sim.canvas import Canvas, choose_random, make_rectangle, make_unit_vector
from ce_sim.clutter import generate_clutter
from ce_sim.ground import paint_ground
from ce_sim.layout import generate_layout
from ce_sim.randomisation import sample_varied_sun, simulate_varied_sensor
from ce_sim.solids import Solid, Sun, apply_shadows, draw_solid_shadows, paint_solids

GSD = 0.1
SIZE = 512
_MARGIN = 260
"""Pixels of padding, so that chips that cross the image's edge need no clipping."""
_INTERIOR = (slice(_MARGIN, -_MARGIN),) * 2
_VEHICLE_TYPES = ("car",) * 20 + ("van",) * 3 + ("truck", "bus", "bus")


def sample_real_scene(
    rng: np.random.Generator, directories: SourceDirectories, source: str
) -> Scene:
    frames = read_vehicle_frames(directories)[source]
    size = 200 if source == "avdc" else SIZE
    scene = build_mosaic(rng, frames, GSD * rng.uniform(0.85, 1.15), size, size)
    if source == "hit_uav":
        return scene._replace(image=colourise_thermal(rng, scene.image))
    return scene


@dataclass
class _Compositor:
    """Pastes chips without overlap. All arrays are padded by `_MARGIN`."""

    image: np.ndarray
    occupancy: np.ndarray
    sun: Sun
    parallax: complex
    """Displacement of a roof from its footprint, in metres per metre of height."""

    def paste_chip(
        self, chip: np.ndarray, centre: complex, axis: complex, height: float, roundness: float
    ) -> np.ndarray | None:
        """Return the chip's tight box, or None if it is out of bounds or overlaps another.

        `height` is in metres, and `roundness` is the corner radius as a fraction of the width.
        """
        width, length = chip.shape[:2]
        scale = CHIP_GSD / GSD
        shadow_offset = self.sun.shadow_offset * height / GSD
        radius = int(np.hypot(length, width) * scale / 2 + abs(shadow_offset)) + 12
        x, y = int(centre.real) + _MARGIN - radius, int(centre.imag) + _MARGIN - radius
        if min(x, y) < 0 or max(x, y) + 2 * radius > len(self.image):
            return None
        window = np.s_[y : y + 2 * radius, x : x + 2 * radius]

        def warp_layer(layer: np.ndarray, offset: complex = 0) -> np.ndarray:
            step = axis * scale
            origin = (radius - 0.5) * (1 + 1j) + offset - step * complex(length - 1, width - 1) / 2
            matrix = [[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]]
            return cv2.warpAffine(layer, np.array(matrix), (2 * radius, 2 * radius))

        def sweep_mask(offset: complex) -> np.ndarray:
            fractions = np.linspace(0, 1, int(abs(offset) / 4) + 2)
            return np.max([warp_layer(mask, offset * fraction) for fraction in fractions], axis=0)

        mask = _create_rounded_mask(length, width, roundness * width)
        roof_offset = self.parallax * height / GSD
        silhouette = sweep_mask(roof_offset)
        is_covered = silhouette > 0.5
        if self.occupancy[window][is_covered].any():
            return None
        shadow = np.maximum(sweep_mask(shadow_offset), faults.apply_gaussian_blur(silhouette, 1.5))
        shadow = faults.apply_gaussian_blur(shadow, 0.8) * ~self.occupancy[window]
        region = self.image[window]
        region *= 1 - self.sun.shadow_opacity * shadow[..., None] * np.array(
            [1.05, 1, 0.92], np.float32
        )
        region += silhouette[..., None] * (0.55 * chip.mean((0, 1)) - region)
        region *= 1 - warp_layer(mask, roof_offset)[..., None]
        region += warp_layer(faults.apply_gaussian_blur(chip, 0.6) * mask[..., None], roof_offset)
        self.occupancy[window] |= is_covered
        left, top, box_width, box_height = cv2.boundingRect(is_covered.astype(np.uint8))
        return np.add((left, top, left + box_width, top + box_height), (x, y, x, y)) - _MARGIN


def _create_rounded_mask(length: int, width: int, radius: float) -> np.ndarray:
    x, y = (
        np.maximum(abs(np.arange(count) - (count - 1) / 2) - count / 2 + radius, 0)
        for count in (length, width)
    )
    return ((radius - np.hypot(x, y[:, None])) / 1.5).clip(0, 1).astype(np.float32)


def _sample_point(rng: np.random.Generator) -> complex:
    return complex(*rng.uniform(0, SIZE, 2))


def _sample_axis(rng: np.random.Generator) -> complex:
    return make_unit_vector(rng.uniform(0, 2 * np.pi))


def _paint_markings(rng: np.random.Generator, image: np.ndarray, canvas: Canvas) -> None:
    """Paint a road with lane lines, arrows and a pedestrian crossing."""
    centre, axis = complex(*rng.uniform(-20, 20, 2)), canvas.rotation * choose_random(rng, (1, 1j))
    lane_count, lane_width = int(rng.integers(2, 7)), rng.uniform(3, 3.8)
    road_width = lane_count * lane_width
    asphalt = rng.uniform(45, 160) * np.exp(rng.normal(0, 0.03, 3))
    canvas.fill_polygon(
        image, make_rectangle(centre, 150, road_width + 1.4, axis), tuple(asphalt * 1.3)
    )
    canvas.fill_polygon(image, make_rectangle(centre, 150, road_width + 0.8, axis), tuple(asphalt))
    colour = tuple(
        np.array(choose_random(rng, ((1, 1, 1),) * 4 + ((1, 0.85, 0.4),))) * rng.uniform(170, 250)
    )
    period, crossing_position = rng.uniform(3, 12), rng.uniform(-40, 40)
    for lateral_offset in np.linspace(-road_width / 2, road_width / 2, lane_count + 1):
        dash_length = period * choose_random(rng, (0.3, 0.5, 1))
        starts = centre + axis * (np.arange(-60, 60, period) + 1j * lateral_offset)
        canvas.draw_polylines(
            image, np.column_stack([starts, starts + axis * dash_length]), colour, 0.1
        )
        tip = centre + axis * complex(crossing_position + 9, lateral_offset + lane_width / 2)
        canvas.fill_polygon(
            image, [tip, tip + axis * (1.6 + 0.4j), tip + axis * (1.6 - 0.4j)], colour
        )
        canvas.fill_polygon(image, make_rectangle(tip + 3 * axis, 3, 0.15, axis), colour)
    for lateral_offset in np.arange(-road_width / 2, road_width / 2, rng.uniform(0.9, 1.4)):
        canvas.fill_polygon(
            image,
            make_rectangle(
                centre + axis * complex(crossing_position, lateral_offset), 4, 0.4, axis
            ),
            colour,
        )


def _generate_ground(rng: np.random.Generator, canvas: Canvas, sun: Sun) -> Scene:
    """Generate ground without vehicles. Airport structures are omitted, as they include trucks."""
    if rng.random() < 0.3:
        image = paint_ground(rng, canvas, generate_layout(rng, canvas, is_crowded=False))
    else:
        image = generate_terrain(rng, SIZE)
    for _ in range(rng.integers(0, 4)):
        _paint_markings(rng, image, canvas)
    clutter_canvas = Canvas(SIZE, rng.uniform(0.15, 0.4), canvas.rotation)
    solids = generate_clutter(rng, clutter_canvas, [])[:60]
    shadows = np.zeros((SIZE, SIZE), np.uint8)
    draw_solid_shadows(shadows, clutter_canvas, solids, sun)
    image = apply_shadows(image, shadows, sun)
    paint_solids(image, clutter_canvas, solids)
    texture = 1 + rng.uniform(0.02, 0.1) * generate_noise(rng, SIZE, (2, 7, 25, 90))
    image = (image * texture[..., None]).clip(0, 255).astype(np.uint8)
    return Scene(image, np.empty((0, 4)), np.empty(0, int))


def _paste_vehicle_row(
    rng: np.random.Generator, compositor: _Compositor, directories: SourceDirectories
) -> list[np.ndarray]:
    """Paste one vehicle, a queue, or a row of parked vehicles, and return their boxes."""
    position = _sample_point(rng)
    row_axis = choose_random(
        rng, (_sample_axis(rng), 1j ** rng.integers(4) * make_unit_vector(rng.normal(0, 0.1)))
    )
    heading = choose_random(rng, (1, 1, 1j, 1j, make_unit_vector(1)))
    boxes = []
    for _ in range(choose_random(rng, (1, 1, 1, 3, 6, 12))):
        vehicle_type = choose_random(rng, _VEHICLE_TYPES if heading == 1 else _VEHICLE_TYPES[:-3])
        chip = sample_vehicle_chip(rng, directories, vehicle_type)
        extent = chip.shape[1] if heading == 1 else chip.shape[0] / heading.imag
        half_step = row_axis * (extent * CHIP_GSD + rng.uniform(0.4, 1.6)) / GSD / 2
        axis = (
            row_axis * heading * choose_random(rng, (1, -1)) * make_unit_vector(rng.normal(0, 0.03))
        )
        height, roundness = {"car": (1.3, 0.36), "van": (2, 0.25)}.get(vehicle_type, (3, 0.12))
        box = compositor.paste_chip(chip, position + half_step, axis, height, roundness)
        if box is not None:
            boxes.append(box)
        position += 2 * half_step
    return boxes


def _paste_distractors(rng: np.random.Generator, compositor: _Compositor) -> None:
    """Paste patches of ground and pedestrians with the same masks and shadows as vehicles."""
    for _ in range(rng.integers(3, 14)):
        length, width = int(rng.integers(12, 70)), int(rng.integers(10, 36))
        x, y = rng.integers(_MARGIN, _MARGIN + SIZE - 70, 2)
        window = np.s_[y : y + width, x : x + length]
        if not compositor.occupancy[window].any():
            chip = cv2.resize(compositor.image[window], None, fx=2, fy=2) * rng.uniform(0.5, 1.4)
            centre, axis = _sample_point(rng), _sample_axis(rng)
            compositor.paste_chip(chip, centre, axis, rng.uniform(0, 2.5), rng.uniform(0.1, 0.5))
    for _ in range(choose_random(rng, (0, 5, 25))):
        shape = (*rng.integers(7, 18, 2), 3)
        chip = np.full(shape, sample_paint_colour(rng, 0.3), np.float32)
        compositor.paste_chip(chip, _sample_point(rng), _sample_axis(rng), 1.7, 0.5)


def _cast_scene_shadows(rng: np.random.Generator, image: np.ndarray, canvas: Canvas) -> np.ndarray:
    """Darken ground and vehicles alike with the shadows of buildings, poles and trees."""
    shadows = np.zeros((SIZE, SIZE), np.uint8)
    if rng.random() < 0.4:
        shadows[generate_noise(rng, SIZE, (6, 25, 90, 120)) > 0.8] = 255
    sun = Sun(_sample_axis(rng), rng.uniform(0.3, 0.7))
    solids = [
        Solid(make_rectangle(complex(*rng.uniform(-30, 30, 2)), side, side), (0, 0, 0), 12)
        for side in rng.choice((0.2, 0.3, 10, 20), rng.integers(1, 5))
    ]
    draw_solid_shadows(shadows, canvas, solids, sun)
    return apply_shadows(image, faults.apply_gaussian_blur(shadows, rng.uniform(0.7, 2.5)), sun)


def generate_composite_scene(directories: SourceDirectories, seed: int) -> Scene:
    rng = np.random.default_rng(seed)
    canvas, sun = Canvas(SIZE, GSD, _sample_axis(rng)), sample_varied_sun(rng)
    if rng.random() < 0.4:
        sun = Sun(sun.shadow_offset * 0.2, sun.shadow_opacity * 0.7)
    source = choose_random(rng, ("kit", "hit_uav", "hit_uav", "generated", "generated"))
    if source == "generated":
        ground = _generate_ground(rng, canvas, sun)
    else:
        ground = sample_real_scene(rng, directories, source)
    padded_image = cv2.copyMakeBorder(ground.image, *[_MARGIN] * 4, cv2.BORDER_REPLICATE)
    occupancy = np.zeros(padded_image.shape[:2], bool)
    for x1, y1, x2, y2 in ground.boxes.astype(int) + _MARGIN:
        occupancy[y1:y2, x1:x2] = True
    parallax = _sample_axis(rng) * rng.uniform(0, 0.55) ** 2
    compositor = _Compositor(padded_image.astype(np.float32), occupancy, sun, parallax)
    boxes = [
        box
        for _ in range(rng.integers(2, 12))
        for box in _paste_vehicle_row(rng, compositor, directories)
    ]
    _paste_distractors(rng, compositor)
    image = compositor.image[_INTERIOR].clip(0, 255).astype(np.uint8)
    if rng.random() < 0.5:
        image = _cast_scene_shadows(rng, image, canvas)
    if rng.random() < 0.25:
        image = faults.add_haze(image, rng.uniform(0.05, 0.3))
    image = simulate_varied_sensor(rng, faults.apply_gains(image, rng.uniform(0.7, 1.05)))
    labels = np.concatenate([ground.labels, np.zeros(len(boxes), int)])
    return Scene(image, *clip_boxes(np.vstack([ground.boxes, *boxes]), labels, SIZE, SIZE))

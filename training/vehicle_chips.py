"""Overhead images of single vehicles, cropped from real frames or drawn procedurally.

A chip is a float32 RGB array at `CHIP_GSD`, with the vehicle's length along x.
"""

from functools import cache

import cv2
import numpy as np
from backgrounds import read_image
from sources import CAR_LENGTH, SourceDirectories, read_vehicle_frames

from ce_sim.canvas import choose_random

CHIP_GSD = 0.05

_DIMENSIONS = {
    "car": ((3.6, 5.1), (1.7, 2.0)),
    "van": ((4.8, 7.0), (1.9, 2.2)),
    "truck": ((6.0, 15.0), (2.2, 2.6)),
    "bus": ((8.5, 18.0), (2.4, 2.7)),
}
"""Ranges of length and width in metres."""
_PAINT_COLOURS = (
    *((240, 240, 238), (228, 230, 234), (186, 190, 196), (140, 146, 152), (92, 98, 106)),
    *((56, 60, 68), (34, 38, 46), (22, 24, 28), (36, 52, 92), (150, 32, 38)),
)


@cache
def read_car_chips(directories: SourceDirectories) -> dict[str, list[np.ndarray]]:
    """Crop whole, axis-aligned cars. AVDC's train split is rotated, so it is excluded."""
    frames = read_vehicle_frames(directories)
    unrotated_frames = [frame for frame in frames["avdc"] if frame.path.parts[-3] != "train"]
    chips: dict[str, list[np.ndarray]] = {}
    for source, source_frames in (("avdc", unrotated_frames), ("kit", frames["kit"])):
        for frame in source_frames:
            image = read_image(frame)
            for x1, y1, x2, y2 in frame.boxes[frame.labels == 0].round().astype(int):
                width, length = sorted(np.multiply((x2 - x1, y2 - y1), frame.gsd))
                is_inside = min(x1, y1, image.shape[1] - x2, image.shape[0] - y2) > 1
                if is_inside and 0.85 < length / CAR_LENGTH < 1.25 and 2 < length / width < 2.8:
                    chip = image[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1]
                    chip = np.rot90(chip) if y2 - y1 > x2 - x1 else chip
                    chips.setdefault(source, []).append(chip.copy())
    return chips


def sample_vehicle_chip(
    rng: np.random.Generator, directories: SourceDirectories, vehicle_type: str
) -> np.ndarray:
    length, width = (round(rng.uniform(*limits) / CHIP_GSD) for limits in _DIMENSIONS[vehicle_type])
    real_chips = read_car_chips(directories)
    if real_chips and rng.random() < {"car": 0.6, "van": 0.3}.get(vehicle_type, 0):
        source = "kit" if rng.random() < 0.25 else "avdc"
        chip = choose_random(rng, real_chips.get(source) or next(iter(real_chips.values())))
        chip = _recolour_chip(rng, chip.astype(np.float32))
        if vehicle_type == "van":
            positions = np.interp(np.linspace(0, 1, length), (0, 0.25, 0.85, 1), (0, 0.45, 0.6, 1))
            chip = chip[:, (positions * (chip.shape[1] - 1)).astype(int)]
        return cv2.resize(chip, (length, width))
    return _draw_vehicle(rng, vehicle_type, length, width)


def sample_paint_colour(rng: np.random.Generator, saturated_probability: float) -> np.ndarray:
    if rng.random() < saturated_probability:
        return rng.uniform(20, 240, 3)
    return np.array(choose_random(rng, _PAINT_COLOURS)) * rng.uniform(0.9, 1.05)


def _recolour_chip(rng: np.random.Generator, chip: np.ndarray) -> np.ndarray:
    grey = chip.mean(2, keepdims=True)
    chip = grey + (chip - grey)[..., rng.permutation(3)] * rng.uniform(0.1, 1)
    if rng.random() < 0.4:
        chip *= (sample_paint_colour(rng, 0.5) / 255).clip(0.25, 1).astype(np.float32)
    return chip * rng.uniform(0.7, 1) + rng.uniform(0, 35)


def _draw_vehicle(
    rng: np.random.Generator, vehicle_type: str, length: int, width: int
) -> np.ndarray:
    """`x` runs from 0 at the front to 1 at the rear, `y` from -1 to 1 across the body."""
    x, y = np.meshgrid(np.linspace(0, 1, length), np.linspace(-1, 1, width))
    paint_colour = sample_paint_colour(rng, 0.5 if vehicle_type in ("bus", "truck") else 0.15)
    glass_colour = np.array([0.85, 1, 1.15]) * rng.triangular(12, 35, 110)
    chip = np.tile(paint_colour, (width, length, 1))
    if vehicle_type in ("car", "van"):
        is_car = vehicle_type == "car"
        front = rng.uniform(0.17, 0.28) if is_car else rng.uniform(0.07, 0.15)
        roof_start = front + rng.uniform(0.13, 0.2) * (1 if is_car else 0.65)
        rear = rng.uniform(0.84, 0.98) if is_car else 1.1
        roof_end = rear - rng.uniform(0.07, 0.15)
        curvature = rng.uniform(0.03, 0.08) * y**2
        is_cabin = (x > front + curvature) & (x < rear - curvature / 2) & (abs(y) < 0.86)
        chip[is_cabin] = glass_colour
        is_roof = (x > roof_start + curvature / 2) & (x < roof_end)
        chip[is_roof & (abs(y) < (rng.uniform(0.6, 0.74) if is_car else 1))] = (
            paint_colour * 1.05 + 6
        )
        if rng.random() < 0.25:
            chip[(abs(x - roof_start - 0.12) < 0.05) & (abs(y) < 0.45)] = glass_colour
        if not is_car and rng.random() < 0.5:
            chip[is_roof & (np.sin(rng.uniform(30, 70) * x) > 0.7) & (abs(y) < 0.65)] *= 0.88
        chip[(x > 0.96) & (abs(y) > 0.45)] *= (0.9, 0.5, 0.5)
    else:
        x_metres = x * length * CHIP_GSD
        roof_colour = choose_random(rng, (paint_colour, np.full(3, rng.uniform(150, 245))))
        if vehicle_type == "truck":
            cab_length = rng.uniform(1.6, 2.4)
            chip[x_metres > cab_length] = 25
            chip[x_metres > cab_length + 0.3] = choose_random(
                rng, (roof_colour, sample_paint_colour(rng, 0.3))
            )
            is_rib = (np.sin(x_metres * rng.uniform(4, 12)) > 0.7) & (x_metres > cab_length)
            chip[is_rib] *= rng.uniform(0.8, 1)
        else:
            chip[abs(y) < rng.uniform(0.7, 1)] = roof_colour
            for _ in range(rng.integers(2, 8)):
                is_equipment = abs(x_metres - rng.uniform(1, x_metres.max())) < rng.uniform(
                    0.25, 1.1
                )
                colour = choose_random(
                    rng, (roof_colour * rng.uniform(0.6, 1.1), np.full(3, rng.uniform(50, 250)))
                )
                chip[is_equipment & (abs(y) < rng.uniform(0.25, 0.75))] = colour
            if x_metres.max() > 15:
                chip[abs(x - 0.6) < 0.035] = rng.uniform(40, 140)
        chip[(abs(x_metres - 0.3 - 0.15 * y**2) < rng.uniform(0.1, 0.3)) & (abs(y) < 0.9)] = (
            glass_colour
        )
    shading = 1 - rng.uniform(0.1, 0.45) * y**4 + rng.uniform(-0.15, 0.15) * y
    reflection = cv2.resize(rng.normal(0, rng.uniform(2, 12), (4, 8)), (length, width))
    return (chip * shading[..., None] + reflection[..., None]).astype(np.float32)

"""Adds heavy helicopters, a class that the bundled model lacks, as data for `ce teach`."""

from dataclasses import replace

import cv2
import numpy as np

from ce_core.geometry.boxes import compute_intersection_areas
from ce_sim.aircraft import CLASSES
from ce_sim.airport import Airport

HELICOPTER_CLASS = "helicopter"
CLASSES_WITH_HELICOPTER = (*CLASSES, HELICOPTER_CLASS)
_SUPERSAMPLING_FACTOR = 4
_MAX_PLACEMENT_ATTEMPTS = 50


def add_helicopters(airport: Airport, count: int, seed: int) -> Airport:
    """Add up to `count` helicopters, at 0.5 m per pixel, without overlapping any existing box.

    The result's labels index `CLASSES_WITH_HELICOPTER`.
    """
    rng, image, boxes = np.random.default_rng(seed), airport.image.copy(), airport.boxes
    for _ in range(_MAX_PLACEMENT_ATTEMPTS):
        if len(boxes) == len(airport.boxes) + count:
            break
        body_mask, rotor_mask = _draw_helicopter_masks(rng)
        corner, coverage = (
            rng.integers(0, len(image) - len(body_mask), 2),
            np.maximum(body_mask, rotor_mask),
        )
        x, y, width, height = cv2.boundingRect((coverage > 0.2).astype(np.uint8))
        box = np.array([x, y, x + width, y + height], np.float32) + np.tile(corner, 2)
        if compute_intersection_areas(box, boxes).any():
            continue
        region = image[
            corner[1] : corner[1] + len(body_mask), corner[0] : corner[0] + len(body_mask)
        ]
        painted = region * (1 - 0.5 * np.roll(coverage, (3, 3), (0, 1))[..., None])
        for mask, colour in (
            (body_mask, rng.uniform(40, 240, 3)),
            (rotor_mask, rng.uniform(15, 60)),
        ):
            painted += mask[..., None] * (colour - painted)
        region[:] = painted
        boxes = np.vstack([boxes, box]).astype(np.float32)
    labels = np.pad(
        airport.labels, (0, len(boxes) - len(airport.boxes)), constant_values=len(CLASSES)
    )
    return replace(airport, image=image, boxes=boxes, labels=labels)


def _draw_helicopter_masks(rng: np.random.Generator) -> list[np.ndarray]:
    """Return the alpha masks of the fuselage and the rotor, centred on the rotor mast."""
    radius, heading = rng.uniform(22, 30) * _SUPERSAMPLING_FACTOR, rng.uniform(0, 2 * np.pi)
    centre = 42 * _SUPERSAMPLING_FACTOR
    body, rotor = np.zeros((2, 2 * centre, 2 * centre), np.float32)

    def polar_to_pixel(angle: float, distance: float) -> tuple[int, int]:
        return round(centre + distance * np.cos(angle)), round(centre + distance * np.sin(angle))

    axes = round(0.55 * radius), round(0.17 * radius)
    cv2.ellipse(body, (centre, centre), axes, np.degrees(heading), 0, 360, 1, cv2.FILLED)
    cv2.line(
        body, (centre, centre), polar_to_pixel(heading, -1.2 * radius), 1, round(0.09 * radius)
    )
    left, right = (polar_to_pixel(heading + side, -1.1 * radius) for side in (-0.15, 0.15))
    cv2.line(body, left, right, 1, 2 * _SUPERSAMPLING_FACTOR)
    blade_count = rng.integers(4, 7)
    for angle in rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.arange(blade_count) / blade_count:
        cv2.line(
            rotor,
            (centre, centre),
            polar_to_pixel(angle, radius),
            1,
            round(1.6 * _SUPERSAMPLING_FACTOR),
        )
    side = 2 * centre // _SUPERSAMPLING_FACTOR
    return [cv2.resize(mask, (side, side), interpolation=cv2.INTER_AREA) for mask in (body, rotor)]

"""Generates an airport layout: parallel bands of ground, and the parking stands on them.

Bands run along the real axis of the ground coordinates. Each stand occupies a separate interval of
a band or a separate sector around a satellite terminal, so no two aircraft can overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ce_sim.aircraft import CLASSES, Airframe, sample_airframe
from ce_sim.canvas import Canvas, choose_random, make_unit_vector
from ce_sim.planform import compute_outline

BandKind = Literal[
    "gates", "remote", "satellites", "taxiway", "runway", "grass", "terminal", "hangars", "landside"
]
"""`remote` stands have no building, `satellites` are detached terminals with stands around them,
and `landside` is the public side of a terminal, with its roads and car parks."""

# In metres. A parking band is deeper than the longest aircraft, and a taxiway is deeper than the
# largest wingspan.
_BAND_DEPTH_RANGES: dict[BandKind, tuple[float, float]] = {
    "gates": (84, 92),
    "remote": (80, 90),
    "satellites": (216, 226),
    "taxiway": (68, 76),
    "runway": (55, 70),
    "grass": (25, 70),
    "terminal": (20, 52),
    "hangars": (45, 75),
    "landside": (50, 100),
}
_APRON_SEQUENCES: tuple[tuple[BandKind, ...], ...] = (
    ("gates", "terminal", "gates", "taxiway"),
    ("remote", "remote", "taxiway"),
)
_BAND_SEQUENCES: tuple[tuple[BandKind, ...], ...] = (
    *_APRON_SEQUENCES,
    ("gates", "terminal", "landside", "terminal", "gates", "taxiway"),
    ("satellites", "taxiway"),
    ("satellites", "terminal", "landside", "hangars", "remote", "taxiway"),
    ("remote", "grass", "taxiway"),
    ("remote", "hangars", "grass", "taxiway"),
    ("gates", "terminal", "landside", "hangars", "remote", "taxiway"),
    ("grass", "runway", "grass", "taxiway"),
)
SATELLITE_TERMINAL_RADIUS = 26.0
"""Metres."""


@dataclass(frozen=True)
class Band:
    kind: BandKind
    centre_offset: float
    """Metres along the imaginary axis."""
    depth: float
    facing_sign: int
    """1 or -1: the direction along the imaginary axis in which parked aircraft face."""


@dataclass(frozen=True)
class ParkingStand:
    """A parking position sized for one airframe. It may be unoccupied."""

    kind: BandKind
    label: int
    airframe: Airframe
    nose_position: complex
    aft_direction: complex
    """The unit direction from nose to tail."""
    building_distance: float = 0.0
    """Metres from the nose to the terminal, or 0 if the stand has no jet bridge."""

    def to_ground(self, points: np.ndarray) -> np.ndarray:
        """Transform planform coordinates to ground coordinates."""
        return self.nose_position + self.aft_direction * points


@dataclass(frozen=True)
class Layout:
    bands: list[Band]
    stands: list[ParkingStand]
    satellite_terminals: list[complex]
    """The centres of the circular terminals."""


AircraftTypeSampler = Callable[[np.random.Generator], tuple[int, Airframe]]


def sample_standard_type(rng: np.random.Generator) -> tuple[int, Airframe]:
    label = int(rng.integers(len(CLASSES)))
    return label, sample_airframe(label, rng)


def generate_layout(
    rng: np.random.Generator,
    canvas: Canvas,
    *,
    is_crowded: bool,
    sample_type: AircraftTypeSampler = sample_standard_type,
) -> Layout:
    """Generate a layout that covers `canvas`. With `is_crowded` it has only dense aprons."""
    layout = Layout(list(_generate_bands(rng, canvas.half_extent, is_crowded)), [], [])
    for band in layout.bands:
        if band.kind == "satellites":
            start = -canvas.half_extent - rng.uniform(0, band.depth)
            for x in np.arange(start, canvas.half_extent + band.depth / 2, band.depth):
                layout.satellite_terminals.append(complex(x, band.centre_offset))
                layout.stands.extend(
                    _generate_stand_ring(rng, layout.satellite_terminals[-1], sample_type)
                )
        elif band.kind in ("gates", "remote", "taxiway"):
            layout.stands.extend(
                _generate_stand_row(rng, band, canvas.half_extent, is_crowded, sample_type)
            )
    layout.stands[:] = [
        stand for stand in layout.stands if canvas.contains_point(stand.nose_position, 60)
    ]
    return layout


def _generate_bands(
    rng: np.random.Generator, half_extent: float, is_crowded: bool
) -> Iterator[Band]:
    band_start = -half_extent - rng.uniform(0, 250)
    while band_start < half_extent:
        for index, kind in enumerate(
            choose_random(rng, _APRON_SEQUENCES if is_crowded else _BAND_SEQUENCES)
        ):
            depth = rng.uniform(*_BAND_DEPTH_RANGES[kind])
            if -half_extent - depth < band_start < half_extent:
                yield Band(kind, band_start + depth / 2, depth, 1 if index == 0 else -1)
            band_start += depth


def _generate_stand_row(
    rng: np.random.Generator,
    band: Band,
    half_extent: float,
    is_crowded: bool,
    sample_type: AircraftTypeSampler,
) -> Iterator[ParkingStand]:
    skew = (
        choose_random(rng, (0, 0, 0, -0.6, 0.6)) if band.kind == "remote" and not is_crowded else 0
    )
    x = -half_extent - rng.uniform(0, 60)
    while x < half_extent:
        label, airframe = sample_type(rng)
        if band.kind == "taxiway":
            aft_direction = band.facing_sign * make_unit_vector(rng.uniform(-0.03, 0.03))
        else:
            aft_direction = (
                -1j * band.facing_sign * make_unit_vector(skew + rng.uniform(-0.04, 0.04))
            )
        points = compute_outline(airframe) * aft_direction
        x -= points.real.min()
        setback = 0.0
        if band.kind == "taxiway":
            y, gap = band.centre_offset, rng.uniform(25, 90 if is_crowded else 260)
        else:
            free_depth = band.depth - np.ptp(points.imag)
            inset = min(rng.uniform(8, 20), free_depth - 1)
            forward_extent = (points.imag * band.facing_sign).max()
            y = band.centre_offset + band.facing_sign * (band.depth / 2 - inset - forward_extent)
            gap = rng.uniform(3, 5 if is_crowded else 11)
            setback = inset if band.kind == "gates" else 0.0
        yield ParkingStand(band.kind, label, airframe, complex(x, y), aft_direction, setback)
        x += points.real.max() + gap


def _generate_stand_ring(
    rng: np.random.Generator, centre: complex, sample_type: AircraftTypeSampler
) -> Iterator[ParkingStand]:
    # The sector around the positive real axis is reserved for the terminal's access corridor.
    angle = 0.2
    while True:
        label, airframe = sample_type(rng)
        setback = rng.uniform(5, 7) if airframe.length > 50 else rng.uniform(12, 24)
        radius = SATELLITE_TERMINAL_RADIUS + setback
        half_angle = float(np.angle(compute_outline(airframe) + radius).max()) + 0.025
        if angle + 2 * half_angle > 2 * np.pi - 0.2:
            return
        aft_direction = make_unit_vector(angle + half_angle)
        yield ParkingStand(
            "gates", label, airframe, centre + radius * aft_direction, aft_direction, setback
        )
        angle += 2 * half_angle

"""Builds the planform (top view) of an airframe.

Points are complex numbers in metres, so that a rotation is one multiplication. The nose is at 0,
the real axis points aft and the imaginary axis runs along the span.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ce_sim.aircraft import Airframe

_MAX_SWEEP_DEGREES = 70
"""Above this angle, the tip of a strongly swept wing would degenerate into a spike."""

# Tip type -> (fraction of the half span, sections). A section is (fraction of the tip span,
# additional sweep in degrees, fraction of the tip chord, height gain as a fraction of the tip
# span).
_WING_TIP_SHAPES = {
    "plain": (0.03, ((1.0, 20, 0.7, 0.0),)),
    "winglet": (0.045, ((0.45, 22, 0.75, 0.5), (1.0, 42, 0.35, 2.4))),
    "raked": (0.1, ((0.5, 15, 0.62, 0.1), (1.0, 25, 0.15, 0.2))),
    "curved": (0.08, ((0.45, 10, 0.75, 0.1), (0.8, 25, 0.5, 0.5), (1.0, 40, 0.15, 1.1))),
}


@dataclass(frozen=True, eq=False)
class Part:
    """A polygon of two opposite edges with K points each. The second edge is in reverse order."""

    points: np.ndarray
    """(2K,) complex."""
    heights: np.ndarray
    """(2K,) metres above the ground."""

    def make_mirror_image(self) -> Part:
        return Part(self.points.conj(), self.heights)

    def extract_strip(self, start_fraction: float, end_fraction: float) -> np.ndarray:
        """Return the polygon between two interpolations of the first edge (0) and second (1)."""
        edge_length = len(self.points) // 2
        first_edge = self.points[:edge_length]
        edge_offsets = self.points[: edge_length - 1 : -1] - first_edge
        return np.concatenate(
            [
                first_edge + start_fraction * edge_offsets,
                (first_edge + end_fraction * edge_offsets)[::-1],
            ]
        )


@dataclass(frozen=True, eq=False)
class Planform:
    fuselage: Part
    fin: Part
    wings: tuple[Part, ...]
    tips: tuple[Part, ...]
    """The wing tips, which a livery may colour separately."""
    tailplanes: tuple[Part, ...]
    nacelles: tuple[Part, ...]
    fittings: tuple[Part, ...]
    """Flap track fairings, pylons and propellers."""

    @property
    def parts(self) -> tuple[Part, ...]:
        paired = self.wings + self.tailplanes + self.nacelles + self.fittings
        return (self.fuselage, self.fin, *paired)


@lru_cache(256)
def build_planform(airframe: Airframe) -> Planform:
    sections = _compute_wing_sections(airframe)
    nacelles, fittings = _build_engines(airframe, sections)
    if airframe.engines.mount != "propeller":
        for span_fraction in (0.3, 0.48, 0.66):
            offset = span_fraction * airframe.wing.span / 2
            _, leading_edge, chord, height = _interpolate_section(sections, offset)
            size = airframe.wing.span / 16
            fittings.append(
                _build_pod(leading_edge + chord - 0.6 * size, offset, size, size / 6, height)
            )
    return Planform(
        _build_fuselage(airframe),
        _build_fin(airframe),
        _add_mirror_images([_build_lifting_surface(sections)]),
        _add_mirror_images([_build_lifting_surface(sections[3:])]),
        _add_mirror_images([_build_tailplane(airframe)]),
        _add_mirror_images(nacelles),
        _add_mirror_images(fittings),
    )


@lru_cache(256)
def compute_outline(airframe: Airframe) -> np.ndarray:
    """Return the (K,) complex vertices of all parts, which together bound the airframe."""
    return np.concatenate([part.points for part in build_planform(airframe).parts])


def _add_mirror_images(parts: list[Part]) -> tuple[Part, ...]:
    return tuple(side for part in parts for side in (part, part.make_mirror_image()))


def _compute_slope(degrees: float) -> float:
    return math.tan(math.radians(degrees))


def _build_tube(axis: np.ndarray, radii: np.ndarray, height: float) -> Part:
    points = np.concatenate([axis - 1j * radii, (axis + 1j * radii)[::-1]])
    return Part(points, np.full(len(points), height))


def _build_pod(
    station: float, offset: float, length: float, diameter: float, height: float
) -> Part:
    axis = station + length * np.array([0, 0.15, 0.4, 0.72, 1]) + 1j * offset
    return _build_tube(axis, diameter / 2 * np.array([0.85, 0.97, 1, 0.85, 0.4]), height)


def _build_lifting_surface(sections: np.ndarray) -> Part:
    """Build a surface from rows of (offset, leading edge station, chord, height)."""
    offset, station, chord, height = sections.T
    leading_edge = station + 1j * offset
    return Part(np.r_[leading_edge, (leading_edge + chord)[::-1]], np.r_[height, height[::-1]])


def _interpolate_section(sections: np.ndarray, offset: float) -> list[float]:
    return [float(np.interp(offset, sections[:, 0], column)) for column in sections.T]


def _build_fuselage(airframe: Airframe) -> Part:
    nose_fractions, cone_fractions = np.array([0, 0.04, 0.15, 0.35, 0.65, 1]), np.linspace(0, 1, 5)
    cone_length = min(3.1 * airframe.fuselage_width, 0.4 * airframe.length)
    stations = np.r_[
        nose_fractions * airframe.nose_length, airframe.length - (1 - cone_fractions) * cone_length
    ]
    radii = np.r_[
        (1 - (1 - nose_fractions) ** 2) ** (1 / airframe.nose_bluntness),
        1 - 0.86 * cone_fractions**1.7,
    ]
    return _build_tube(stations, radii * airframe.fuselage_width / 2, airframe.fuselage_width)


def _compute_wing_sections(airframe: Airframe) -> np.ndarray:
    wing, root_offset = airframe.wing, airframe.fuselage_width / 2
    tip_fraction, tip_sections = _WING_TIP_SHAPES[wing.tip_type]
    tip_span = tip_fraction * wing.span / 2
    kink_offset, tip_offset = 0.17 * wing.span, wing.span / 2 - tip_span
    slope = _compute_slope(wing.sweep_degrees)
    # An airliner's trailing edge is almost unswept from the root to the kink, to make space for the
    # landing gear.
    kink_chord = wing.root_chord - (kink_offset - root_offset) * slope * (
        0.5 if wing.is_high_wing else 0.88
    )
    root_height, dihedral_slope = (
        (1.3 * airframe.fuselage_width, 0.0)
        if wing.is_high_wing
        else (0.7 * airframe.fuselage_width, 0.09)
    )
    chords = ((0, wing.root_chord), (root_offset, wing.root_chord), (kink_offset, kink_chord))
    rows = [
        (
            offset,
            wing.root_station + max(offset - root_offset, 0) * slope,
            chord,
            root_height + dihedral_slope * offset,
        )
        for offset, chord in (*chords, (tip_offset, wing.tip_chord))
    ]
    for span_fraction, sweep, chord, height_fraction in tip_sections:
        offset = tip_offset + span_fraction * tip_span
        leading_edge = rows[-1][1] + (offset - rows[-1][0]) * _compute_slope(
            min(wing.sweep_degrees + sweep, _MAX_SWEEP_DEGREES)
        )
        rows.append(
            (offset, leading_edge, chord * wing.tip_chord, rows[3][3] + height_fraction * tip_span)
        )
    return np.array(rows)


def _build_tailplane(airframe: Airframe) -> Part:
    tail = airframe.tail
    half_span, tip_chord, root_chord = tail.span / 2, 0.095 * tail.span, 0.31 * tail.span
    sweep_distance = half_span * _compute_slope(tail.sweep_degrees)
    end_station = airframe.length * (1 if tail.is_t_tail else 0.99)
    leading_edge = end_station - max(sweep_distance + tip_chord, root_chord)
    height = tail.fin_height if tail.is_t_tail else 1.25 * airframe.fuselage_width
    return _build_lifting_surface(
        np.array(
            [
                (0, leading_edge, root_chord, height),
                (half_span, leading_edge + sweep_distance, tip_chord, height),
            ]
        )
    )


def _build_fin(airframe: Airframe) -> Part:
    stations = airframe.length * np.array([0.78, 0.85, 0.925, 0.975, 0.95])
    radii = airframe.fuselage_width * np.array([0.01, 0.07, 0.06, 0.02, 0.02])
    base_height, top_height = 1.2 * airframe.fuselage_width, airframe.tail.fin_height
    heights = np.array(
        [
            base_height,
            base_height + 0.2 * (top_height - base_height),
            top_height,
            top_height,
            base_height,
        ]
    )
    # One edge has the heights of the fin's profile and the other those of its base, so that the
    # shadow covers the fin's whole area.
    return Part(
        _build_tube(stations, radii, base_height).points, np.r_[heights, np.full(5, base_height)]
    )


def _build_engines(airframe: Airframe, sections: np.ndarray) -> tuple[list[Part], list[Part]]:
    """Return the nacelles on one side of the aircraft, and their pylons or propellers."""
    engines = airframe.engines
    length, diameter = engines.length, engines.diameter
    nacelles, fittings = [], []
    for offset in engines.offsets:
        _, leading_edge, _, height = _interpolate_section(sections, offset)
        if engines.mount == "rear":
            station, height = 0.77 * airframe.length - length / 2, 1.1 * airframe.fuselage_width
            fitting = _build_pod(station + 0.3 * length, offset / 2, 0.55 * length, offset, height)
        elif engines.mount == "propeller":
            station = leading_edge - 0.55 * length
            fitting = _build_pod(station, offset, 0.2, 3.2 * diameter, height)
        else:
            station, height = leading_edge - 0.92 * length, 0.8 * diameter
            fitting = _build_pod(station + 0.5 * length, offset, length, 0.22 * diameter, height)
        nacelles.append(_build_pod(station, offset, length, diameter, height))
        fittings.append(fitting)
    return nacelles, fittings

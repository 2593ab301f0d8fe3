"""Hard negatives that resemble aircraft parts: bars, crosses, wedges and cluttered roofs."""

from collections.abc import Iterator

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
from ce_sim.layout import ParkingStand
from ce_sim.planform import compute_outline
from ce_sim.solids import Solid

_CLUTTER_COLOURS = (
    *((245, 244, 238), (225, 222, 210), (190, 188, 180), (140, 140, 138), (70, 72, 74)),
    *((36, 40, 44), (205, 180, 140), (170, 110, 84), (70, 96, 62), (86, 120, 160), (226, 190, 90)),
)


def generate_clutter(
    rng: np.random.Generator, canvas: Canvas, occupied_stands: list[ParkingStand]
) -> list[Solid]:
    """Generate clusters of shapes between the aircraft, and service vehicles next to them."""
    aircraft_points = np.concatenate(
        [[np.inf], *(stand.to_ground(compute_outline(stand.airframe)) for stand in occupied_stands)]
    )
    solids: list[Solid] = []
    for _ in range(int(canvas.half_extent**2 * rng.random() ** 2 / 300)):
        centre = complex(*rng.uniform(-canvas.half_extent, canvas.half_extent, 2))
        radius = min(rng.uniform(6, 45), float(np.abs(aircraft_points - centre).min()) - 2)
        if radius > 5 and canvas.contains_point(centre, radius):
            generate_cluster = choose_random(
                rng,
                (
                    _generate_junction,
                    _generate_junction,
                    _generate_blocks,
                    _generate_blocks,
                    _generate_lattice,
                    _generate_curves,
                ),
            )
            solids += generate_cluster(rng, centre, radius, make_unit_vector(rng.uniform(0, 7)))
    for stand in occupied_stands:
        for _ in range(choose_random(rng, (0, 0, 3, 12))):
            station_fraction, span_fraction, length_fraction = rng.random(3)
            position = complex(
                station_fraction * stand.airframe.length,
                (span_fraction - 0.5) * stand.airframe.wing.span,
            )
            axis = stand.aft_direction * choose_random(
                rng, (1, 1j, 1j, make_unit_vector(rng.uniform(0, 7)))
            )
            truck = make_rectangle(
                stand.nose_position + stand.aft_direction * position,
                3 + 9 * length_fraction**2,
                2.4,
                axis,
            )
            solids.append(Solid(truck, _sample_colour(rng), 2.5))
    return solids


def _sample_colour(rng: np.random.Generator) -> Colour:
    return scale_colour(
        choose_random(rng, (*_CLUTTER_COLOURS[:3], *_CLUTTER_COLOURS)), rng.uniform(0.85, 1.08)
    )


def _generate_junction(
    rng: np.random.Generator, centre: complex, radius: float, axis: complex
) -> Iterator[Solid]:
    """Yield radial bars that resemble a painted cross, forked jet bridges or a branching pier."""
    colour, height = _sample_colour(rng), choose_random(rng, (0, 0, 5, 9))
    width, is_regular = rng.uniform(0.06, 0.25) * radius, rng.random() < 0.35
    for arm_index in range(4 if is_regular else rng.integers(2, 6)):
        direction = axis * (1j**arm_index if is_regular else make_unit_vector(rng.uniform(0, 7)))
        length = radius * (0.8 if is_regular else rng.uniform(0.4, 0.8))
        start = centre + (0 if is_regular else axis * radius * rng.uniform(-0.2, 0.2))
        yield Solid(
            make_rectangle(start + direction * length / 2, length, width, direction),
            colour,
            height,
            height / 2,
        )


def _generate_blocks(
    rng: np.random.Generator, centre: complex, radius: float, axis: complex
) -> Iterator[Solid]:
    """Yield overlapping shapes with a power-law size distribution, to resemble a built-up area."""
    colours = [_sample_colour(rng) for _ in range(4)]
    for size in np.sort(radius * 0.9 * rng.random(int(radius * 1.5)) ** 4 + 1.2)[::-1].tolist():
        position = centre + max(radius - size, 0) * rng.random() ** 0.5 * make_unit_vector(
            rng.uniform(0, 7)
        )
        direction = axis * choose_random(rng, (1, 1j, 1, 1j, make_unit_vector(rng.uniform(0, 7))))
        box = make_rectangle(position, 1.4 * size, size * rng.uniform(0.1, 1.1), direction)
        points = choose_random(
            rng, (box, box, box, box[:3], make_arc(position, size / 2)[::2].tolist())
        )
        yield Solid(
            points,
            scale_colour(choose_random(rng, colours), rng.uniform(0.6, 1.1)),
            rng.uniform(0, 6),
        )


def _generate_lattice(
    rng: np.random.Generator, centre: complex, radius: float, axis: complex
) -> Iterator[Solid]:
    """Yield a roof with beams or rows of skylights."""
    side, pitch, beam_colour = radius, rng.uniform(2, 10), _sample_colour(rng)
    yield Solid(
        make_rectangle(centre, 1.4 * side, 1.4 * side, axis),
        _sample_colour(rng),
        rng.uniform(0, 12),
    )
    for direction in (axis, axis * choose_random(rng, (1, 1j, make_unit_vector(0.8)))):
        for offset in np.arange(-side / 2, side / 2, pitch).tolist():
            length = side * rng.uniform(0.7, 1.3)
            yield Solid(
                make_rectangle(centre + 1j * direction * offset, length, pitch / 4, direction),
                beam_colour,
            )


def _generate_curves(
    rng: np.random.Generator, centre: complex, radius: float, axis: complex
) -> Iterator[Solid]:
    """Yield curved kerbs and markings that intersect at acute angles."""
    colour, width = _sample_colour(rng), choose_random(rng, (0.2, 0.2, 0.6, 2.5))
    for _ in range(rng.integers(2, 5)):
        start_angle, direction = rng.uniform(0, 7), axis * make_unit_vector(rng.uniform(0, 7))
        end_angle = start_angle + rng.uniform(1, 4)
        points = make_arc(centre + direction * radius / 2, radius / 2, start_angle, end_angle)[::2]
        for start, end in zip(points[:-1].tolist(), points[1:].tolist(), strict=True):
            yield Solid(
                make_rectangle(
                    (start + end) / 2, abs(end - start), width, (end - start) / abs(end - start)
                ),
                colour,
            )

"""Generates the objects other than aircraft: buildings, jet bridges, vehicles and trees."""

from __future__ import annotations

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
from ce_sim.layout import SATELLITE_TERMINAL_RADIUS, Band, Layout, ParkingStand
from ce_sim.solids import Solid

_WHITE, _GLASS_COLOUR = (238, 238, 232), (74, 90, 106)
_ROOF_COLOURS = (_WHITE, (250, 248, 240), (196, 198, 198), (150, 154, 156), (112, 114, 114))
_SHED_COLOURS = (*_ROOF_COLOURS, (216, 202, 180), (146, 168, 186), (84, 124, 170), (160, 104, 88))
_VEHICLE_COLOURS = (
    *(_WHITE,) * 5,
    *((190, 192, 194), (130, 132, 134), (52, 54, 58), (70, 72, 72)),
    *((206, 176, 84), (70, 96, 146), (166, 74, 62)),
)


def build_structures(rng: np.random.Generator, canvas: Canvas, layout: Layout) -> list[Solid]:
    """Return the solids in drawing order."""
    solids: list[Solid] = []
    roof_colour = choose_random(rng, (*_ROOF_COLOURS, *_SHED_COLOURS[:7]))
    bridge_colour = choose_random(rng, _ROOF_COLOURS[:4])
    for stand in layout.stands:
        if stand.kind != "taxiway":
            solids += _generate_ground_equipment(rng, stand)
        if stand.building_distance:
            solids += _generate_jet_bridge(rng, stand, bridge_colour)
    for band in layout.bands:
        if band.kind == "landside":
            solids += _generate_landside(rng, canvas, band)
        elif band.kind in ("terminal", "hangars"):
            solids += _generate_building_row(rng, canvas, band, roof_colour)
    for centre in layout.satellite_terminals:
        if canvas.contains_point(centre, 120):
            corridor_centre = centre + SATELLITE_TERMINAL_RADIUS + 32
            solids += _generate_building(
                rng, corridor_centre, 70, 10, 8, scale_colour(roof_colour, 0.92)
            )
            for radius_fraction, gain in ((1, 0.85), (0.94, 1), (0.45, 0.78), (0.38, 1.04)):
                solids.append(
                    Solid(
                        make_arc(centre, radius_fraction * SATELLITE_TERMINAL_RADIUS),
                        scale_colour(roof_colour, gain),
                        12,
                    )
                )
    return solids


def _generate_ground_equipment(rng: np.random.Generator, stand: ParkingStand) -> Iterator[Solid]:
    """Yield tugs, trucks and baggage trains in front of the wings, on both sides of the nose."""
    airframe = stand.airframe
    for _ in range(rng.integers(3, 15) if stand.building_distance else rng.integers(0, 5)):
        station, offset, length, angle_fraction = rng.random(4).tolist()
        station = (airframe.wing.root_station + 1) * station - 7
        offset = choose_random(rng, (-1, 1)) * (
            airframe.fuselage_width + offset * airframe.wing.span * 0.4
        )
        centre = stand.nose_position + stand.aft_direction * complex(station, offset)
        axis = stand.aft_direction * choose_random(
            rng, (1, 1j, make_unit_vector(7 * angle_fraction))
        )
        colour = choose_random(rng, _VEHICLE_COLOURS)
        if rng.random() < 0.3:
            for index in range(rng.integers(2, 6)):
                yield Solid(
                    make_rectangle(centre - 3.2 * index * axis, 1.8, 1.2, axis), colour, 1.6
                )
        else:
            yield Solid(make_rectangle(centre, 2 + 6 * length**2, 1.1 + length, axis), colour, 2)


def _generate_jet_bridge(
    rng: np.random.Generator, stand: ParkingStand, colour: Colour
) -> Iterator[Solid]:
    lateral_offset, airframe = rng.uniform(9, 17), stand.airframe
    door = complex(0.9 * airframe.nose_length, airframe.fuselage_width / 2 + 1.5)
    pivot = complex(-stand.building_distance * rng.uniform(0.2, 0.7), lateral_offset)
    wall = complex(-stand.building_distance - 7, lateral_offset)
    wall, pivot, door = stand.to_ground(np.array([wall, pivot, door])).tolist()
    for start, end in ((wall, pivot), (pivot, door)):
        length = abs(end - start)
        tunnel = make_rectangle((start + end) / 2, length, 2.3, (end - start) / length)
        yield Solid(tunnel, scale_colour(colour, rng.uniform(0.88, 1)), 6, 3)
    for joint in (pivot, door):
        yield Solid(
            make_rectangle(joint, 3.2, 3.2, stand.aft_direction), scale_colour(colour, 0.9), 6, 3
        )


def _generate_building_row(
    rng: np.random.Generator, canvas: Canvas, band: Band, roof_colour: Colour
) -> Iterator[Solid]:
    x = -canvas.half_extent - rng.uniform(0, 60)
    while x < canvas.half_extent:
        length = rng.uniform(30, 110)
        centre = complex(x + length / 2, band.centre_offset)
        if band.kind == "terminal":
            depth, gap = band.depth + rng.uniform(-3, 3), 0.0
            colour = scale_colour(
                roof_colour if rng.random() < 0.8 else choose_random(rng, _ROOF_COLOURS),
                rng.uniform(0.9, 1),
            )
        else:
            depth, gap = band.depth * rng.uniform(0.5, 0.95), rng.uniform(6, 40)
            colour = choose_random(rng, _SHED_COLOURS)
        if canvas.contains_point(centre, 80):
            if gap > 20:
                generate_yard = choose_random(rng, (_generate_car_park, _generate_freight_yard))
                yield from generate_yard(rng, centre + (length + gap) / 2, gap - 6, depth)
            yield from _generate_building(rng, centre, length, depth, rng.uniform(7, 18), colour)
        x += length + gap


def _generate_building(
    rng: np.random.Generator,
    centre: complex,
    length: float,
    depth: float,
    height: float,
    colour: Colour,
) -> Iterator[Solid]:
    """Yield a building with a pitched, ribbed, glazed or flat roof, and rooftop equipment."""
    yield Solid(make_rectangle(centre, length, depth), scale_colour(colour, 0.84), height)
    length, depth = length - 2, depth - 2
    yield Solid(make_rectangle(centre, length, depth), colour)
    style = choose_random(rng, ("pitched", "ribbed", "glazed", "flat"))
    if style == "pitched":
        yield Solid(
            make_rectangle(centre + 0.25j * depth, length, depth / 2), scale_colour(colour, 0.88)
        )
    elif style != "flat":
        pitch, depth_fraction = (
            rng.uniform(3.5, 10),
            1.0 if style == "ribbed" else rng.uniform(0.2, 0.8),
        )
        stripe_colour = (
            scale_colour(colour, 0.84)
            if style == "ribbed"
            else scale_colour(_GLASS_COLOUR, rng.uniform(0.9, 1.7))
        )
        width = pitch * (0.1 if style == "ribbed" else 0.55)
        for offset in np.arange(pitch - length / 2, length / 2 - pitch / 2, pitch).tolist():
            yield Solid(
                make_rectangle(centre + offset, width, depth * depth_fraction), stripe_colour
            )
    for x, y, length_sample, width_sample in rng.random(
        (int(length * depth * rng.random() / 180), 4)
    ).tolist():
        position = centre + 0.8 * complex((x - 0.5) * length, (y - 0.5) * depth)
        size = (1 + 8 * length_sample**3, 1 + 4 * width_sample**2)
        yield Solid(make_rectangle(position + 0.6 + 0.6j, *size), scale_colour(colour, 0.5))
        yield Solid(make_rectangle(position, *size), choose_random(rng, _ROOF_COLOURS))


def _generate_car_park(
    rng: np.random.Generator, centre: complex, length: float, depth: float
) -> Iterator[Solid]:
    occupancy = rng.uniform(0.3, 0.85)
    for row_y in np.arange(3 - depth / 2, depth / 2 - 3, 16).tolist():
        for x in np.arange(-length / 2, length / 2, 2.7).tolist():
            for y in (row_y, row_y + 5.2):
                if rng.random() < occupancy:
                    car = make_rectangle(centre + complex(x, y), 1.2, 3.7)
                    yield Solid(car, choose_random(rng, _VEHICLE_COLOURS))


def _generate_freight_yard(
    rng: np.random.Generator, centre: complex, length: float, depth: float
) -> Iterator[Solid]:
    """Yield trailers and containers. They are long and often white, so they resemble fuselages."""
    for y in np.arange(7 - depth / 2, depth / 2 - 5, 19).tolist():
        axis = 1j * make_unit_vector(choose_random(rng, (0, 0, 0.5)))
        for x in np.arange(1 - length / 2, length / 2, 4.2).tolist():
            if rng.random() < 0.6:
                box = make_rectangle(
                    centre + complex(x, y), choose_random(rng, (6, 12, 12)), 2, axis
                )
                yield Solid(box, choose_random(rng, _VEHICLE_COLOURS), 3)


def _generate_landside(rng: np.random.Generator, canvas: Canvas, band: Band) -> Iterator[Solid]:
    for centre_x in np.arange(-canvas.half_extent, canvas.half_extent + 60, 60).tolist():
        centre, depth = complex(centre_x, band.centre_offset), band.depth - 18
        if not canvas.contains_point(centre, 50):
            continue
        land_use = choose_random(rng, ("cars", "cars", "trees", "shed", "freight"))
        if land_use == "cars":
            yield from _generate_car_park(rng, centre, 52, depth)
        elif land_use == "freight":
            yield from _generate_freight_yard(rng, centre, 46, depth)
        elif land_use == "shed":
            yield from _generate_building(
                rng, centre, rng.uniform(20, 50), 0.8 * depth, 7, choose_random(rng, _SHED_COLOURS)
            )
        else:
            yield Solid(make_rectangle(centre, 54, depth), (88, 102, 70))
            for x, y, size, brightness in rng.random((int(depth), 4)).tolist():
                position = centre + complex((x - 0.5) * 50, (y - 0.5) * depth)
                foliage_colour = scale_colour((52, 74, 48), 0.7 + 0.6 * brightness)
                yield Solid(make_arc(position, 1.5 + 3 * size)[::3], foliage_colour)

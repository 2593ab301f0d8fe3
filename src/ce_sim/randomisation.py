"""Domain randomisation of airframes, liveries, lighting, scale, clutter and sensor effects."""

from dataclasses import replace

import cv2
import numpy as np

from ce_sim import faults
from ce_sim.aircraft import CLASSES, GENERIC_AIRFRAMES, NAMED_AIRFRAMES, Airframe
from ce_sim.aircraft_paint import LIVERY_COLOURS, Livery, paint_aircraft
from ce_sim.airport import Airport, create_labelled_airport, generate_occupied_layout, paint_site
from ce_sim.canvas import Canvas, choose_random, make_unit_vector, scale_colour
from ce_sim.clutter import generate_clutter
from ce_sim.ground import paint_ground
from ce_sim.layout import sample_standard_type
from ce_sim.solids import Sun
from ce_sim.structures import build_structures

_GENERIC_CLASS_INDEX = len(CLASSES) - 1
_MUTED_COLOURS = ((44, 46, 52), (96, 102, 108), (84, 92, 72), (176, 180, 184), (196, 176, 130))
_NOMINAL_GSD_FRACTION = 0.7
"""Fraction of scenes at about 0.5 m per pixel. It is high because size distinguishes the types."""


def generate_varied_airport(seed: int, size: int = 800) -> Airport:
    rng = np.random.default_rng(seed)
    gsd_range = (0.47, 0.53) if rng.random() < _NOMINAL_GSD_FRACTION else (0.33, 1.1)
    canvas = Canvas(
        size, float(np.exp(rng.uniform(*np.log(gsd_range)))), make_unit_vector(rng.uniform(0, 7))
    )
    area_km2 = (size * canvas.gsd / 1000) ** 2
    layout, occupied_stands = generate_occupied_layout(
        rng, canvas, int(area_km2 * rng.uniform(15, 80)), sample_type=_sample_varied_type
    )
    sun = sample_varied_sun(rng)
    solids = [
        *build_structures(rng, canvas, layout),
        *generate_clutter(rng, canvas, occupied_stands),
    ]
    ground = faults.apply_gains(paint_ground(rng, canvas, layout), rng.uniform(0.75, 1.2))
    image = paint_site(ground, canvas, solids, occupied_stands, sun)
    for stand in occupied_stands:
        paint_aircraft(image, canvas, stand, sample_varied_livery(rng), sun)
    return create_labelled_airport(simulate_varied_sensor(rng, image), canvas, occupied_stands)


def sample_varied_sun(rng: np.random.Generator) -> Sun:
    """Sample an elevation of 20 to 80 degrees, and a shadow opacity from overcast to clear sky."""
    shadow_offset = make_unit_vector(rng.uniform(0, 7)) / float(
        np.tan(np.radians(rng.uniform(20, 80)))
    )
    return Sun(shadow_offset, rng.triangular(0.1, 0.7, 0.88))


def sample_varied_livery(rng: np.random.Generator) -> Livery:
    livery = Livery.sample_random(rng)
    colour = choose_random(rng, (*LIVERY_COLOURS, *_MUTED_COLOURS))
    style = choose_random(
        rng, ("standard", "standard", "standard", "coloured_body", "dark_wings", "monochrome")
    )
    if style == "coloured_body":
        return replace(livery, body=colour, rear=colour)
    if style == "dark_wings":
        return replace(livery, wings=scale_colour(livery.wings, rng.uniform(0.6, 0.85)))
    if style == "monochrome" and rng.random() < 0.4:
        return Livery(
            *[scale_colour(choose_random(rng, _MUTED_COLOURS), rng.uniform(0.9, 1.1))] * 7
        )
    return livery


def simulate_varied_sensor(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Apply the blur, sharpening, gain, gamma, noise and compression of fault-free cameras.

    Camera faults are excluded, because patches correct them at run time.
    """
    image = faults.apply_gaussian_blur(image, rng.triangular(0.3, 0.5, 1.1))
    if rng.random() < 0.35:
        sharpening = rng.uniform(0.3, 1.3)
        image = cv2.addWeighted(
            image, 1 + sharpening, faults.apply_gaussian_blur(image, 1.3), -sharpening, 0
        )
    gains = rng.triangular(0.8, 1.05, 1.45) * np.exp(rng.normal(0, 0.04, 3))
    image = faults.apply_gains(image, tuple(gains))
    gamma_table = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.25, 0.35))
    image = faults.add_noise(
        cv2.LUT(image, gamma_table.round().astype(np.uint8)), rng.uniform(0.5, 4), rng
    )
    return faults.apply_jpeg_compression(image, int(rng.integers(50, 96)))


def _sample_varied_type(rng: np.random.Generator) -> tuple[int, Airframe]:
    """Sample a type. "other-airplane" gets random dimensions and includes four-engined jets."""
    label, airframe = sample_standard_type(rng)
    if label != _GENERIC_CLASS_INDEX and rng.random() < 0.9:
        return label, airframe
    is_very_large = rng.random() < 0.2
    airframe = (
        NAMED_AIRFRAMES["Boeing747"] if is_very_large else choose_random(rng, GENERIC_AIRFRAMES)
    )
    scale = rng.uniform(1.0, 1.08) if is_very_large else rng.uniform(0.7, 1.15)
    span_scale, chord_scale = (
        scale * rng.uniform(*(1.12, 1.18) if is_very_large else (0.85, 1.1)),
        rng.uniform(1, 1.3),
    )
    wing, tail, engines = airframe.wing, airframe.tail, airframe.engines
    return _GENERIC_CLASS_INDEX, replace(
        airframe,
        length=scale * airframe.length,
        fuselage_width=scale * airframe.fuselage_width * rng.uniform(0.95, 1.15),
        nose_length=scale * airframe.nose_length,
        wing=replace(
            wing,
            span=span_scale * wing.span,
            root_station=scale * wing.root_station,
            root_chord=scale * chord_scale * wing.root_chord,
            tip_chord=scale * wing.tip_chord,
            sweep_degrees=max(wing.sweep_degrees + rng.uniform(-5, 3), 0),
        ),
        tail=replace(
            tail, span=span_scale * chord_scale * tail.span, fin_height=scale * tail.fin_height
        ),
        engines=replace(engines, offsets=tuple(scale * offset for offset in engines.offsets)),
    )

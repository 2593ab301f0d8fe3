import numpy as np
import pytest

from ce_sim.aircraft import CLASSES, GENERIC_AIRFRAMES, NAMED_AIRFRAMES, Airframe, sample_airframe
from ce_sim.aircraft_paint import Livery, compute_bounding_box, paint_aircraft
from ce_sim.canvas import Canvas, make_unit_vector
from ce_sim.layout import ParkingStand
from ce_sim.planform import build_planform, compute_outline
from ce_sim.solids import Sun

WHITE_LIVERY = Livery(*[(255.0, 255.0, 255.0)] * 7)
parametrize_airframes = pytest.mark.parametrize(
    "airframe",
    [*NAMED_AIRFRAMES.values(), *GENERIC_AIRFRAMES],
    ids=lambda airframe: airframe.variant,
)


def measure_painted_box(canvas: Canvas, stand: ParkingStand) -> np.ndarray:
    image = np.zeros((canvas.size, canvas.size, 3), np.uint8)
    paint_aircraft(image, canvas, stand, WHITE_LIVERY, Sun(0.5j, 0.6))
    rows, columns = np.nonzero(image.any(2))
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def test_named_classes_have_one_airframe_and_other_airplane_samples_generic_ones() -> None:
    rng = np.random.default_rng(0)
    for label, name in enumerate(CLASSES[:-1]):
        assert sample_airframe(label, rng) is NAMED_AIRFRAMES[name]
    assert {sample_airframe(CLASSES.index("other-airplane"), rng) for _ in range(200)} == set(
        GENERIC_AIRFRAMES
    )


@parametrize_airframes
def test_planform_has_the_listed_dimensions(airframe: Airframe) -> None:
    points, planform = compute_outline(airframe), build_planform(airframe)
    assert (points.real.min(), points.real.max()) == pytest.approx((0, airframe.length))
    assert np.ptp(points.imag) == pytest.approx(airframe.wing.span)
    assert np.ptp(planform.fuselage.points.imag) == pytest.approx(airframe.fuselage_width)
    assert 2 * planform.tailplanes[0].points.imag.max() == pytest.approx(airframe.tail.span)
    assert len(planform.nacelles) == 2 * len(airframe.engines.offsets)


@parametrize_airframes
def test_painted_size_is_the_listed_size(airframe: Airframe) -> None:
    canvas = Canvas(400, 0.25, 1)
    box = measure_painted_box(canvas, ParkingStand("remote", 0, airframe, -airframe.length / 2, 1))
    size = (box[2:] - box[:2]) * canvas.gsd
    assert size == pytest.approx([airframe.length, airframe.wing.span], abs=2 * canvas.gsd)


@parametrize_airframes
@pytest.mark.parametrize("heading", [0.4, 2.3, 4.4])
def test_box_is_tight_at_any_heading(airframe: Airframe, heading: float) -> None:
    canvas, aft_direction = Canvas(200, 0.5, make_unit_vector(1)), make_unit_vector(heading)
    stand = ParkingStand("remote", 0, airframe, -aft_direction * airframe.length / 2, aft_direction)
    assert measure_painted_box(canvas, stand) == pytest.approx(
        compute_bounding_box(canvas, stand), abs=1
    )


def test_quarter_pixel_translation_shifts_the_centroid_by_a_quarter_pixel() -> None:
    canvas, centroids = Canvas(120, 0.5, 1), []
    for nose_position in (-20, -20 + 0.125j):
        image = np.zeros((120, 120, 3), np.uint8)
        paint_aircraft(
            image,
            canvas,
            ParkingStand("remote", 0, NAMED_AIRFRAMES["A220"], nose_position, 1),
            WHITE_LIVERY,
            Sun(0, 0),
        )
        centroids.append(np.average(np.arange(120) + 0.5, weights=image.sum((1, 2))))
    assert centroids == pytest.approx([60, 60.25], abs=0.1)

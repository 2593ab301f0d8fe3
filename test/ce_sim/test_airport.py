from itertools import combinations
from typing import Any

import cv2
import numpy as np
import pytest

from ce_sim.aircraft import CLASSES
from ce_sim.airport import generate_airport
from ce_sim.canvas import Canvas, make_unit_vector
from ce_sim.layout import generate_layout
from ce_sim.planform import compute_outline


def test_airport_is_deterministic_for_a_seed() -> None:
    first, repeated, other = (generate_airport(seed, 400) for seed in (3, 3, 4))
    assert np.array_equal(first.image, repeated.image)
    assert np.array_equal(first.boxes, repeated.boxes)
    assert np.array_equal(first.labels, repeated.labels)
    assert not np.array_equal(first.image, other.image)


@pytest.mark.parametrize("seed", range(4))
def test_default_airport_has_8_to_20_aircraft_inside_the_image(seed: int) -> None:
    airport = generate_airport(seed)
    assert (airport.image.shape, airport.image.dtype) == ((800, 800, 3), np.uint8)
    assert (airport.boxes.dtype, airport.labels.dtype) == (np.float32, np.int64)
    assert 8 <= len(airport.labels) <= 20
    assert airport.boxes.min() >= 0
    assert airport.boxes.max() <= 800


@pytest.mark.parametrize(("size", "count"), [(1, 0), (301, 0), (1024, 6), (1024, 33)])
def test_airport_has_the_requested_aircraft_count(size: int, count: int) -> None:
    airport = generate_airport(1, size, count)
    assert airport.image.shape == (size, size, 3)
    assert (airport.boxes.shape, airport.labels.shape) == ((count, 4), (count,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 200, "aircraft": 30}, "30 aircraft do not fit"),
        ({"aircraft": -1}, "aircraft must"),
        ({"size": 0}, "size must"),
        ({"gsd": 0}, "gsd must"),
        ({"gsd": float("nan")}, "gsd must"),
    ],
)
def test_invalid_settings_are_rejected(settings: dict[str, Any], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        generate_airport(0, **settings)


def test_gsd_changes_the_scale_and_preserves_the_layout() -> None:
    fine, coarse = generate_airport(2, 600, gsd=0.5), generate_airport(2, 300, gsd=1.0)
    assert np.array_equal(fine.labels, coarse.labels)
    assert fine.boxes == pytest.approx(2 * coarse.boxes)


def test_classes_are_about_equally_frequent() -> None:
    labels = generate_airport(0, 600, 700, gsd=5).labels
    counts = np.bincount(labels, minlength=len(CLASSES))
    assert counts.max() < 2 * counts.min()


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_no_two_stands_overlap(seed: int, crowded: bool) -> None:
    canvas = Canvas(1400, 0.5, make_unit_vector(seed))
    stands = generate_layout(np.random.default_rng(seed), canvas, is_crowded=crowded).stands
    outlines = [stand.to_ground(compute_outline(stand.airframe)) for stand in stands]
    hulls = [
        cv2.convexHull(np.c_[outline.real, outline.imag].astype(np.float32)) for outline in outlines
    ]
    assert hulls
    for first, second in combinations(hulls, 2):
        assert cv2.intersectConvexConvex(first, second)[0] == 0

from dataclasses import replace

import numpy as np
import pytest

from ce_core.config.settings import ViewFusionSettings
from ce_core.geometry.boxes import compute_centres, compute_iou
from ce_core.protocols import MAP_VIEW_NAME
from ce_fusion.mapping.mapper import Mapper
from flights import CLASSES, GroundObject, create_observation, make_viewpoint, simulate_pass

APRON = [GroundObject(x, y, label=int(x > 0)) for x in (-75, -25, 25, 75) for y in (-33, 0, 33)]


@pytest.fixture
def mapper():
    return Mapper(dict.fromkeys("abc", ViewFusionSettings()))


def compute_distances(mapper, ground_objects):
    points = np.array(
        [map_object.position for map_object in mapper.build_object_map().objects]
    ).reshape(-1, 2)
    return np.linalg.norm(points[:, None] - [(t.x, t.y) for t in ground_objects], axis=2)


def get_object_ids(mapper):
    return [map_object.id for map_object in mapper.build_object_map().objects]


@pytest.mark.parametrize("seed", range(4))
def test_noisy_passes_map_each_object_once_with_a_stable_id(mapper, seed):
    rng = np.random.default_rng(seed)
    simulate_pass(mapper, "a", 0, APRON, rng=rng)
    first = get_object_ids(mapper)
    simulate_pass(mapper, "b", 60, APRON, rng=rng, viewpoint_options={"yaw": 120}, y=20)
    assert get_object_ids(mapper) == first
    assert sorted(compute_distances(mapper, APRON).argmin(1)) == list(range(len(APRON)))
    assert np.median(compute_distances(mapper, APRON).min(1)) < 1
    assert {map_object.views for map_object in mapper.build_object_map().objects} == {("a", "b")}


@pytest.mark.parametrize("seed", range(3))
def test_objects_spaced_closer_than_the_pose_error_stay_separate(mapper, seed):
    rng = np.random.default_rng(seed)
    positions = rng.permutation([(x, y) for x in range(-40, 40, 6) for y in (-20, -13, 9, 16)])[:30]
    trucks = [GroundObject(x, y, 5, 2) for x, y in positions]
    simulate_pass(mapper, "a", 0, trucks, rng=rng, noise=1.5)
    simulate_pass(mapper, "b", 30, trucks, rng=rng, noise=1.5)
    assert sorted(compute_distances(mapper, trucks).argmin(1)) == list(range(len(trucks)))


def test_parallax_does_not_displace_tall_objects_in_oblique_views():
    mapper = Mapper({"a": ViewFusionSettings(position_error=0.5, attitude_error=0.5)})
    tall = [replace(ground_object, height=8) for ground_object in APRON]
    simulate_pass(mapper, "a", 0, tall, viewpoint_options={"pitch": 60}, duration_seconds=30, y=-30)
    # Without parallax correction, the error would be 6 m.
    assert np.median(compute_distances(mapper, tall).min(1)) < 1.5


@pytest.mark.parametrize("static_objects", [[], APRON[::3]])
@pytest.mark.parametrize(("size", "speed"), [(35, 3), (35, 10), (5, 8), (5, 15)])
def test_moving_object_keeps_one_id_and_leaves_no_duplicate_tracks(size, speed, static_objects):
    mapper = Mapper({"a": ViewFusionSettings(position_error=1, attitude_error=1)})
    rng, moving_object, object_ids = (
        np.random.default_rng(1),
        GroundObject(-100, 30, size, 2, speed),
        set(),
    )
    for time in np.arange(0, 190 / speed, 0.5):
        observation = create_observation(
            "a",
            time,
            make_viewpoint(0, 0, yaw=90),
            [moving_object, *static_objects],
            rng=rng,
            noise=0.7,
        )
        mapper.add_observation(observation, time)
        trucks_on_map = [
            map_object
            for map_object in mapper.build_object_map().objects
            if map_object.class_name == "truck"
        ]
        object_ids |= {map_object.id for map_object in trucks_on_map}
        assert len(trucks_on_map) <= 1
        assert (
            not trucks_on_map
            or abs(trucks_on_map[0].position[0] - moving_object.x - speed * time) < 20
        )
    assert len(object_ids) == 1
    if speed > 5:
        assert trucks_on_map[0].velocity == pytest.approx((speed, 0), abs=2.5)


def test_departed_object_is_removed_by_the_next_pass(mapper):
    for start in (0, 60, 120):
        simulate_pass(mapper, "a", start, APRON)
    before = get_object_ids(mapper)
    simulate_pass(mapper, "b", 180, APRON[1:])
    assert len(get_object_ids(mapper)) == len(APRON) - 1
    simulate_pass(mapper, "a", 240, APRON)
    assert get_object_ids(mapper) == before


def test_view_without_detections_removes_no_objects(mapper):
    simulate_pass(mapper, "a", 0, APRON)
    before = mapper.build_object_map().objects
    simulate_pass(mapper, "b", 30, [])
    assert [
        (map_object.id, map_object.class_name) for map_object in mapper.build_object_map().objects
    ] == [(map_object.id, map_object.class_name) for map_object in before]
    assert mapper.reliability.get_reliability("b") < 0.3 < mapper.reliability.get_reliability("a")


@pytest.mark.parametrize(("contrast", "expected_count"), [(0, 0), (-1, 1)])
def test_single_object_is_removed_only_by_a_clear_image(mapper, contrast, expected_count):
    simulate_pass(mapper, "a", 0, [GroundObject(0, 0)])
    for time in range(30, 40):
        observation = create_observation("b", time, make_viewpoint(0, 0), [])
        mapper.add_observation(
            replace(observation, image_statistics=np.array([1, contrast, 0, 0, 0, 0])), time
        )
    assert len(get_object_ids(mapper)) == expected_count


def test_single_frame_false_positive_is_dropped(mapper):
    for time in range(4):
        mapper.add_observation(
            create_observation("a", time, make_viewpoint(0, 0), [GroundObject(0, 0)] * (time == 1)),
            time,
        )
    assert not get_object_ids(mapper)


@pytest.mark.parametrize("views", ["abc", "aaa"])
def test_class_evidence_accumulates_over_passes(mapper, views):
    misclassified = [replace(APRON[0], label=2), *APRON[1:]]
    for number, (view, ground_objects) in enumerate(
        zip(views, (misclassified, APRON, APRON), strict=True)
    ):
        simulate_pass(mapper, view, 60 * number, ground_objects)
    names = np.array([map_object.class_name for map_object in mapper.build_object_map().objects])
    assert list(names[compute_distances(mapper, APRON).argmin(0)]) == [
        CLASSES[t.label] for t in APRON
    ]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_passes_a_minute_apart_yield_labels_in_the_frames_own_pixels(mapper, order):
    rng, results = np.random.default_rng(0), []
    degraded_options = {"score": 0.4, "viewpoint_options": {"yaw": 90}, "rng": rng}
    for start, view in zip((0, 60), order, strict=True):
        results += simulate_pass(
            mapper, view, start, APRON, **(degraded_options if view == "b" else {"rng": rng})
        )
    mapper.add_observation(create_observation("a", 100, make_viewpoint(900, 0), []), 100)
    degraded_results = [(labels, agreement) for labels, agreement in results if labels.view == "b"]
    assert sum(len(labels.objects.filter_by_score(0.5)) for labels, _ in degraded_results) > 100
    for labels, agreement in degraded_results:
        elapsed = labels.frame_number / 1000 % 60
        ground_truth = create_observation(
            "b", 0, make_viewpoint(15 * elapsed - 150, 0, yaw=90), APRON
        ).detections
        confident_labels = labels.objects.filter_by_score(0.5)
        overlaps = compute_iou(confident_labels.boxes[:, None], ground_truth.boxes)
        assert (overlaps.max(1, initial=0) > 0.6).all()
        assert list(confident_labels.labels) == list(ground_truth.labels[overlaps.argmax(1)])
        assert labels.get_coverage_mask(confident_labels.boxes).all()
        assert agreement is None or agreement.views == ("b", MAP_VIEW_NAME)
    assert not any(len(labels.objects) for labels, _ in results if labels.view == "a")


def test_pass_is_not_its_own_reference(mapper):
    assert not simulate_pass(mapper, "a", 0, APRON, duration_seconds=30)


def test_labels_exclude_an_object_that_arrived_between_passes(mapper):
    simulate_pass(mapper, "a", 0, APRON[:6])
    results = simulate_pass(mapper, "b", 60, [*APRON[:6], GroundObject(40, 0)])
    assert results
    for labels, agreement in results:
        true_viewpoint = make_viewpoint(15 * (labels.frame_number / 1000 - 60) - 150, 0)
        new_object_boxes = create_observation(
            "b", 0, true_viewpoint, [GroundObject(40, 0)]
        ).detections.boxes
        assert not labels.get_coverage_mask(new_object_boxes).any(), compute_centres(
            new_object_boxes
        )
        assert not agreement or not agreement.counts[0, :, 2].any()


@pytest.mark.parametrize("detecting_view", "ab")
def test_no_label_contradicts_a_clear_view_of_an_object_that_arrived_or_left(
    mapper, detecting_view
):
    results, transient_object = [], GroundObject(40, 0)
    for view, start in (("a", 0), ("b", 60)):
        results += simulate_pass(
            mapper, view, start, APRON[:6] + [transient_object] * (view == detecting_view)
        )
    results += mapper.add_observation(create_observation("a", 130, make_viewpoint(900, 0), []), 130)
    assert {labels.view for labels, _ in results} == {"a", "b"}
    for labels, _ in results:
        true_viewpoint = make_viewpoint(15 * (labels.frame_number / 1000 % 60) - 150, 0)
        object_boxes = create_observation(
            "a", 0, true_viewpoint, [transient_object]
        ).detections.boxes
        assert not compute_iou(
            labels.objects.filter_by_score(0.5).boxes[:, None], object_boxes
        ).any()
        assert labels.view != detecting_view or not labels.get_coverage_mask(object_boxes).any()


def test_gimbal_rotation_with_delayed_stamps_loses_no_object(mapper):
    for start in (0, 60, 120):
        simulate_pass(mapper, "a", start, APRON)
    before = get_object_ids(mapper)
    for time in np.arange(0, 12, 0.1):
        true_viewpoint, reported_viewpoint = (
            make_viewpoint(0, 0, pitch=np.clip(180 - 45 * t, 20, 90)) for t in (time, time - 0.2)
        )
        mapper.add_observation(
            replace(
                create_observation("a", 200 + time, true_viewpoint, APRON),
                viewpoint=reported_viewpoint,
            ),
            200 + time,
        )
    assert get_object_ids(mapper) == before


def test_replacement_aircraft_at_the_same_position_gets_its_own_class(mapper):
    for start in range(0, 240, 60):
        simulate_pass(mapper, "a", start, APRON)
    simulate_pass(mapper, "a", 1800, [replace(APRON[0], label=2), *APRON[1:]])
    assert [map_object.class_name for map_object in mapper.build_object_map().objects].count(
        "truck"
    ) == 1


def test_view_does_not_vote_against_a_class_that_it_lacks(mapper):
    simulate_pass(mapper, "a", 0, [GroundObject(0, 0, label=2)])
    simulate_pass(mapper, "b", 30, [], classes=CLASSES[:2])
    assert [
        (map_object.class_name, round(map_object.score, 2))
        for map_object in mapper.build_object_map().objects
    ] == [("truck", 0.95)]


@pytest.mark.parametrize("camera", [{"pitch": -30}, {"height": 0}, {"height": -5}])
def test_camera_that_sees_no_ground_maps_nothing(mapper, camera):
    observation = create_observation("a", 0, make_viewpoint(0, 0), APRON)
    assert not mapper.add_observation(
        replace(observation, viewpoint=make_viewpoint(0, 0, **camera)), 0
    )
    assert not get_object_ids(mapper)

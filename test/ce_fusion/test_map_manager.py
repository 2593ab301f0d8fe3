from dataclasses import replace

import pytest

from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_fusion.mapping.map_manager import BEFORE_LOOP_DIRECTORY, MapManager
from flights import ORIGIN, GroundObject, create_observation, make_viewpoint

GROUND_OBJECTS = [GroundObject(x, 0) for x in range(-200, 201, 50)]


@pytest.fixture
def map_manager(tmp_path):
    return MapManager(
        dict.fromkeys("ab", ViewFusionSettings()), FusionSettings(origin=ORIGIN), tmp_path
    )


def add_observations(map_manager, now, steps, clock_offsets=(0, 0)):
    for step in steps:
        for view, offset_seconds, direction in zip("ab", clock_offsets, (1, -1), strict=False):
            observation = create_observation(
                view, step, make_viewpoint(direction * (10 * step - 200), 0), GROUND_OBJECTS
            )
            map_manager.add_observation(
                replace(observation, stamp_ns=observation.stamp_ns + offset_seconds * 10**9),
                now + step,
            )


@pytest.mark.parametrize("clock_offsets", [(0, 0), (0,)])
def test_second_loop_of_a_bag_repeats_the_first(map_manager, tmp_path, clock_offsets):
    add_observations(map_manager, 0, range(20), clock_offsets)
    first = map_manager.build_object_map().objects
    add_observations(map_manager, 20, range(3), clock_offsets)
    assert len(map_manager.build_object_map().objects) < len(first)
    add_observations(map_manager, 20, range(3, 20), clock_offsets)
    assert map_manager.build_object_map().objects == first
    assert len(ObjectMap.load(tmp_path / BEFORE_LOOP_DIRECTORY / OBJECTS_FILE_NAME).objects) == len(
        first
    )


def test_clock_reset_of_one_drone_does_not_clear_the_map(map_manager):
    add_observations(map_manager, 0, range(20))
    before = map_manager.build_object_map().objects
    add_observations(map_manager, 0, range(20, 40), (0, -20))
    after = map_manager.build_object_map().objects
    assert [map_object.id for map_object in after] == [map_object.id for map_object in before]
    assert map_manager.clock_offsets == {"b": pytest.approx(-20, abs=0.1)}


def test_clock_offset_of_hours_is_detected(map_manager):
    add_observations(map_manager, 0, range(20), (0, 7200))
    assert map_manager.clock_offsets == {"b": pytest.approx(7200)}
    assert len(map_manager.build_object_map().objects) == len(GROUND_OBJECTS)


def test_map_of_an_earlier_run_is_rotated(map_manager, tmp_path):
    (tmp_path / OBJECTS_FILE_NAME).write_text("earlier")
    map_manager.save_map()
    assert (tmp_path / OBJECTS_FILE_NAME).read_text() == "earlier"
    for step in range(2):
        add_observations(map_manager, 0, [step])
        map_manager.save_map()
    assert sorted(path.name for path in tmp_path.glob("objects*")) == [
        "objects.1.geojson",
        OBJECTS_FILE_NAME,
    ]
    assert (tmp_path / "objects.1.geojson").read_text() == "earlier"

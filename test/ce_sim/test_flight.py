from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from ce_core.formats.object_map import MapObject, ObjectMap
from ce_sim.aircraft import CLASSES, NAMED_AIRFRAMES
from ce_sim.aircraft_paint import Livery
from ce_sim.canvas import Canvas
from ce_sim.gazebo.avionics import Avionics
from ce_sim.gazebo.flight import ORIGIN, FlightSettings
from ce_sim.gazebo.meshes import build_aircraft_surfaces
from ce_sim.gazebo.scoring import MapScore, score_map
from ce_sim.layout import ParkingStand
from ce_sim.randomisation import generate_varied_airport


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return FlightSettings(aircraft=5).write_files(tmp_path_factory.mktemp("flight"))[0]


@pytest.mark.parametrize("airframe", NAMED_AIRFRAMES.values(), ids=list(NAMED_AIRFRAMES))
def test_mesh_has_the_airframe_dimensions_and_outward_normals(airframe):
    livery = Livery.sample_random(np.random.default_rng(0))
    surfaces = build_aircraft_surfaces(
        Canvas(100, 1, 1), ParkingStand("remote", 0, airframe, 0, 1), livery
    )
    points = np.concatenate([surface.points.reshape(-1, 3) for surface in surfaces])
    assert np.ptp(points, axis=0)[:2] == pytest.approx((airframe.length, airframe.wing.span), 0.01)
    assert points[:, 2].max() == pytest.approx(airframe.tail.fin_height, 0.03)
    fuselage_surface = surfaces[1]
    _, normals = fuselage_surface.compute_triangles()
    assert normals[fuselage_surface.points[..., 2].argmax(), 2] > 0.9


def test_world_uses_only_local_files_and_all_its_topics_are_bridged(site):
    world = ElementTree.parse(site.directory / "world.sdf")
    assert all((site.directory / entry.text).is_file() for entry in world.iter("uri"))
    bridged_topics = {
        entry["topic_name"]
        for entry in yaml.safe_load((site.directory / "bridge.yaml").read_text())
    }
    world_topics = {entry.text for tag in ("topic", "odom_topic") for entry in world.iter(tag)}
    assert len(world_topics) == 6 and world_topics < bridged_topics


def test_pose_error_has_the_configured_standard_deviation():
    flight = FlightSettings(position_noise=1, attitude_noise=1)
    avionics, true_pose = Avionics(flight.drones[0], flight, 0), (np.zeros(3), Rotation.identity())
    poses = [avionics.estimate_pose(time, *true_pose) for time in range(0, 3000, 3)]
    errors = [(*position, *attitude.as_rotvec(degrees=True)) for position, attitude in poses]
    assert np.std(errors, 0) == pytest.approx(np.ones(6), abs=0.1)


def test_map_score_counts_duplicates_misses_wrong_classes_and_false_positives(site):
    true_objects = [
        MapObject(0, CLASSES[label], 1, (x + 1, y), (9, 9), (0, 0), 1, 1, (), 0)
        for (x, y), label in zip(site.centres, site.labels, strict=True)
    ]
    mapped_objects = (
        true_objects[0],
        true_objects[0],
        replace(true_objects[1], class_name="Concorde"),
        *true_objects[2:4],
    )
    score = score_map(
        ObjectMap(ORIGIN, (*mapped_objects, replace(true_objects[4], position=(900, 900))), {}),
        site,
    )
    assert score == MapScore(3 / 5, pytest.approx(1), 3 / 5, 1)


@pytest.mark.parametrize("seed", range(3))
def test_varied_scene_is_deterministic_and_its_boxes_are_inside_the_image(seed):
    first, repeated = generate_varied_airport(seed, 480), generate_varied_airport(seed, 480)
    assert np.array_equal(first.image, repeated.image)
    assert len(first.boxes) == len(first.labels) and ((first.boxes > 0) & (first.boxes < 480)).all()

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from vision_msgs.msg import Detection2DArray

from builders import run_ce
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_fleet.replay.comparison import RunResults, find_differences
from ce_sim.airport import generate_airport
from flights import (
    compute_position_errors,
    generate_flight_messages,
    get_aircraft_positions,
    write_bag,
)

THIRD_PARTY_BAGS = Path(__file__).parents[3] / "shared" / "data" / "bags"


@pytest.fixture(scope="module")
def airport():
    return generate_airport(2_000_002, 560, aircraft=7)


@pytest.fixture(scope="module")
def bag(airport, tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("bags") / "flight", generate_flight_messages(airport))


@pytest.fixture(scope="module")
def run_directory(bag):
    """The output directory of a lockstep replay of `bag`."""
    result = run_ce("replay", bag, "--lockstep", "--out", bag.with_name("run"), "--json")
    expected_frames = {view: {"in_bag": 32, "answered": 32} for view in "ab"}
    assert json.loads(result.stdout)["frames"] == expected_frames
    return bag.with_name("run")


def assert_map_matches_airport(output_directory, airport):
    object_map = ObjectMap.load(output_directory / OBJECTS_FILE_NAME)
    distances = compute_position_errors(object_map, airport)
    assert sorted(distances.argmin(1)) == list(range(len(get_aircraft_positions(airport))))
    assert np.median(distances.min(1)) < 1.5


def test_bag_is_mapped_without_a_fleet_file(run_directory, airport):
    assert_map_matches_airport(run_directory, airport)
    feature = json.loads((run_directory / OBJECTS_FILE_NAME).read_text())["features"][0]
    longitude, latitude = feature["geometry"]["coordinates"]
    assert (latitude, longitude) == pytest.approx((-33.9, 151.2), abs=0.003)
    assert 'id="map"' in (run_directory / "report.html").read_text()


def test_mcap_library_decodes_the_recording(run_directory):
    with next((run_directory / "recording").glob("*.mcap")).open("rb") as stream:
        reader = make_reader(stream, decoder_factories=[DecoderFactory()])
        last_messages = {
            channel.topic: message for _, channel, _, message in reader.iter_decoded_messages()
        }
    assert {"/a/detections", "/b/observation", "/b/labels", "/agreement"} < last_messages.keys()
    objects = ObjectMap.load(run_directory / OBJECTS_FILE_NAME).objects
    recorded_ids = [detection.id for detection in last_messages["/objects"].detections]
    assert recorded_ids == [str(map_object.id) for map_object in objects]
    assert len(last_messages["/markers"].markers) == 1 + 2 * len(objects) + 2
    metadata = (run_directory / "recording" / "metadata.yaml").read_text()
    assert "RIHS01_214274120007f4a6" in metadata.replace("\n", "")


def test_skewed_sqlite_bag_matches_only_with_camera_offset(run_directory, airport, tmp_path):
    messages = generate_flight_messages(airport, clock_skew_seconds=0.2)
    skewed_bag = write_bag(tmp_path / "skewed", messages, use_sqlite=True)
    fleet = yaml.safe_load((run_directory / "fleet.yaml").read_text())
    fleet["views"]["a"]["camera_offset"] = 0.2
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(fleet))
    options = "--out", tmp_path / "out", "--expect", run_directory / OBJECTS_FILE_NAME
    run_ce("replay", skewed_bag, "--fleet", tmp_path / "fleet.yaml", *options)
    assert_map_matches_airport(tmp_path / "out", airport)

    result = run_ce("replay", skewed_bag, *options, expected_status=1)
    assert " has moved by " in result.stdout
    difference_count = result.stdout.count("  map: ")
    assert result.stderr.splitlines()[-1].endswith(f"this run has {difference_count} differences")


def test_second_run_is_identical_and_preserves_the_expected_run(bag, run_directory):
    result = run_ce("replay", bag, "--out", run_directory, "--expect", run_directory)
    assert "the run matches" in result.stderr
    second_map_path = run_directory.with_name("run_check") / OBJECTS_FILE_NAME
    assert second_map_path.read_bytes() == (run_directory / OBJECTS_FILE_NAME).read_bytes()


def test_comparison_reports_changed_class_and_new_object(run_directory, tmp_path):
    document = json.loads((run_directory / OBJECTS_FILE_NAME).read_text())
    document["features"][0]["properties"]["class"] = "Concorde"
    del document["features"][1]
    (tmp_path / "expected.geojson").write_text(json.dumps(document))
    expected = RunResults.load(tmp_path / "expected.geojson")
    class_change, new_object = find_differences(expected, RunResults.load(run_directory), 0.0)
    assert class_change.startswith("map: Concorde") and " is now " in class_change
    assert new_object.endswith(" is new")


@pytest.mark.nodes
def test_concurrent_real_time_replays_are_isolated_and_produce_the_same_map(
    bag, run_directory, airport, probe, tmp_path
):
    live_detections = probe.collect_messages(Detection2DArray, "/a/detections")
    fleet = yaml.safe_load((run_directory / "fleet.yaml").read_text())
    fleet["domain"] = probe.node.context.get_domain_id()
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(fleet))
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(run_ce, "replay", bag, "--out", tmp_path / name, *options)
            for name, options in (("first", []), ("second", ["--fleet", tmp_path / "fleet.yaml"]))
        ]
        probe.wait_until(lambda: all(future.done() for future in futures), 300)
    domains = {re.search(r"ROS_DOMAIN_ID=(\d+)", future.result().stderr)[1] for future in futures}
    assert len(domains) == 2
    assert live_detections == []
    assert_map_matches_airport(tmp_path / "first", airport)
    assert_map_matches_airport(tmp_path / "second", airport)
    summary = json.loads(run_ce("inspect", tmp_path / "first" / "recording", "--json").stdout)
    assert {"/a/detections", "/objects", "/markers"} < summary["topics"].keys()


def test_invalid_input_is_rejected_before_anything_is_renamed(bag, tmp_path):
    data = next(bag.glob("*.mcap")).read_bytes()
    (tmp_path / "truncated.mcap").write_bytes(data[: len(data) // 2])
    (tmp_path / "fleet.yaml").write_text("views: {a: {topic: /missing_topic}}")
    for arguments, expected_error in (
        ([tmp_path / "truncated.mcap"], "not a readable ROS 2 bag"),
        ([bag, "--fleet", tmp_path / "fleet.yaml"], "/missing_topic"),
        ([bag], "is not empty"),
    ):
        result = run_ce("replay", *arguments, "--out", tmp_path, expected_status=1)
        assert expected_error in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fleet.yaml", "truncated.mcap"]


def test_bag_without_metadata_file_is_readable(bag, tmp_path):
    shutil.copy(next(bag.glob("*.mcap")), tmp_path)
    assert json.loads(run_ce("inspect", tmp_path, "--json").stdout)["images"] == 64


@pytest.mark.skipif(not THIRD_PARTY_BAGS.exists(), reason="the third-party bags are not available")
def test_bags_from_other_tools_are_replayed_or_rejected(tmp_path):
    for pattern, expected_count in (("rerun_*", 2), ("svo_*db3", 10), ("svo_*mcap", 10)):
        bag_path = next(THIRD_PARTY_BAGS.glob(pattern))
        result = run_ce("replay", bag_path, "--lockstep", "--json", "--out", tmp_path)
        frame_counts = json.loads(result.stdout)["frames"].values()
        assert sum(counts["answered"] for counts in frame_counts) == expected_count
    result = run_ce("replay", next(THIRD_PARTY_BAGS.glob("licht*")), expected_status=1)
    assert "not a readable ROS 2 bag" in result.stderr

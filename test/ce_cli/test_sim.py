import json

import psutil
import pytest

from builders import run_ce
from ce_core.formats.object_map import OBJECTS_FILE_NAME
from ce_core.images import read_image
from ce_data.datasets import load_dataset
from ce_data.metrics import evaluate_detections
from ce_sim.gazebo.install import PREFIX_VARIABLE, CondaGazebo

needs_gazebo = pytest.mark.skipif(
    not CondaGazebo.find_installation(), reason="`make sim` has not been run"
)


@needs_gazebo
@pytest.mark.nodes
def test_short_flight_maps_the_airport_and_replays_identically(tmp_path):
    output_directory = tmp_path / "a flight"
    options = "--aircraft", 8, "--seconds", 20, "--fog-at", 10, "--seed", 1
    score = json.loads(
        run_ce("sim", *options, "--record", "--out", output_directory, "--json").stdout
    )
    assert score["mapped_once"] >= 7 / 8 and score["type_accuracy"] >= 6 / 8
    assert score["median_error"] < 4 and score["false_objects"] <= 1
    assert all(drone["frames"] > 25 for drone in score["drones"].values())
    assert not [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(output_directory) in str(process.info["cmdline"])
    ]

    run_ce("replay", output_directory / "recording", "--lockstep", "--out", tmp_path / "first")
    run_ce(
        "replay",
        output_directory / "recording",
        "--expect",
        tmp_path / "first",
        "--out",
        tmp_path / "second",
    )
    first, second = (
        (tmp_path / run / OBJECTS_FILE_NAME).read_text() for run in ("first", "second")
    )
    assert first == second and first.count('"Point"') >= 7


@needs_gazebo
def test_rendered_scenes_have_correct_boxes(detector, tmp_path):
    run_ce("generate", tmp_path, "--scenes", 1, "--rendered", 3, "--size", 480, "--seed", 2_000_000)
    dataset = load_dataset(tmp_path)
    rendered = dataset.samples[1:]
    detections = [detector(read_image(sample.path)) for sample in rendered]
    assert sum(len(sample.boxes) for sample in rendered) > 10
    assert evaluate_detections(detections, rendered, dataset.classes).map50 > 0.7


def test_missing_gazebo_error_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv(PREFIX_VARIABLE, str(tmp_path))
    monkeypatch.delenv("AMENT_PREFIX_PATH", raising=False)
    assert "run `make sim`" in run_ce("sim", "--out", tmp_path / "out", expected_status=1).stderr
    assert not (tmp_path / "out").exists()

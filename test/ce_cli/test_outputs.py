"""Every command that writes files must protect its inputs and unrelated existing files."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from builders import CE_EXECUTABLE, call_ce, save_image
from ce_console.flight_report import write_flight_report
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.object_map import ObjectMap
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, Patch
from ce_core.images import list_images
from ce_core.output_kinds import DETECTIONS
from ce_core.outputs import claim_fleet_directory, claim_output_directory, claim_output_file
from ce_data.datasets import load_dataset
from ce_detector import BUNDLED_MODEL, Detector, file_detection
from ce_sim import export
from flights import generate_flight_messages, write_bag
from samples import make_model


def run_command(command):
    return call_ce(*command.split())


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(command, expected_error):
    original_tree = read_tree()
    with pytest.raises(InputError, match=expected_error):
        run_command(command)
    assert read_tree() == original_tree


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, detector, airport):
    """A user's files in the working directory. Commands reuse the compiled bundled model."""
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    monkeypatch.chdir(tmp_path)
    for directory in ("flight1", "flight2"):
        for name in ("a.jpg", "b.jpg", "c.jpg"):
            save_image(tmp_path / directory / name, airport.image[:320, :320])
    model = detector.model
    Path("model").symlink_to(BUNDLED_MODEL)
    make_model().save(Path("trained.safetensors"))
    patch = Patch(
        CLASS_PATCH_TYPE,
        model.base_id,
        model.backbone_id,
        {CLASS_ROW_KEY: model.class_weights[2]},
        model.classes[0],
    )
    patch.save(Path("patch.safetensors"))
    Path("notes").write_text("field notes")
    Path("scores.json").write_text('{"team": "a", "score": 3}')
    Path("fleet.yaml").write_text("output: run\nviews: {a: {folder: flight1}}")


FILE_COMMANDS = [
    "detect flight1",
    "export model",
    "import weights flight1",
    "patch apply model patch.safetensors",
    "patch revert model",
    "prune model flight1",
    "teach model flight1",
    "train flight1",
    "train-policy",
]
DIRECTORY_COMMANDS = [
    "adapt model flight1 flight2 --out",
    "demo --out",
    "detect flight1 --draw",
    "generate",
    "paper --out",
    "patch copy fleet.yaml a --out",
    "replay bag --lockstep --out",
    "sim --out",
]


@pytest.fixture
def directory_command(request, monkeypatch, airport):
    if "bag" in request.param:
        write_bag(Path("bag"), generate_flight_messages(airport, duration_seconds=1))
    if request.param.startswith("sim"):  # The output is refused before Gazebo would start.
        monkeypatch.setattr("ce_cli.commands.sim.build_flight_commands", lambda _: {})
    return request.param


@pytest.mark.parametrize("command", FILE_COMMANDS)
def test_file_of_another_kind_is_not_replaced(command):
    targets = ["notes", "scores.json", "flight2/a.jpg"]
    targets += ["patch.safetensors" if command == "train flight1" else "trained.safetensors"]
    for target in targets:
        assert_refused(f"{command} --out {target}", f"{target}: is not .* would be overwritten")


@pytest.mark.parametrize("command", FILE_COMMANDS)
def test_unsupported_file_extension_is_refused(command):
    assert_refused(f"{command} --out new/x.kml", "x.kml: extension .kml is not supported")


@pytest.mark.parametrize("directory_command", DIRECTORY_COMMANDS, indirect=True)
def test_directory_output_refuses_a_file_name_and_a_second_run(directory_command):
    assert_refused(f"{directory_command} x.kml", "x.kml: extension .kml is not supported")
    assert_refused(f"{directory_command} notes", "notes: is not a directory")
    with claim_output_directory(Path("run")):
        assert_refused(f"{directory_command} run", "run: another run is using this directory")


def test_second_run_into_one_file_is_refused():
    with claim_output_file(Path("detections.json"), DETECTIONS):
        assert_refused(
            "detect flight1 --out detections.json", "detections.json: another run is writing"
        )


def test_second_fleet_in_one_directory_is_refused():
    with claim_fleet_directory(Path("run"), ["a/detector"]):
        assert_refused("up fleet.yaml", "run: another run is using .* node a/detector")
        assert_refused("adapt model flight1 flight2 --out run", "run: another run")


def test_draw_does_not_replace_photos():
    assert_refused("detect flight1 --draw flight2 --out detections.json", "a.jpg: is not a drawing")


def test_demo_does_not_rename_a_directory_by_its_layout():
    shutil.copytree("flight1", "survey/learn/north")
    assert_refused("demo --out survey", "survey: is not empty, and holds no earlier run")


def test_prune_does_not_delete_an_input_with_its_scratch_directory():
    shutil.copytree("flight1", "small.pruning/pruning")
    assert_refused("prune model small.pruning/pruning --out small", "is an input")


@pytest.mark.parametrize("name", ["fastdds.xml", "parameters/a.detector.yaml"])
def test_up_does_not_replace_a_users_configuration(name):
    (path := Path("run", name)).parent.mkdir(parents=True)
    path.write_text("user settings")
    result = subprocess.run(
        [CE_EXECUTABLE, "up", "fleet.yaml", "--seconds", "0"], capture_output=True
    )
    assert result.returncode == 1 and f"{name}: is not a generated" in result.stderr.decode()
    assert path.read_text() == "user settings"


def test_patch_commands_replace_their_own_result_but_not_the_base_model(detector):
    shutil.copy(BUNDLED_MODEL, "original")
    assert_refused("patch apply model patch.safetensors --out original", "is not a patched copy")
    for _ in range(2):
        assert run_command("patch apply model patch.safetensors --out patched") == 0
    shutil.copy("patched", "reverted")
    for _ in range(2):
        assert run_command("patch revert patched --out reverted") == 0
    assert len(Model.load(Path("patched")).patches) == 1
    assert Model.load(Path("reverted")).identity == detector.model.identity


def test_adapt_keeps_earlier_models_and_reports(detector):
    Path("run/patches").mkdir(parents=True)
    shutil.copy("trained.safetensors", "run/flight1.safetensors")
    Path("run/report.html").write_text("earlier")
    assert run_command("adapt model flight1 flight2 --out run --rounds 1") == 0
    assert Model.load(Path("run/flight1.1.safetensors")).identity == make_model().identity
    assert Model.load(Path("run/flight1.safetensors")).identity == detector.model.identity
    assert Path("run/report.1.html").read_text() == "earlier" and Path("run/patches.1").is_dir()


def test_flight_report_keeps_the_earlier_report():
    ObjectMap((), (), {"a": np.zeros((2, 3))}).save(Path("run"))
    for title in ("first flight", "second flight"):
        write_flight_report(Path("run"), title)
    assert "first flight" in Path("run/report.1.html").read_text()
    assert "second flight" in Path("run/report.html").read_text()


def interrupt_call(monkeypatch, module, name, call_number, signal_number):
    """Send this process a signal after call `call_number` of the function and all later calls."""
    function, calls = getattr(module, name), []

    def call_and_signal(*arguments):
        result = function(*arguments)
        calls.append(arguments)
        if len(calls) >= call_number:
            os.kill(os.getpid(), signal_number)
        return result

    monkeypatch.setattr(module, name, call_and_signal)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_detect_keeps_finished_images_and_the_earlier_result(
    monkeypatch, signal_number
):
    assert run_command("detect flight1 --out detections.json") == 0
    complete = json.loads(Path("detections.json").read_text())
    interrupt_call(monkeypatch, file_detection, "read_image", 3, signal_number)
    interrupt_call(monkeypatch, file_detection, "create_coco_document", 1, signal_number)
    assert run_command("detect flight1 --out detections.json --draw drawn") == 130
    partial = json.loads(Path("detections.json").read_text())
    expected = [annotation for annotation in complete["annotations"] if annotation["image_id"] <= 2]
    assert partial["images"] == complete["images"][:2] and partial["annotations"] == expected != []
    assert json.loads(Path("detections.1.json").read_text()) == complete
    assert len(list_images(Path("drawn"))) == 2


@pytest.mark.parametrize(("function", "count"), [("encode_image", 2), ("write_atomically", 3)])
def test_interrupted_generate_leaves_a_complete_data_set(monkeypatch, capsys, function, count):
    interrupt_call(monkeypatch, export, function, 3, signal.SIGINT)
    assert run_command("generate data --scenes 9 --size 320") == 130
    samples = load_dataset(Path("data")).samples
    assert [sample.path.name for sample in samples] == [
        path.name for path in list_images(Path("data"))
    ]
    assert len(samples) == count and any(len(sample.boxes) for sample in samples)
    assert f"wrote {count} of 9 scenes" in capsys.readouterr().err

"""Commands on corrupt files, on outputs that collide with inputs, and on unusual names."""

import base64
import json
import os
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from openpyxl import load_workbook
from PIL import Image
from rclpy.serialization import serialize_message
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from builders import call_ce, save_image
from ce_console.flight_report import write_flight_report
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.object_map import MapObject, ObjectMap
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, Patch
from ce_core.formats.tensor_file import write_tensors
from ce_core.protocols import PatchReport
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_detector import BUNDLED_MODEL, Detector
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.patching.store import PatchStore
from ce_policy.run_log import RunLog
from ce_ros.images import to_image_message
from ce_ros.messages import make_header

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
SERIALISED_FRAME = serialize_message(
    to_image_message(np.zeros((8, 8, 3), np.uint8), make_header(1, "camera"))
)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch, detector, airport):
    """Three labelled images in the working directory. Commands reuse the loaded bundled model."""
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    monkeypatch.chdir(tmp_path)
    names, directory = ["a.jpg", "b.jpg", "c.jpg"], tmp_path / "data"
    for name in names:
        save_image(directory / name, airport.image)
    images = [CocoImage(name, 640, 640, airport.boxes, airport.labels) for name in names]
    (directory / "labels.json").write_text(
        json.dumps(create_coco_document(detector.classes, images))
    )
    return directory


def write_bag(path, frames, storage=StoragePlugin.MCAP):
    with Writer(path, version=8, storage_plugin=storage) as writer:
        topic = writer.add_connection("/camera/image", "sensor_msgs/msg/Image", typestore=TYPESTORE)
        for time_ns, frame in enumerate(frames, 1):
            writer.write(topic, time_ns, frame)
    return next(file for file in path.iterdir() if file.name != "metadata.yaml")


@pytest.mark.parametrize(
    "command",
    [
        "train data --out data/labels.json",
        "train data/labels.json --out data/a.jpg",
        "train link --val data --out link/labels.json",
        "teach model data --out data/labels.json",
        "teach model data --out model",
        "import weights data --out data/a.jpg",
        "export model --out model",
        "patch revert model --out model",
        "detect data --out data/labels.json",
        "detect data --out data/a.txt",
        "detect data --out data/a.jpg",
        "detect data --draw link",
        "detect linked.jpg --draw .",
        "detect data/a.jpg --model out/a.jpg --draw out",
        "adapt out/patches/model data other --out out",
        "adapt model data out/patches/link --out out",
        "adapt model out second --out out",
        "generate data",
        "replay bag --lockstep --out bag",
        "replay bag --lockstep --fleet run/fleet.yaml --out run",
    ],
)
def test_no_command_overwrites_or_moves_its_input(dataset_directory, tmp_path, command):
    for name in ("out/patches", "second/patches", "run"):
        (tmp_path / name).mkdir(parents=True)
        shutil.copy(dataset_directory / "a.jpg", tmp_path / name)
    for name in ("link", "other", "out/patches/link"):
        (tmp_path / name).symlink_to(dataset_directory)
    (tmp_path / "linked.jpg").symlink_to(dataset_directory / "a.jpg")
    for name in ("model", "out/patches/model", "out/a.jpg"):
        (tmp_path / name).symlink_to(BUNDLED_MODEL)
    (dataset_directory / "a.txt").write_text("0 .5 .5 .1 .1")
    (tmp_path / "run/.cloud_edge_run").touch()
    (tmp_path / "run/fleet.yaml").write_text("views: {a: {topic: /camera/image}}")
    if "bag" in command:
        write_bag(tmp_path / "bag", [SERIALISED_FRAME])
    original_files = read_files(tmp_path)
    with pytest.raises(InputError, match=r"overwrit|is an input|not empty"):
        call_ce(*command.split())
    assert read_files(tmp_path) == original_files


def test_detect_replaces_own_results_and_draws_each_image(dataset_directory):
    for name in ("a.png", "a.png.jpg"):
        save_image(dataset_directory.parent / "blank" / name, np.zeros((8, 8, 3), np.uint8))
    for inputs in ("blank", "data/a.jpg", "blank"):
        assert call_ce("detect", inputs, "--out", "detections.json", "--draw", "drawn") == 0
    assert len(list((dataset_directory.parent / "drawn").iterdir())) == 3


@pytest.mark.parametrize("length", [5, 5000], ids=["header", "pixels"])
@pytest.mark.parametrize("command", ["detect", "eval model", "eval model --ignore-type"])
def test_corrupt_image_is_reported_and_skipped_with_exit_status_1(
    dataset_directory, capsys, command, length
):
    (dataset_directory.parent / "model").symlink_to(BUNDLED_MODEL)
    os.truncate(dataset_directory / "a.jpg", length)
    assert call_ce(*command.split(), "data", "--json") == 1
    stdout, stderr = capsys.readouterr()
    images = json.loads(stdout)["images"]
    assert (len(images) if command == "detect" else images) == 2
    assert stderr.count("\n") == 1 and "a.jpg" in stderr


def test_inspect_counts_only_readable_images(dataset_directory, capsys):
    os.truncate(dataset_directory / "a.jpg", 5)
    assert call_ce("inspect", "data", "--json") == 1
    assert json.loads(capsys.readouterr().out)["images"] == 2


def test_classifier_training_and_evaluation_skip_corrupt_image(stripes, tmp_path, capsys):
    directory, model = tmp_path / "data", tmp_path / "model"
    for name in ("across", "down"):
        for number in range(3):
            (directory / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(stripes / "test" / name / f"{number}.png", directory / name)
    os.truncate(directory / "down/0.png", 99)
    assert call_ce("train", directory, "--out", model, "--arch", "alexnet", "--steps", 1) == 1
    assert call_ce("eval", model, directory, "--json", "--device", "reference") == 1
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["images"] == 5


def test_drawing_failure_keeps_detections_and_continues(dataset_directory, capsys):
    save_image(dataset_directory / "0.png", np.zeros((1, 66_000, 3), np.uint8))
    arguments = "data/0.png", "data/a.jpg", "--draw", "drawn", "--json"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Detector.load(), "scale", 0.01)
        assert call_ce("detect", *arguments) == 1
    stdout, stderr = capsys.readouterr()
    assert len(json.loads(stdout)["images"]) == 2 and "0.png" in stderr
    assert os.listdir("drawn") == ["a.jpg"]  # noqa: PTH208


def test_tiff_with_non_utf8_name_is_read(dataset_directory, airport, capsys):
    Image.fromarray(airport.image).save(path := dataset_directory / os.fsdecode(b"\xbb\xfa.tif"))
    assert call_ce("detect", path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["annotations"]


@pytest.mark.parametrize("kind", ["detector", "classifier", "patch"])
@pytest.mark.parametrize("description", [{}, {"spec": {"stages": 3}, "patches": []}, []])
def test_invalid_description_is_rejected_despite_valid_checksum(tmp_path, kind, description):
    write_tensors(tmp_path / "file", kind, description, {"w": np.ones(1)})
    with pytest.raises(InputError, match=f"file: not a valid {kind} file"):
        call_ce("inspect", tmp_path / "file")


def test_missing_or_misshapen_tensor_is_named_in_error(detector):
    spec, tensors, name = detector.model.spec, dict(detector.model.tensors), "refine.weight"
    with pytest.raises(InputError, match=f"'{name}' has shape"):
        FasterRCNN.from_tensors(spec, tensors | {name: tensors.pop(name).ravel()})
    with pytest.raises(InputError, match=f"lacks the tensor '{name}'"):
        FasterRCNN.from_tensors(spec, tensors)


@pytest.mark.parametrize("storage", [StoragePlugin.MCAP, StoragePlugin.SQLITE3])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.6, 0.9999])
def test_truncated_bag_gives_one_line_error(tmp_path, storage, fraction):
    file = write_bag(tmp_path / "bag", [SERIALISED_FRAME] * 300, storage)
    os.truncate(file, int(fraction * file.stat().st_size))
    for path in (file, file.parent):
        with pytest.raises(InputError, match=rf"\A{path}: not a readable ROS 2 bag: .+\Z"):
            call_ce("replay", path, "--lockstep", "--out", tmp_path / "out")


def test_replay_skips_corrupt_first_frame_and_fails(dataset_directory, capsys):
    write_bag(
        dataset_directory.parent / "полёт 1",
        [SERIALISED_FRAME[:60], SERIALISED_FRAME, SERIALISED_FRAME],
        StoragePlugin.SQLITE3,
    )
    with pytest.raises(InputError, match="1 of its frames could not be used"):
        call_ce("replay", "полёт 1", "--lockstep", "--json", "--out", "out")
    assert json.loads(capsys.readouterr().out)["frames"] == {"camera": {"in_bag": 3, "answered": 2}}


SPECIAL_NAMES = [
    '=HYPERLINK("x")',
    '"><script>x</script>',
    "$\\frac{$",
    "../../up",
    "\a\udcff\uffff",
]


def test_names_are_escaped_in_workbook_and_report(tmp_path):
    run_log, objects = RunLog(), []
    for name in SPECIAL_NAMES:
        run_log.record_round(1, 8, {name: 0.5})
        run_log.record_report(1, PatchReport(name, 1, "class", name, True, name, patch="1"))
        objects.append(MapObject(1, name, 0.9, (1, 2), (3, 4), (0, 0), 1, 2, (name,), 5))
    run_log.save(tmp_path / "result.xlsx")
    ObjectMap((), tuple(objects), dict.fromkeys(SPECIAL_NAMES, np.zeros((2, 3)))).save(tmp_path)
    write_flight_report(tmp_path, SPECIAL_NAMES[1])

    views = load_workbook(tmp_path / "result.xlsx")["agreement"]["C"][1:]
    assert [cell.value for cell in views] == [*SPECIAL_NAMES[:-1], "\ufffd" * 3]
    assert {cell.data_type for cell in views} == {"s"}
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    drawings = re.findall(r'svg\+xml;base64,([^"]+)', page)
    texts = [
        "".join(ElementTree.fromstring(base64.b64decode(drawing)).itertext())
        for drawing in drawings
    ]
    assert len(texts) == 3 and all(name in text for text in texts for name in SPECIAL_NAMES[:-1])


def test_class_name_does_not_affect_patch_path(detector, tmp_path):
    spec = detector.model.spec
    spec = replace(spec, classes=("../../../up", *spec.classes[1:]))
    model = Model.create(spec, detector.model.tensors)
    patch = Patch(
        CLASS_PATCH_TYPE,
        model.base_id,
        model.backbone_id,
        {CLASS_ROW_KEY: model.class_weights[1]},
        spec.classes[0],
    )
    store = PatchStore(tmp_path / "a/b/c", model)
    store.add_patch(patch)
    store.revert_patches([patch.id])
    reverted = tmp_path / "a/b/c" / model.identity / "reverted"
    assert list(read_files(tmp_path)) == [reverted / f"{patch.id}.safetensors"]

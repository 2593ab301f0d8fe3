"""The output rule: kinds recognised by content, rotation and locks."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from builders import make_detections
from ce_core import output_kinds as kinds
from ce_core.config.deployment import NodeSpec
from ce_core.drawing import draw_detections, encode_drawing
from ce_core.errors import InputError
from ce_core.formats.classifier_file import ClassifierModel, ClassifierSpec
from ce_core.formats.model_file import BOX_WEIGHTS_KEY, IMPORTED_ARCHITECTURE, Model
from ce_core.formats.object_map import (
    OBJECTS_FILE_NAME,
    ObjectMap,
    create_feature,
    encode_feature_collection,
)
from ce_core.formats.patch_file import TAUGHT_PATCH_TYPE
from ce_core.formats.tensor_file import write_tensors
from ce_core.images import decode_image, encode_image
from ce_core.outputs import (
    check_output_files,
    claim_empty_directory,
    claim_fleet_directory,
    claim_output_directory,
    claim_output_file,
    claim_run_directory,
    rotate_outputs,
)
from ce_data.datasets.coco import CocoImage, create_coco_document
from samples import BOX, make_class_patch, make_coco_json, make_model

PHOTO = np.full((40, 60, 3), 90, np.uint8)
DETECTIONS = make_detections((BOX, "jet", 0.9))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def encode_onnx(**metadata):
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], []))
    onnx.helper.set_model_props(graph, metadata)
    return graph.SerializeToString()


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    """One file of each kind, plus similar files of other kinds. Most have no file extension."""
    directory, model = tmp_path_factory.mktemp("samples"), make_model()
    model.save(directory / "detector")
    model.save(directory / "pruned_detector", pruned=True)
    model.with_patch(make_class_patch(model)).save(directory / "patched")
    (other := make_model(seed=1)).save(directory / "other_detector")
    other.with_patch(make_class_patch(other)).save(directory / "other_patched")
    spec = replace(model.spec, architecture=IMPORTED_ARCHITECTURE, sides=(800, 1333))
    Model.create(spec, model.tensors | {BOX_WEIGHTS_KEY: np.zeros((2, 4, 5))}).save(
        directory / "imported"
    )
    classifier = ClassifierModel(ClassifierSpec("alexnet", ("a",), 8), {"output.bias": np.ones(1)})
    classifier.save(directory / "classifier")
    classifier.save(directory / "pruned_classifier", pruned=True)
    make_class_patch(model).save(directory / "class_patch")
    replace(make_class_patch(model), patch_type=TAUGHT_PATCH_TYPE).save(directory / "taught_patch")
    write_tensors(directory / "policy", "policy", {"updates": 1}, {"w": np.ones(1)})
    write_tensors(directory / "checkpoint", "checkpoint", {"step": 1}, {"w": np.ones(1)})
    ObjectMap((47, 8), (), {}).save(directory)
    NodeSpec("fusion", "fusion", "", {}).write_parameters(directory).rename(directory / "params")

    image = CocoImage("a.png", 100, 50, np.array([BOX, BOX]), np.zeros(2), np.ones(2))
    detections = json.dumps(create_coco_document(["jet"], [image]))
    properties = {"class": "jet", "score": 0.9, "image": "a.tif", "pixels": BOX}
    contents = {
        "detections": detections.encode(),
        "geojson_detections": encode_feature_collection([create_feature(None, properties)]),
        "corrected_detections": detections.replace(', "score": 1.0', "", 1).encode(),
        "annotated_geojson": encode_feature_collection(
            [create_feature(None, properties | {"checked": True})]
        ),
        "truncated_detections": detections[:-9].encode(),
        "labels": json.dumps(json.loads(make_coco_json("a.png"))).encode(),
        "foreign_detections": make_coco_json("a.png", score=0.5).encode(),
        "scores": b'{"team": "a", "score": 3}',
        "drawing": encode_drawing(PHOTO, DETECTIONS),
        "photo": encode_image(PHOTO, ".jpg"),
        "onnx": encode_onnx(classes="[]", identity="0"),
        "foreign_onnx": encode_onnx(author="user"),
        "foreign_params": b"/**:\n  ros__parameters: {}\n",
        "truncated_detector": (directory / "detector").read_bytes()[:-9],
        "text": b"notes",
    }
    for name, data in contents.items():
        (directory / name).write_bytes(data)
    return directory


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (kinds.TRAINED_DETECTOR, ["detector", "other_detector"]),
        (kinds.TRAINED_CLASSIFIER, ["classifier"]),
        (kinds.IMPORTED_MODEL, ["imported"]),
        (kinds.PRUNED_MODEL, ["pruned_classifier", "pruned_detector"]),
        (kinds.TAUGHT_PATCH, ["taught_patch"]),
        (kinds.PATCH, ["class_patch", "taught_patch"]),
        (kinds.POLICY, ["policy"]),
        (kinds.ONNX_EXPORT, ["onnx"]),
        (kinds.DETECTIONS, ["detections", "geojson_detections"]),
        (kinds.DRAWING, ["drawing"]),
        (kinds.NODE_PARAMETERS, ["params"]),
        (kinds.TRANSPORT_PROFILE, []),
        (
            kinds.create_patched_model_kind(
                make_model().with_patch(make_class_patch(make_model(), value=2))
            ),
            ["patched"],
        ),
        (kinds.create_patched_model_kind(make_model()), ["detector", "patched", "pruned_detector"]),
    ],
    ids=lambda value: getattr(value, "description", ""),
)
def test_kind_replaces_only_its_own_files(sample_directory, kind, expected):
    replaceable = []
    for path in sorted(sample_directory.iterdir()):
        try:
            check_output_files([path], kind)
            replaceable.append(path.name)
        except InputError as error:
            assert str(error).startswith(f"{path}: is not {kind.description}")
    assert replaceable == expected


def test_drawing_marker_leaves_pixels_unchanged():
    marked, plain = (
        encode_drawing(PHOTO, DETECTIONS),
        encode_image(draw_detections(PHOTO, DETECTIONS), ".jpg"),
    )
    assert np.array_equal(decode_image(marked, "marked"), decode_image(plain, "plain"))


def test_parameter_file_with_long_node_path_is_replaceable(tmp_path):
    spec = NodeSpec("detector", "detector", "v" * 200, {})
    container = NodeSpec("detectors", "detectors", "w" * 200, {}, composed_nodes=(spec,))
    assert container.write_parameters(tmp_path) == container.write_parameters(tmp_path)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_input_of_the_same_kind_is_rejected_through_a_link(tmp_path, create_link):
    make_model().save(model_path := tmp_path / "model")
    create_link(model_path, tmp_path / "link")
    with pytest.raises(InputError, match="link: is an input"):
        check_output_files([tmp_path / "link"], kinds.TRAINED_DETECTOR, [None, model_path])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pipe", "pipe: is not a regular file"),
        ("directory", "directory: is a directory"),
        ("empty/a/b.json", "empty: is not a directory"),
        ("new/a.kml", r"a.kml: extension .kml is not supported; use .json or .geojson"),
    ],
)
def test_unusable_path_is_rejected_without_side_effects(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "directory").mkdir()
    (tmp_path / "empty").touch()
    check_output_files([tmp_path / "empty", tmp_path / "A.JSON"], kinds.DETECTIONS)
    with (
        pytest.raises(InputError, match=cause),
        claim_output_file(tmp_path / name, kinds.DETECTIONS),
    ):
        pass
    assert list_names(tmp_path) == ["directory", "empty", "pipe"]


def test_rotation_uses_one_number_that_no_output_has(tmp_path):
    for name in ("a.model", OBJECTS_FILE_NAME, "objects.2.geojson"):
        (tmp_path / name).write_text(name)
    (tmp_path / "run.v1").mkdir()
    rotate_outputs(
        [tmp_path / name for name in ("a.model", "a.1.model", OBJECTS_FILE_NAME, "run.v1")]
    )
    expected = ["a.3.model", "objects.2.geojson", "objects.3.geojson", "run.v1.3"]
    assert list_names(tmp_path) == expected
    assert (tmp_path / "objects.3.geojson").read_text() == OBJECTS_FILE_NAME


def test_earlier_run_is_renamed_and_only_the_new_directory_stays_locked(tmp_path):
    messages, earlier_run = [], tmp_path / "run.1"
    with claim_run_directory(tmp_path / "run", (), messages.append):
        assert messages == []
        (tmp_path / "run/result").write_text("first")
    with (
        claim_run_directory(tmp_path / "run", (), messages.append),
        claim_output_directory(earlier_run),
    ):
        assert messages == [f"the earlier run is now in {earlier_run}"]
        assert (earlier_run / "result").read_text() == "first"
        assert not (tmp_path / "run/result").exists()
        with pytest.raises(InputError, match="another run"), claim_run_directory(tmp_path / "run"):
            pass
    assert list_names(tmp_path) == ["run", "run.1"]


def test_run_directory_is_not_renamed_if_foreign_or_in_use(tmp_path, monkeypatch):
    with claim_run_directory(run := tmp_path / "run"):
        (run / "model").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="holds no earlier run"), claim_run_directory(tmp_path):
        pass
    with pytest.raises(InputError, match="is an input"), claim_run_directory(run, [run / "model"]):
        pass
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="working directory"), claim_run_directory(Path()):
        pass
    assert list_names(tmp_path) == ["run"]


def test_fleet_directory_is_shared_between_different_nodes_only(tmp_path):
    with claim_fleet_directory(tmp_path, ["fusion"]), claim_fleet_directory(tmp_path, ["a/uav"]):
        with (
            pytest.raises(InputError, match="for node a/uav"),
            claim_fleet_directory(tmp_path, ["b/uav", "a/uav"]),
        ):
            pass
        with pytest.raises(InputError, match="another run"), claim_empty_directory(tmp_path):
            pass
    assert list_names(tmp_path) == []


@pytest.mark.parametrize(
    "claim",
    [
        lambda directory: claim_output_directory(directory / "run"),
        lambda directory: claim_output_file(directory / "a.json", kinds.DETECTIONS),
    ],
    ids=["directory", "file"],
)
def test_lock_is_released_by_sigkill(tmp_path, claim):
    program = (
        "from pathlib import Path; from ce_core import output_kinds as k, outputs as o\n"
        "with o.claim_output_directory(Path('run')), "
        "o.claim_output_file(Path('a.json'), k.DETECTIONS): input('locked\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as lock_holder:
        assert lock_holder.stdout.readline() == b"locked\n"
        with pytest.raises(InputError, match="another run"), claim(tmp_path):
            pass
        lock_holder.kill()
    with claim(tmp_path):
        assert lock_holder.returncode == -9

"""Files written by the first release still open, and give the outputs that its code gave."""

import json
import lzma
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from builders import run_ce
from ce_classifier.classifier import Classifier
from ce_core.config.fleet import load_fleet
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_core.formats.patch_file import Patch
from ce_core.formats.tensor_file import read_tensors
from ce_core.geometry.boxes import compute_iou
from ce_core.images import read_image
from ce_detector import Detector
from ce_policy.action_space import ACTIONS
from ce_policy.dqn import DQN
from ce_policy.run_log import RunLog
from ce_policy.state import STATE_SIZE
from ce_pruning.state import PruningState

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
IMAGE = read_image(FIXTURES / "scene" / "0000001.jpg")
AIRCRAFT_COUNT = 6
DEGRADED_IMAGES = {
    "statistics_patch": IMAGE // 3 + 150,
    "sensor_patch": 255 - IMAGE,
    "patched": 255 - IMAGE,
}
MODEL_NAMES = "detector", "patched", "imported"
PATCH_NAMES = "statistics_patch", "sensor_patch", "class_patch", "taught_patch"


def load_model(name):
    if name in PATCH_NAMES:
        return load_model("detector").with_patch(Patch.load(FIXTURES / f"{name}.safetensors"))
    return Model.load(FIXTURES / f"{name}.safetensors")


def detect_objects(model, name, device):
    detections = Detector(model, device=device)(DEGRADED_IMAGES.get(name, IMAGE))
    return {"boxes": detections.boxes, "scores": detections.scores, "names": detections.names}


def match_detections(actual, expected, *, min_iou, score_tolerance):
    """(actual, expected) mask of the pairs that have the same class, box and score."""
    boxes, scores, names = (
        (np.array(actual[key]), np.array(expected[key])) for key in ("boxes", "scores", "names")
    )
    return (
        (compute_iou(boxes[0][:, None], boxes[1]) >= min_iou)
        & (abs(scores[0][:, None] - scores[1]) <= score_tolerance)
        & (names[0][:, None] == names[1])
    )


@pytest.mark.parametrize("name", MODEL_NAMES + PATCH_NAMES)
def test_float32_detections_and_identity_are_unchanged(name):
    model, expected = load_model(name), EXPECTED[name]["reference"]
    assert model.identity == EXPECTED[name]["identity"]
    assert max(expected["scores"]) > 0.5
    actual = detect_objects(model, name, "reference")
    is_match = match_detections(actual, expected, min_iou=0.999, score_tolerance=2e-4)
    assert is_match.any(0).all() and is_match.any(1).all()
    if name in PATCH_NAMES:
        unpatched = Detector(load_model("detector"), device="reference")
        scores = unpatched(DEGRADED_IMAGES.get(name, IMAGE)).scores
        assert scores.tolist() != pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_int8_detections_are_unchanged(name):
    """Kernels with and without VNNI round differently. The tolerances cover the whole
    quantisation error, so the stored float32 detections must meet them too. Rounding changes which
    duplicate boxes survive non-maximum suppression, so the weaker detections are only counted."""
    expected = EXPECTED[name]["cpu"]
    expected_count = (np.array(expected["scores"]) > 0.5).sum()
    for actual in EXPECTED[name]["reference"], detect_objects(load_model(name), name, "cpu"):
        is_match = match_detections(actual, expected, min_iou=0.7, score_tolerance=0.05)
        assert is_match[:, :AIRCRAFT_COUNT].any(0).all()
        confident_count = (np.array(actual["scores"]) > 0.5).sum()
        assert confident_count == pytest.approx(expected_count, abs=2, rel=0.25)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_classifier_predictions_are_unchanged(device):
    classifier = Classifier.load(FIXTURES / "classifier.safetensors", device=device)
    quadrants = [part for half in np.vsplit(IMAGE, 2) for part in np.hsplit(half, 2)]
    assert classifier.model.identity == EXPECTED["classifier"]["identity"]
    assert list(map(classifier, quadrants)) == EXPECTED["classifier"][device] == [0, 1, 2, 3]


def test_policy_action_values_are_unchanged():
    dqn, expected = DQN(STATE_SIZE, len(ACTIONS), seed=1), EXPECTED["policy"]
    dqn.load(FIXTURES / "policy.safetensors")
    assert dqn.compute_q_values(expected["state"]) == pytest.approx(expected["values"], abs=1e-5)
    assert dqn.update_count == expected["updates"] > 0


def test_training_resumes_from_the_checkpoint(tmp_path):
    model_path, checkpoint_path = tmp_path / "model", tmp_path / "model.checkpoint"
    checkpoint_path.write_bytes(lzma.decompress((FIXTURES / "checkpoint.xz").read_bytes()))
    rows_before = read_tensors(checkpoint_path, "checkpoint")[1][
        f"network.network.{CLASS_WEIGHTS_KEY}"
    ]
    result = run_ce(
        "train", FIXTURES / "scene", "--out", model_path, "--arch", "fast", "--steps", 3
    )
    assert f"{checkpoint_path}, at 67%" in result.stderr and not checkpoint_path.exists()
    assert 0 < abs(Model.load(model_path).class_weights - rows_before).max() < 0.005


def test_pruning_checkpoint_opens():
    state = PruningState.load(FIXTURES / "pruning_checkpoint.safetensors")
    expected = EXPECTED["pruning_checkpoint"]
    assert state.record.model_dump(include=set(expected["record"])) == expected["record"]
    assert state.current.identity == expected["identity"]
    assert state.current.plan.sum() == expected["channel_count"] < state.best.plan.sum()


def test_result_workbook_opens():
    run_log = RunLog.load(FIXTURES / "result.xlsx")
    for sheet, expected_rows in EXPECTED["result"].items():
        for row, expected in zip(getattr(run_log, sheet), expected_rows, strict=True):
            assert {column: getattr(row, column) for column in expected} == expected


def test_map_opens():
    object_map = ObjectMap.load(FIXTURES / OBJECTS_FILE_NAME)
    # expected.json has the attribute names of the first release.
    new_names = {"name": "class_name", "sightings": "detection_count", "seen": "last_seen_seconds"}
    expected = {new_names.get(name, name): value for name, value in EXPECTED["map"].items()}
    assert json.loads(json.dumps(list(map(asdict, object_map.objects)))) == [expected]
    assert object_map.origin == (-33.9, 151.2)
    assert object_map.paths["a"].tolist() == [[0, 0, 90], [5, 1, 90.5]]


def test_fleet_file_opens():
    views = load_fleet(FIXTURES / "fleet.yaml").views
    actual = {
        name: view.model_dump(mode="json", exclude_unset=True) for name, view in views.items()
    }
    assert actual == EXPECTED["fleet"]

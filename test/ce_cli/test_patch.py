"""`ce teach` and `ce patch`, on model files and on a running fleet."""

import json
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from cloud_edge.srv import ApplyPatch
from vision_msgs.msg import Detection2DArray

from builders import CE_EXECUTABLE, call_ce, run_ce, save_image
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import COLOUR_MATRIX_KEY, STATISTICS_PATCH_TYPE, Patch
from ce_core.images import read_image
from ce_detector import BUNDLED_MODEL
from ce_sim.export import write_airports

pytestmark = pytest.mark.nodes


@pytest.fixture(scope="module")
def teaching_directory(detector, airports, tmp_path_factory):
    """The data sets `train` and `test`, and a `patch` that adds the class helicopter."""
    directory = tmp_path_factory.mktemp("teach")
    write_airports(directory / "train", range(2_000_400, 2_000_405), 640, helicopter_count=2)
    write_airports(directory / "test", range(2_000_410, 2_000_430), 640, helicopter_count=1)
    options = "--out", directory / "patch", "--keep", airports, "--steps", 400
    assert call_ce("teach", BUNDLED_MODEL, directory / "train", *options) == 0
    return directory


def evaluate_ap50(model_path, dataset_path, capsys):
    capsys.readouterr()
    assert call_ce("eval", model_path, dataset_path, "--json") == 0
    classes = json.loads(capsys.readouterr().out)["classes"]
    return {name: metrics["ap50"] for name, metrics in classes.items() if metrics["objects"]}


def list_patch_types(target):
    listings = json.loads(run_ce("patch", "list", target, "--json").stdout)
    return {
        name: [patch["remedy"] for patch in listing["patches"]]
        for name, listing in listings.items()
    }


def test_ten_boxes_add_a_class_and_old_classes_keep_their_ap50(
    teaching_directory, tmp_path, capsys
):
    patch_path, patched_path = teaching_directory / "patch", tmp_path / "m.safetensors"
    assert call_ce("patch", "apply", BUNDLED_MODEL, patch_path, "--out", patched_path) == 0
    before = evaluate_ap50(BUNDLED_MODEL, teaching_directory / "test", capsys)
    after = evaluate_ap50(patched_path, teaching_directory / "test", capsys)
    assert before.pop("helicopter") == 0 and after.pop("helicopter") > 0.65
    assert np.mean(list(after.values())) >= np.mean(list(before.values())) - 0.005
    assert list_patch_types(patched_path) == {"m.safetensors": ["taught"]}
    options = "--id", Patch.load(patch_path).id, "--out", tmp_path / "reverted"
    assert call_ce("patch", "revert", patched_path, *options) == 0
    assert Model.load(tmp_path / "reverted").identity == Model.load(BUNDLED_MODEL).identity


def test_similar_class_with_few_examples_keeps_its_objects(
    teaching_directory, tmp_path, capsys, caplog
):
    options = "--out", tmp_path / "patch", "--val", teaching_directory / "test", "--steps", 100
    assert call_ce("teach", BUNDLED_MODEL, teaching_directory / "train", *options) == 0
    assert "classifies helicopter as other-airplane" in caplog.text
    old_class_change = float(capsys.readouterr().out.split()[-1])
    assert old_class_change >= -0.5


def test_teach_corrects_an_existing_class(teaching_directory, tmp_path, capsys):
    for split in ("train", "test"):  # Relabel the helicopters as other-airplane.
        document = json.loads((teaching_directory / split / "annotations.json").read_text())
        other_id, helicopter_id = (category["id"] for category in document["categories"][-2:])
        for annotation in document["annotations"]:
            if annotation["category_id"] == helicopter_id:
                annotation["category_id"] = other_id
        (tmp_path / split).mkdir()
        (tmp_path / split / "annotations.json").write_text(json.dumps(document))
        for image in (teaching_directory / split).glob("*.jpg"):
            (tmp_path / split / image.name).symlink_to(image)
    command = (
        "teach",
        BUNDLED_MODEL,
        tmp_path / "train",
        "--out",
        tmp_path / "patch",
        "--steps",
        200,
    )
    with pytest.raises(InputError, match="with --class"):
        call_ce(*command)
    with pytest.raises(InputError, match="has no box of ship"):
        call_ce(*command, "--class", "ship")
    assert call_ce(*command, "--class", "other-airplane", "--val", tmp_path / "test") == 0
    lines = capsys.readouterr().out.splitlines()
    corrected_change, old_class_change = (
        float(line.split()[-1]) for line in lines if "other-airplane" in line
    )
    assert corrected_change > 15 and old_class_change > -1


def test_apply_rejects_overwriting_the_model_and_a_foreign_patch(teaching_directory, tmp_path):
    Patch(STATISTICS_PATCH_TYPE, "0123", "4567", {}).save(tmp_path / "foreign")
    for arguments, expected_error in (
        ([teaching_directory / "patch"], "--out is required"),
        ([teaching_directory / "patch", "--out", BUNDLED_MODEL], "would be overwritten"),
        ([tmp_path / "foreign", "--out", tmp_path / "model"], "fits model 0123"),
    ):
        with pytest.raises(InputError, match=expected_error):
            call_ce("patch", "apply", BUNDLED_MODEL, *arguments)


@contextmanager
def start_fleet(fleet_path, probe):
    results = probe.collect_messages(Detection2DArray, "/b/detections")
    with subprocess.Popen([CE_EXECUTABLE, "up", fleet_path], stdout=subprocess.DEVNULL) as process:
        try:
            probe.wait_until(lambda: results)
            yield results
        finally:
            process.send_signal(signal.SIGINT)


def test_running_fleet_applies_copies_reverts_and_persists_patches(
    teaching_directory, detector, probe, tmp_path
):
    patched_detector = detector.with_model(
        detector.model.with_patch(Patch.load(teaching_directory / "patch"))
    )
    images = map(read_image, sorted((teaching_directory / "test").glob("*.jpg"))[:5])
    best_image = max(images, key=lambda image: patched_detector(image).class_scores[:, -1].max())
    for view in "ab":
        save_image(tmp_path / view / "1.jpg", best_image)
    fleet_path = tmp_path / "fleet.yaml"
    fleet_path.write_text("policy: {enabled: false}\nviews:\n  a: {folder: a}\n  b: {folder: b}\n")
    statistics_patch = Patch(
        STATISTICS_PATCH_TYPE,
        detector.model.base_id,
        detector.model.backbone_id,
        {COLOUR_MATRIX_KEY: np.eye(3, 4)},
    )
    statistics_patch.save(tmp_path / "statistics")
    Patch(STATISTICS_PATCH_TYPE, "0123", "4567", {}).save(tmp_path / "foreign")

    def get_class_names(results):
        return [item.results[0].hypothesis.class_id for item in results[-1].detections]

    with start_fleet(fleet_path, probe) as results:
        assert "helicopter" not in get_class_names(results)
        run_ce("patch", "apply", fleet_path, teaching_directory / "patch")
        probe.wait_until(lambda: "helicopter" in get_class_names(results))
        run_ce("patch", "apply", fleet_path, tmp_path / "statistics", "--view", "a")
        run_ce("patch", "copy", fleet_path, "a", "b", "--out", tmp_path / "saved")
        assert [Patch.load(path).id for path in (tmp_path / "saved").iterdir()] == [
            statistics_patch.id
        ]
        assert statistics_patch.id in run_ce("patch", "revert", fleet_path, "--view", "a").stdout
        assert list_patch_types(fleet_path) == {"a": ["taught"], "b": ["taught", "statistics"]}

        errors = run_ce(
            "patch", "apply", fleet_path, tmp_path / "foreign", expected_status=1
        ).stderr
        assert errors.count("fits model 0123") == 2
        response = probe.call_service(ApplyPatch, "/a/detector/apply_patch", data=b"invalid")
        assert not response.started and response.message.startswith(
            "not a complete safetensors file"
        )
        assert (
            "no patch 'x'"
            in run_ce("patch", "revert", fleet_path, "--id", "x", expected_status=1).stderr
        )
    with start_fleet(fleet_path, probe):
        assert list_patch_types(fleet_path) == {"a": ["taught"], "b": ["taught", "statistics"]}
        run_ce("patch", "copy", fleet_path, "a", "a", "--id", statistics_patch.id)
        assert list_patch_types(fleet_path)["a"] == ["taught", "statistics"]

import json
import shutil
import signal
import subprocess
import sys

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from builders import CE_EXECUTABLE, call_ce, run_ce, save_image
from ce_core.errors import InputError
from ce_core.images import read_image
from ce_detector import BUNDLED_MODEL


def test_eval_matches_pycocotools_on_detect_output(detector, airports, tmp_path):
    scores = json.loads(run_ce("eval", BUNDLED_MODEL, airports, "--json").stdout)
    run_ce("detect", airports, "--out", tmp_path / "detections.json", "--min-score", 0)
    ground_truth, predictions = (
        COCO(airports / "annotations.json"),
        COCO(tmp_path / "detections.json"),
    )
    assert (predictions.imgs, predictions.cats) == (ground_truth.imgs, ground_truth.cats)
    reference = COCOeval(
        ground_truth, ground_truth.loadRes(predictions.dataset["annotations"]), "bbox"
    )
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert scores["map50"] == pytest.approx(reference.stats[1], abs=1e-3)
    assert set(scores["classes"]["A321"]) == {"ap50", "precision", "recall", "objects"}


def test_detect_draws_boxes_and_skips_corrupt_image(detector, airport, tmp_path):
    save_image(tmp_path / "in" / "[red]a.PNG", airport.image)
    (tmp_path / "in" / "broken.jpg").write_bytes(b"\xff\xd8 not an image")
    result = run_ce("detect", tmp_path / "in", "--draw", tmp_path / "out", expected_status=1)
    assert "broken.jpg" in result.stderr and result.stdout.startswith("[red]a.PNG: ")
    assert read_image(tmp_path / "out" / "[red]a.PNG.jpg").shape == airport.image.shape


def test_no_command_overwrites_its_input(detector, airport, airports, tmp_path):
    image = save_image(tmp_path / "a.jpg", airport.image)
    model = shutil.copy(BUNDLED_MODEL, tmp_path / f"{airports.name}.safetensors")
    dataset_copy = shutil.copytree(airports, tmp_path / "other")
    original_bytes = image.read_bytes(), model.read_bytes()
    for arguments in (
        ["detect", image, "--draw", tmp_path],
        ["detect", image, "--out", image],
        ["detect", image, "--model", model, "--out", model],
        ["detect", dataset_copy, "--out", dataset_copy / "annotations.json"],
        ["adapt", model, airports, dataset_copy, "--out", tmp_path],
    ):
        with pytest.raises(InputError, match="overwrit"):
            call_ce(*arguments)
    assert (image.read_bytes(), model.read_bytes()) == original_bytes


def test_inspect_describes_data_sets_and_models(airports):
    data = json.loads(run_ce("inspect", airports, "--json").stdout)
    annotations = json.loads((airports / "annotations.json").read_text())["annotations"]
    assert (data["images"], sum(data["objects"].values())) == (48, len(annotations))
    model = json.loads(run_ce("inspect", BUNDLED_MODEL, "--json").stdout)
    assert (model["format_version"], len(model["classes"]), model["patches"]) == (1, 11, [])


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "missing"],
        ["detect", "missing"],
        ["eval", "missing", "."],
        ["up", "missing"],
        ["adapt", BUNDLED_MODEL, "missing@90", "--out", "unused"],
    ],
)
def test_failure_is_one_line_that_names_the_file(detector, arguments):
    result = run_ce(*arguments, expected_status=1)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and "missing" in result.stderr


def test_invalid_option_error_is_one_line():
    assert run_ce("detect", ".", "--min-score", 2, expected_status=2).stderr.count("\n") == 1


def test_train_resumes_after_interruption_and_converges(airports, tmp_path):
    model, checkpoint = tmp_path / "model.safetensors", tmp_path / "model.safetensors.checkpoint"
    arguments = ["train", airports, "--out", model, "--val", airports, "--steps", 60]
    with subprocess.Popen(
        [CE_EXECUTABLE, *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "step 1," in line)
        process.send_signal(signal.SIGINT)
        assert "run the same command to resume" in process.stderr.read()
    assert process.returncode == 130 and checkpoint.exists() and not model.exists()
    result = run_ce(*arguments)
    assert "resuming from" in result.stderr and not checkpoint.exists()
    assert "mAP50 " in result.stdout
    metrics = json.loads(run_ce("eval", model, airports, "--ignore-type", "--json").stdout)
    assert metrics["map50"] > 0.3


def test_library_output_does_not_reach_stdout():
    code = "import atexit, os, ce_cli.main as m; atexit.register(os.write, 1, b'noise'); m.main()"
    command = [sys.executable, "-c", code, "inspect", BUNDLED_MODEL, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(result.stdout)["kind"] == "detector" and result.stderr == "noise"


def test_minutes_option_ends_training(airports, tmp_path):
    run_ce("train", airports, "--out", tmp_path / "model", "--minutes", 0.2)
    assert json.loads(run_ce("inspect", tmp_path / "model", "--json").stdout)["kind"] == "detector"

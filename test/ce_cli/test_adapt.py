import json
from types import SimpleNamespace

import numpy as np
import pytest

from builders import run_ce, save_image
from ce_core.formats.model_file import Model
from ce_core.images import read_image
from ce_data.datasets import load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector import BUNDLED_MODEL, Detector
from ce_policy.run_log import RunLog
from ce_sim.faults import add_haze

# Contains characters that spreadsheets, HTML and Matplotlib would interpret.
HAZY_VIEW = "=<b>hazy $x$"


@pytest.fixture(scope="module")
def adapt_arguments(airports, tmp_path_factory):
    """The command, the model, and four rotated views of which the last is hazy."""
    directory = tmp_path_factory.mktemp("views")
    for path in sorted(airports.glob("*.jpg"))[:16]:
        image = read_image(path)[:600]
        for quarter_turns, view in enumerate(["a", "b", "c", HAZY_VIEW]):
            view_image = add_haze(image, 0.85) if view == HAZY_VIEW else image
            save_image(directory / view / path.name, np.rot90(view_image, quarter_turns))
    views = [f"{directory}/{name}" for name in ("a", "b@90", "c@180", f"{HAZY_VIEW}@270")]
    return ["adapt", BUNDLED_MODEL, *views, "--json"]


@pytest.fixture(scope="module")
def first_run(adapt_arguments, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("adapt") / "out"
    arguments = [*adapt_arguments, "--out", output_directory, "--rounds", 2]
    summary = json.loads(run_ce(*arguments).stdout)
    return SimpleNamespace(directory=output_directory, arguments=arguments, summary=summary)


def test_only_the_hazy_view_is_patched_and_its_map50_improves(first_run, detector, airports):
    patched_views = [view for view, patches in first_run.summary["patches"].items() if patches]
    assert patched_views == [HAZY_VIEW]
    assert Model.load(first_run.directory / "b.safetensors").identity == detector.model.identity
    test_samples = load_dataset(airports).samples[30:]
    images = [add_haze(read_image(sample.path), 0.85) for sample in test_samples]
    map50_before, map50_after = (
        evaluate_detections([model(image) for image in images], test_samples, model.classes).map50
        for model in (detector, Detector.load(first_run.directory / f"{HAZY_VIEW}.safetensors"))
    )
    assert map50_after > map50_before + 0.05


def test_every_patch_is_stored_and_logged(first_run):
    reports = RunLog.load(first_run.directory / "result.xlsx").patches
    logged_ids = [
        patch_id for report in reports if report.accepted for patch_id in report.patch.split(", ")
    ]
    model = Model.load(first_run.directory / f"{HAZY_VIEW}.safetensors")
    applied_ids = [patch.id for patch in model.patches]
    assert logged_ids[-len(applied_ids) :] == applied_ids
    patch_paths = sorted((first_run.directory / "patches" / HAZY_VIEW).glob("*/*.safetensors"))
    assert len(patch_paths) == len(logged_ids)
    assert json.loads(run_ce("inspect", patch_paths[0], "--json").stdout)["id"] == logged_ids[0]


def test_view_names_are_escaped_in_the_report(first_run):
    html = (first_run.directory / "report.html").read_text()
    assert "=&lt;b&gt;hazy $x$" in html and HAZY_VIEW not in html


def test_second_run_is_identical_and_renames_earlier_results(first_run):
    model_path = first_run.directory / f"{HAZY_VIEW}.safetensors"
    expected_identity = Model.load(model_path).identity
    run_ce(*first_run.arguments)
    assert Model.load(model_path).identity == expected_identity
    assert (first_run.directory / "result.1.xlsx").exists()
    assert (first_run.directory / "patches.1").is_dir()


def test_paper_preset_applies_class_patches_to_all_views_without_validation(
    adapt_arguments, tmp_path
):
    result = run_ce(*adapt_arguments, "--out", tmp_path, "--preset", "paper", "--rounds", 4)
    patches = json.loads(result.stdout)["patches"]
    assert all(names and names[0].startswith("class ") for names in patches.values())
    assert all(report.accepted for report in RunLog.load(tmp_path / "result.xlsx").patches)


def test_invalid_guard_is_rejected_before_results_are_renamed(first_run):
    expected_paths = sorted(first_run.directory.iterdir())
    for guard, expected_error in (
        ("unknown_view=x", "expected VIEW=DATA"),
        (f"{HAZY_VIEW}=missing_data", "missing_data"),
    ):
        result = run_ce(*first_run.arguments, "--guard", guard, expected_status=1)
        assert expected_error in result.stderr
    assert sorted(first_run.directory.iterdir()) == expected_paths

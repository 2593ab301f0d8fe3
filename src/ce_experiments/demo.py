"""The stages of `ce demo`: repair two views, roll back after a fault ends, add a new class."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ce_console.report import TeachingSummary, write_report
from ce_console.scene_images import render_report_image
from ce_core.errors import InputError
from ce_core.files import REPORT_FILE_NAME, RUN_LOG_FILE_NAME
from ce_core.formats.patch_file import Patch
from ce_core.images import read_image
from ce_core.keys import load_key
from ce_data.datasets import Dataset, load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector import BUNDLED_MODEL, Detector
from ce_detector.patching.trainer_process import WorkerProcess
from ce_detector.training.teaching import train_specialist
from ce_experiments.live_experiment import FaultFunction, LiveExperiment, compute_true_scores
from ce_experiments.progress import ProgressCallbacks
from ce_experiments.repair_monitor import RepairMonitor
from ce_experiments.rotated_views import ROTATED_VIEWS
from ce_fleet.supervisor.node_states import get_patch_state
from ce_fleet.supervisor.remote_view import RemoteView
from ce_policy.rounds import SCENES_PER_ROUND
from ce_policy.run_log import GroundTruthScore, RunLog
from ce_ros.isolation import isolate_domain
from ce_sim import faults
from ce_sim.export import write_airports
from ce_sim.helicopter import HELICOPTER_CLASS

_FIRST_SEED = 1_000_000  # Disjoint from the training seeds of the bundled model and policy.
# An overloaded view samples the looping scenes at a fixed interval. With a loop of 44 at 5 Hz, its
# first 32 samples are distinct scenes at every interval up to 4 s; with 64, as few as 15 are.
_TRAINING_SCENE_COUNT, _TEST_SCENE_COUNT, _SCENE_SIDE_PIXELS = 44, 40, 640
_HAZY_VIEW, _BLURRED_VIEW = "east", "south"
FAULT_NAMES = {_HAZY_VIEW: "haze", _BLURRED_VIEW: "blur"}
_FAULTS: dict[str, FaultFunction] = {
    _HAZY_VIEW: lambda image, rng: faults.add_haze(image, 0.9),
    _BLURRED_VIEW: lambda image, rng: faults.add_noise(
        faults.apply_gaussian_blur(image, 2.5), 4, rng
    ),
}
_MIN_RECOVERED_FRACTION = 0.5
_TEACHING_SAMPLE_COUNT, _OLD_CLASS_SCENE_COUNT, _TEACHING_STEP_COUNT = 10, 24, 200
_MAX_ROLLBACK_FRAMES = 256


def check_repairs(scores: Iterable[GroundTruthScore], report_path: Path) -> None:
    """Raises `InputError` unless each faulty view has recovered half of the mAP50 that it lost."""
    failures = [
        f"view {score.view} recovered {fraction:.0%} of the mAP50 lost to {FAULT_NAMES[score.view]}"
        for score in scores
        if score.view in FAULT_NAMES
        and (fraction := score.recovered_fraction) is not None
        and fraction < _MIN_RECOVERED_FRACTION
    ]
    if failures:
        requirement = f"at least {_MIN_RECOVERED_FRACTION:.0%} is required"
        raise InputError(f"{report_path}: {', and '.join(failures)}; {requirement}")


def run_demo_stages(
    output_directory: Path, domain_id: int | None, progress: ProgressCallbacks
) -> tuple[list[GroundTruthScore], TeachingSummary]:
    """Run the demo on live nodes, and write result.xlsx and report.html to `output_directory`."""
    progress.report_status(
        f"four views of generated airports: {_HAZY_VIEW} is hazy, and {_BLURRED_VIEW} out of focus"
    )
    with (
        isolate_domain(domain_id, progress.report_status),
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(WorkerProcess()) as trainer,
    ):
        scene_directory = Path(temporary_directory, "scenes")
        write_airports(
            scene_directory,
            range(_FIRST_SEED, _FIRST_SEED + _TRAINING_SCENE_COUNT + _TEST_SCENE_COUNT),
            _SCENE_SIDE_PIXELS,
            1,
        )
        dataset = load_dataset(scene_directory)
        training_samples = dataset.samples[:_TRAINING_SCENE_COUNT]
        test_samples = dataset.samples[_TRAINING_SCENE_COUNT:]
        experiment = LiveExperiment(
            BUNDLED_MODEL, output_directory, training_samples, test_samples, _FAULTS, progress
        )
        # Train in a second process, in parallel with stages 1 to 3.
        teaching_future = trainer.start().submit(
            _teach_new_class, dataset, Path(temporary_directory, "old")
        )

        progress.report_status(
            f"1/5 scoring the fleet on {_TEST_SCENE_COUNT} scenes, with and without the faults"
        )
        before, healthy = (
            experiment.detect_test_scenes("before"),
            experiment.detect_healthy_scenes(),
        )

        progress.report_status(
            f"2/5 the fleet repairs itself on {_TRAINING_SCENE_COUNT} other scenes, without labels"
        )
        with experiment.run_nodes() as monitor:
            monitor.wait_for_repairs(_FAULTS)
            experiment.save_patches("repaired")
            progress.report_status(f"3/5 the haze clears, and {_HAZY_VIEW} rolls back its patches")
            _remove_haze(experiment, monitor)
            progress.report_status(f"4/5 the running fleet loads a new class, {HELICOPTER_CLASS}")
            monitor.running_fleet.spin_until(teaching_future.done)
            taught_patch, teaching_summary = teaching_future.result()
            taught_patch.save(output_directory / f"{HELICOPTER_CLASS}.safetensors")
            # The patched view must compile its own model, so it goes last and delays no other.
            for view in sorted(ROTATED_VIEWS, key=lambda name: name == _BLURRED_VIEW):
                RemoteView(monitor.running_fleet, load_key(), "", view).apply_patch(taught_patch)
            monitor.wait_for_scenes(SCENES_PER_ROUND)  # The last report reaches the policy.
        experiment.set_camera_fault(_HAZY_VIEW, _FAULTS[_HAZY_VIEW])
        progress.report_status(
            f"5/5 scoring the repaired fleet on the first {_TEST_SCENE_COUNT} scenes"
        )
        after = experiment.detect_test_scenes("repaired")

    run_log = RunLog.load(output_directory / RUN_LOG_FILE_NAME)
    scores = compute_true_scores(
        experiment.unrotate_results(before),
        experiment.unrotate_results(after),
        experiment.unrotate_results(healthy),
        test_samples,
        dataset.classes,
    )
    run_log.truth.extend(scores)
    run_log.save(output_directory / RUN_LOG_FILE_NAME)
    title = f"Four views: {_HAZY_VIEW} is hazy, and {_BLURRED_VIEW} out of focus"
    scene, longest_gap_seconds = (
        experiment.select_example_scene(before, after),
        monitor.longest_gap_seconds,
    )
    write_report(
        output_directory / REPORT_FILE_NAME,
        title,
        scene,
        run_log,
        teaching_summary=teaching_summary,
        longest_gap_seconds=longest_gap_seconds,
    )
    return scores, teaching_summary


def _remove_haze(experiment: LiveExperiment, monitor: RepairMonitor) -> None:
    """Remove the fault, and wait for the rollback for at most `_MAX_ROLLBACK_FRAMES` frames."""
    experiment.set_camera_fault(_HAZY_VIEW, None)
    initial_state = get_patch_state(monitor.running_fleet, _HAZY_VIEW)
    initial_count = initial_state.reviewed_frame_count if initial_state else 0

    def is_finished() -> bool:
        if not (state := get_patch_state(monitor.running_fleet, _HAZY_VIEW)):
            return False
        frame_count = state.reviewed_frame_count - initial_count
        return not state.patch_count or frame_count >= _MAX_ROLLBACK_FRAMES

    monitor.wait_until(is_finished)


def _teach_new_class(dataset: Dataset, old_class_directory: Path) -> tuple[Patch, TeachingSummary]:
    """Teaches the new class from the first scenes, and scores it on the test scenes."""
    write_airports(
        old_class_directory,
        range(_FIRST_SEED - _OLD_CLASS_SCENE_COUNT, _FIRST_SEED),
        _SCENE_SIDE_PIXELS,
    )
    few_shot_dataset = replace(dataset, samples=dataset.samples[:_TEACHING_SAMPLE_COUNT])
    old_class_dataset = load_dataset(old_class_directory)
    detector = Detector.load(threads=1)
    taught_patch = train_specialist(
        detector,
        HELICOPTER_CLASS,
        few_shot_dataset,
        old_class_dataset,
        get_progress=lambda step: step / _TEACHING_STEP_COUNT,
    )
    return taught_patch, _evaluate_taught_patch(
        detector, taught_patch, replace(dataset, samples=dataset.samples[_TRAINING_SCENE_COUNT:])
    )


def _evaluate_taught_patch(
    detector: Detector, taught_patch: Patch, test_dataset: Dataset
) -> TeachingSummary:
    detectors = detector, detector.with_model(detector.model.with_patch(taught_patch))
    runs = [
        [variant(read_image(sample.path), 0) for sample in test_dataset.samples]
        for variant in detectors
    ]
    metrics_before, metrics_after = (
        evaluate_detections(detections, test_dataset.samples, test_dataset.classes).classes
        for detections in runs
    )
    old_class_changes = [
        metrics_after[name].ap50 - metrics_before[name].ap50
        for name in detector.classes
        if metrics_before[name].objects
    ]
    path = test_dataset.samples[0].path
    images = [
        render_report_image(f"{stage} teaching", None, path, run[0])
        for stage, run in zip(("before", "after"), runs, strict=True)
    ]
    return TeachingSummary(
        HELICOPTER_CLASS,
        _TEACHING_SAMPLE_COUNT,
        metrics_after[HELICOPTER_CLASS].ap50,
        sum(old_class_changes) / len(old_class_changes),
        images,
    )

"""Measures the fraction of lost mAP50 that a faulty view recovers, and any loss in other views.

Four rotated views of DATA run through the pipeline of `ce adapt`. The fleet adapts without labels
on half of the images and is scored on the rest. Then the halves are swapped, and the detections are
pooled. Seed 0 splits by even and odd index, and other seeds split at random.

Usage: python benchmarks/repair.py MODEL DATA SEED CASE...
A case lists one fault per view, such as `haze` or `haze,blur,dark`. Other views have no fault.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from ce_core.detections import Detections
from ce_core.images import read_image
from ce_data.datasets import Dataset, load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector import Detector
from ce_experiments.rotated_views import ROTATED_VIEWS, rotate_image, unrotate_detections
from ce_fleet.offline import OfflineFleet
from ce_policy.factory import create_policy
from ce_sim import faults

FAULTS = {
    "none": lambda image, rng: image,
    "random": lambda image, rng: image,  # The view gets different scenes than the others.
    "haze": lambda image, rng: faults.add_haze(image, 0.65),
    "blur": lambda image, rng: faults.add_noise(faults.apply_gaussian_blur(image, 2.15), 6, rng),
    "grey": lambda image, rng: faults.convert_to_greyscale(image, 1.8),
    "dark": lambda image, rng: faults.add_noise(faults.apply_gains(image, 0.25), 6, rng),
    "motion": lambda image, rng: faults.apply_motion_blur(image, 13, 30),
    "band": lambda image, rng: faults.simulate_thermal_band(image),
}
MAX_ROUNDS = 20


def run_case(detector: Detector, dataset: Dataset, seed: int, case: str) -> None:
    fault_names = dict.fromkeys(ROTATED_VIEWS, "none") | dict(
        zip(ROTATED_VIEWS, case.split(","), strict=False)
    )
    samples = dataset.samples
    indices = np.random.default_rng(seed).permutation(len(samples)) if seed else range(len(samples))
    halves = sorted(indices[::2]), sorted(indices[1::2])

    def render_view_image(view: str, index: int, fault_name: str) -> np.ndarray:
        rng = np.random.default_rng([seed, index, list(ROTATED_VIEWS).index(view)])
        return rotate_image(FAULTS[fault_name](read_image(samples[index].path), rng), view)

    def compute_map50(view: str, fault_name: str, detectors: list[Detector]) -> float:
        detections: dict[int, Detections] = {}
        for view_detector, test_indices in zip(detectors, halves[::-1], strict=True):
            for index in test_indices:
                size = samples[index].width, samples[index].height
                detections[index] = unrotate_detections(
                    view_detector(render_view_image(view, index, fault_name), 0), view, *size
                )
        ordered_detections = [detections[index] for index in sorted(detections)]
        return 100 * evaluate_detections(ordered_detections, samples, dataset.classes).map50

    fleets, reports = [], []
    for training_indices in halves:
        with tempfile.TemporaryDirectory() as temporary_directory:
            fleet = OfflineFleet(detector, ROTATED_VIEWS, Path(temporary_directory), seed=seed)
            sample_indices = {
                view: np.roll(training_indices, 17 * (fault_name == "random"))
                for view, fault_name in fault_names.items()
            }
            scenes = [
                {
                    view: fleet.extract_features(
                        view, render_view_image(view, sample_indices[view][scene_index], fault_name)
                    )
                    for view, fault_name in fault_names.items()
                }
                for scene_index in range(len(training_indices))
            ]
            for scene in scenes:
                fleet.fuse_scene(scene)
            policy = create_policy("default", seed, is_offline=True)
            fleet.adapt_views(scenes, policy, MAX_ROUNDS)
        fleets.append({view: adaptive_view.detector for view, adaptive_view in fleet.views.items()})
        reports.append(policy.run_log.patches)

    print(f"{case}, seed {seed}")
    for view, fault_name in fault_names.items():
        view_reports = [[report for report in half if report.view == view] for half in reports]
        outcome_text = " | ".join(
            " ".join(report.remedy + "-+"[report.accepted] for report in half)
            for half in view_reports
        )
        seconds = max(sum(report.seconds for report in half) for half in view_reports)
        summary = "unchanged"
        patched_detectors = [fleet[view] for fleet in fleets]
        is_patched = any(view_detector.model.patches for view_detector in patched_detectors)
        if is_patched or fault_name not in ("none", "random"):
            before = compute_map50(view, fault_name, [detector] * 2)
            after = compute_map50(view, fault_name, patched_detectors)
            healthy = compute_map50(view, "none", [detector] * 2)
            summary = f"{before:.1f} -> {after:.1f}"
            if healthy > before:
                summary += (
                    f" of {healthy:.1f}: {(after - before) / (healthy - before):.0%} recovered"
                )
        print(
            f"  {view} ({fault_name}): {summary}; {seconds:.0f} CPU s; {outcome_text}", flush=True
        )


if __name__ == "__main__":
    model, data, seed, *cases = sys.argv[1:]
    detector = Detector.load(model, threads=len(os.sched_getaffinity(0)))
    for case in cases:
        run_case(detector, load_dataset(Path(data)), int(seed), case)

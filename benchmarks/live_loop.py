"""Measures true mAP50 before and after repair on live nodes, and the longest pause in detection.

Four rotated views show DATA, and one has FAULT, a key of `FAULTS` in repair.py. The fleet adapts
without labels on every second image and is scored on the rest. Then the halves are swapped, and the
detections of both runs are pooled.

Usage: python benchmarks/live_loop.py MODEL DATA NEW_DIRECTORY FAULT
"""

import sys
from pathlib import Path

from repair import FAULTS

from ce_cli.commands.demo import STDERR_PROGRESS, print_true_scores
from ce_data.datasets import load_dataset
from ce_experiments.live_experiment import LiveExperiment, compute_true_scores


def main(model_path: Path, dataset_path: Path, output_directory: Path, fault_name: str) -> None:
    output_directory.mkdir(parents=True)
    dataset = load_dataset(dataset_path)
    even, odd = dataset.samples[::2], dataset.samples[1::2]
    runs, gaps = [], []
    for name, training_samples, test_samples in (("even", even, odd), ("odd", odd, even)):
        experiment = LiveExperiment(
            model_path,
            output_directory / name,
            training_samples,
            test_samples,
            {"north": FAULTS[fault_name]},
            STDERR_PROGRESS,
        )
        with experiment.run_nodes() as monitor:
            monitor.wait_for_repairs(experiment.faults)
        gaps.append(monitor.longest_gap_seconds)
        experiment.save_patches("after")
        stages = (
            *map(experiment.detect_test_scenes, ("before", "after")),
            experiment.detect_healthy_scenes(),
        )
        runs.append([experiment.unrotate_results(results) for results in stages])
    before, after, healthy = (
        {view: first[view] + second[view] for view in first}
        for first, second in zip(*runs, strict=True)
    )
    print_true_scores(compute_true_scores(before, after, healthy, odd + even, dataset.classes))
    print(f"longest time between two detections of a view: {max(gaps):.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])

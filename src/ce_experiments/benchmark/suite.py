"""Runs the benchmarks of `ce bench`, and summarizes their timings."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.errors import InputError
from ce_core.images import read_image, sample_images
from ce_detector import BUNDLED_MODEL, Detector
from ce_experiments.benchmark import api_latency, patch_latency, topic_latency
from ce_experiments.benchmark.runner import INPUT_COUNT, BenchmarkResult, BenchmarkRunner
from ce_ros.isolation import isolate_domain
from ce_sim.airport import generate_airport

_BENCHMARKS = {
    "import": api_latency.benchmark_imported_model,  # First, so that a bad checkpoint fails early.
    "detect": api_latency.benchmark_detection,
    "topic": topic_latency.benchmark_topic_latency,
    "fusion": api_latency.benchmark_fusion,
    "fleet": topic_latency.benchmark_fleet_load,
    "patch": patch_latency.benchmark_class_patch,
    "scene": api_latency.benchmark_large_scenes,
    "start": api_latency.benchmark_startup,
}
_AIRPORT_SEEDS = range(900_000, 900_010)


ResultRow = dict[str, Any]
"""The keys are name, runs, median_ms, p99_ms, ratio, megabytes and remark."""


def run_benchmarks(
    image_directory: Path | None,
    model_path: Path | None,
    benchmark_names: list[str],
    baseline_python: Path | None,
    checkpoint_path: Path | None,
    thread_count: int,
    round_count: int,
    *,
    report_callback: Callable[[str], None],
    table_callback: Callable[[str, list[ResultRow]], None],
) -> dict[str, Any]:
    """Run the named benchmarks, or all if `benchmark_names` is empty, and return their tables.

    `table_callback` receives each table's title and rows as soon as it is measured. The process
    is pinned to `thread_count` cores, where 0 means all.
    """
    for name in set(benchmark_names) - _BENCHMARKS.keys():
        raise InputError(f"--only {name}: is not one of {', '.join(_BENCHMARKS)}")
    for path in filter(None, (baseline_python, checkpoint_path)):
        path.stat()
    if image_directory:
        images = list(map(read_image, sample_images(image_directory, INPUT_COUNT)))
    else:
        images = [generate_airport(seed).image for seed in _AIRPORT_SEEDS]
    model_path = (model_path or BUNDLED_MODEL).absolute()
    # Compile the model here, so that compilation does not count towards a case's peak memory.
    Detector.load(model_path, device="cpu")
    cores = sorted(os.sched_getaffinity(0))[: thread_count or None]
    os.sched_setaffinity(0, cores)  # This also limits baselines that have no thread setting.
    report_callback(f"{len(cores)} threads, on {image_directory or 'generated airports'}")

    tables: dict[str, list[ResultRow]] = {}
    with isolate_domain(), tempfile.TemporaryDirectory() as temporary_directory:
        python = (baseline_python or Path(sys.executable)).absolute()
        runner = BenchmarkRunner(
            Path(temporary_directory),
            images,
            model_path,
            checkpoint_path,
            python,
            len(cores),
            round_count,
        )
        for name in dict.fromkeys(benchmark_names or _BENCHMARKS):
            for title, rows in _BENCHMARKS[name](runner):
                tables[title] = [_summarize_result(row, rows[0]) for row in rows]
                table_callback(title, tables[title])
    return {"threads": len(cores), "tables": tables}


def _summarize_result(result: BenchmarkResult, reference_result: BenchmarkResult) -> ResultRow:
    statistics = {
        "median_ms": None,
        "p99_ms": None,
        "ratio": None,
        "megabytes": result.peak_megabytes,
    }
    if result.durations_ms:
        median, p99 = np.percentile(result.durations_ms, [50, 99]).tolist()
        statistics |= {
            "median_ms": median,
            "p99_ms": p99,
            "ratio": median / np.median(reference_result.durations_ms),
        }
    return {
        "name": result.name,
        "runs": len(result.durations_ms),
        **statistics,
        "remark": result.comment,
    }

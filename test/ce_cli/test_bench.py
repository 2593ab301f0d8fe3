import json
import sys

import pytest

from builders import run_ce
from ce_core.errors import InputError
from ce_experiments.benchmark import worker
from ce_experiments.benchmark.api_latency import generate_scene_detections
from ce_experiments.benchmark.runner import BenchmarkRunner


@pytest.fixture
def runner(tmp_path):
    return BenchmarkRunner(tmp_path, [], tmp_path / "none", None, sys.executable, 1, 2)


def test_baseline_is_timed_if_installed_and_skipped_if_not(runner, tmp_path, monkeypatch):
    inputs = runner.save_inputs(list(generate_scene_detections(4)))
    baseline_module = tmp_path / "ensemble_boxes.py"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    baseline_module.write_text(
        "import time\ndef weighted_boxes_fusion(*_, **__): print(time.sleep(0.02))"
    )
    fusion_result, baseline_result = runner.run_cases(
        runner.start_case("fusion", worker.create_fusion_workload, inputs),
        runner.start_case(
            "baseline",
            worker.create_weighted_boxes_workload,
            inputs,
            is_baseline=True,
            runs_per_round=3,
        ),
    )
    assert (len(fusion_result.durations_ms), len(baseline_result.durations_ms)) == (20, 6)
    assert min(baseline_result.durations_ms) >= 20
    assert 0 < baseline_result.peak_megabytes < fusion_result.peak_megabytes

    baseline_module.write_text("import a_missing_package")
    (row,) = runner.run_cases(
        runner.start_case(
            "baseline", worker.create_weighted_boxes_workload, inputs, is_baseline=True
        )
    )
    assert (row.durations_ms, row.comment) == ([], "skipped: a_missing_package is not installed")
    baseline_module.write_text("raise OSError('load error')")
    with pytest.raises(InputError, match="baseline failed: OSError: load error"):
        runner.run_cases(
            runner.start_case(
                "baseline", worker.create_weighted_boxes_workload, inputs, is_baseline=True
            )
        )


@pytest.mark.nodes
def test_bench_reports_latency_and_memory_of_real_nodes(airports):
    result = run_ce(
        "bench", airports, "--only", "fleet", "--only", "start", "--rounds", 1, "--json"
    )
    (scene_row, *node_rows), command_rows = json.loads(result.stdout)["tables"].values()
    assert [row["name"] for row in node_rows] == ["fusion node", "policy node"]
    assert all(row["megabytes"] > 0 for row in node_rows)
    for row in scene_row, *command_rows:
        assert 0 < row["median_ms"] <= row["p99_ms"]


def test_unknown_benchmark_name_is_rejected():
    assert (
        "--only detcet: is not one of import"
        in run_ce("bench", "--only", "detcet", expected_status=1).stderr
    )

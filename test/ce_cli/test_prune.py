"""`ce prune` on real nodes."""

import json
import subprocess

import psutil
import pytest

from builders import CE_EXECUTABLE, run_ce
from ce_pruning.state import PruningState

pytestmark = pytest.mark.nodes


def test_ratio_is_met_after_uav_edge_and_cloud_are_killed(classifier, stripes, probe, tmp_path):
    output_path, work_directory = (
        tmp_path / "small.safetensors",
        tmp_path / "small.safetensors.pruning",
    )
    (fleet := tmp_path / "fleet.yaml").write_text(
        f"model: {classifier}\noutput: {work_directory.name}\n"
        f"pruning:\n  data: {stripes}\n  edges: 2\n"
        "  sample: 1\n  deadline: 36\n  uavs:\n    a: {budget: 16}\n"
        f"    b: {{data: {stripes}/test}}\n"
    )
    options = ["--fleet", fleet, "--out", output_path, "--val", stripes, "--ratio", "0.6", "--json"]
    process = subprocess.Popen(
        [CE_EXECUTABLE, "prune", *options], stdout=subprocess.PIPE, text=True
    )

    def read_record():
        checkpoint = work_directory / "pruning/cloud/checkpoint.safetensors"
        return PruningState.load(checkpoint).record if checkpoint.exists() else None

    def kill_nodes(*names):
        for child in psutil.Process(process.pid).children():
            if {f"__node:={name}" for name in names} & set(child.cmdline()):
                child.kill()

    try:
        probe.wait_until(lambda: read_record() and read_record().first_download, 120)
        probe.spin_for(1.5)  # each node has sent a status, so that the command restarts it
        kill_nodes("b", "edge2")
        probe.wait_until(lambda: "b" in read_record().missed)
        earlier_record = read_record()
        probe.wait_until(
            lambda: read_record().efforts["b"].rounds > earlier_record.efforts["b"].rounds + 3
        )
        kill_nodes("cloud")
        result = json.loads(process.communicate(timeout=300)[0])
    finally:
        process.terminate()
    assert process.wait() == 0 and result["goal_met"] and 0.6 <= result["filters_pruned"] < 0.65
    log = (work_directory / "logs/pruning.cloud.log").read_text()
    assert "excludes b" in log and "resuming from round" in log
    usage_a, usage_b = result["nodes"]["a"], result["nodes"]["b"]
    assert (
        usage_b["rounds"] > earlier_record.efforts["b"].rounds + 5
        and usage_a["samples"] <= 16 * usage_a["rounds"]
    )
    assert (
        result["bytes_down"]
        == max(usage_a["bytes_down"], usage_b["bytes_down"])
        > classifier.stat().st_size
    )
    assert result["bytes_down_after_first"] < result["bytes_down"] - classifier.stat().st_size
    assert output_path.stat().st_size < classifier.stat().st_size / 3
    assert (
        json.loads(run_ce("eval", output_path, stripes, "--json").stdout)["accuracy"]
        == result["accuracy"]
        > 0.85
    )


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ("--ratio 0.5 --speedup 2", "ratio=0.5 and speedup=2 are mutually exclusive"),
        ("--ratio 80", "ratio: Input should be less than 1"),
        ("--out MODEL", "is an input of this command"),
        ("--out IMAGE", "would be overwritten"),
        ("--val nowhere", "nowhere: No such file"),
    ],
)
def test_invalid_options_are_rejected_before_any_node_starts(
    classifier, stripes, tmp_path, options, expected_error
):
    options = options.replace("IMAGE", f"{stripes}/train/down/0.png")
    options = options.replace("MODEL", str(classifier)).split()
    command = "prune", classifier, stripes, "--out", tmp_path / "m", *options
    assert expected_error in run_ce(*command, expected_status=1).stderr
    assert not any(tmp_path.iterdir())

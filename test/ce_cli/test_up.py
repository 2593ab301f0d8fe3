import signal
import subprocess
import time
import timeit

import psutil
import pytest
from vision_msgs.msg import Detection2DArray

from builders import CE_EXECUTABLE, run_ce, save_image
from ce_detector import Detector
from ce_ros.messages import to_nanoseconds
from ce_ros.shared_memory import list_shared_memory_files

pytestmark = pytest.mark.nodes


@pytest.fixture
def fleet_path(detector, airport, tmp_path):
    for view in "ab":
        for name in "123":
            save_image(tmp_path / view / f"{name}.jpg", airport.image)
    path = tmp_path / "fleet.yaml"
    path.write_text("policy: {enabled: false}\nviews:\n  a: {folder: a}\n  b: {folder: b}\n")
    return path


@pytest.fixture
def running_fleet(fleet_path, probe):
    """A `ce up` process that has fused a scene, its fused messages, and the shared-memory files
    that existed before it started."""
    initial_files, fused_messages = (
        list_shared_memory_files(),
        probe.collect_messages(Detection2DArray, "/fused"),
    )
    with subprocess.Popen(
        [CE_EXECUTABLE, "up", fleet_path], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            probe.wait_until(lambda: fused_messages and fused_messages[-1].detections)
            probe.spin_for(2.5)  # until every node has sent a status
            yield process, fused_messages, initial_files
        finally:
            process.send_signal(signal.SIGINT)


def find_detector_process(process, view):
    children = psutil.Process(process.pid).children()
    live_children = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return next((child for child in live_children if f"__ns:=/{view}" in child.cmdline()), None)


def test_fleet_uses_loopback_restarts_killed_node_and_cleans_up(running_fleet, probe):
    process, fused_messages, initial_files = running_fleet
    killed_process = find_detector_process(process, "b")
    killed_process.kill()
    count, results = len(fused_messages), probe.collect_messages(Detection2DArray, "/b/detections")
    probe.wait_until(
        lambda: (
            find_detector_process(process, "b") not in (None, killed_process) and len(results) > 2
        )
    )
    assert len(fused_messages) > count

    all_processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
    assert {
        connection.laddr.ip for member in all_processes for connection in member.net_connections()
    } == {"127.0.0.1"}
    process.send_signal(signal.SIGINT)
    assert "latency (ms)" in process.communicate(timeout=60)[0]
    assert process.returncode == 0
    assert not any(member.is_running() for member in all_processes)
    # The probe keeps the shared-memory ports of its peers open, but not their segments.
    segments = [
        path for path in list_shared_memory_files() - initial_files if "port" not in path.name
    ]
    assert segments == []


def test_nodes_exit_when_supervisor_is_killed(running_fleet, probe):
    process, _, _ = running_fleet
    nodes = psutil.Process(process.pid).children()
    process.kill()
    probe.wait_until(
        lambda: all(
            not node.is_running() or node.status() == psutil.STATUS_ZOMBIE for node in nodes
        )
    )
    assert len(nodes) == 4


def test_single_playback_exits_and_removes_shared_memory(fleet_path):
    initial_files = list_shared_memory_files()
    fleet_path.write_text(fleet_path.read_text() + "source: {loop: false}\n")
    assert "3 scenes fused" in run_ce("up", fleet_path).stdout
    assert list_shared_memory_files() <= initial_files


def test_torch_views_share_a_process_with_separate_settings(fleet_path, tmp_path):
    settings = "source: {loop: false, rate: 1}\ndetector: {device: reference, scale: 0.4}\n"
    fleet_path.write_text(fleet_path.read_text() + settings)
    assert "3 scenes fused" in run_ce("up", fleet_path).stdout
    log = (tmp_path / "out/logs/detectors_a.log").read_text()
    assert all(f"[{view}.detector]: view {view} runs model" in log for view in "ab")
    fleet_path.write_text(
        fleet_path.read_text().replace("{folder: b}", "{folder: b, model: missing}")
    )
    assert "missing: no such file" in run_ce("up", fleet_path, expected_status=1).stderr


def test_node_startup_failure_ends_run_with_its_error(fleet_path):
    fleet_path.write_text(fleet_path.read_text() + "model: missing.safetensors\n")
    assert (
        "missing.safetensors: no such file"
        in run_ce("up", fleet_path, expected_status=1).stderr.splitlines()[-1]
    )


def test_overloaded_views_process_the_same_scenes(fleet_path, probe, airport):
    detector = Detector.load(scale=1.0, device="cpu", threads=1)
    seconds = min(timeit.repeat(lambda: detector(airport.image), timer=time.process_time, number=1))
    scale = (3 / 15 / seconds) ** 0.5  # a frame takes three camera periods, on any model and CPU
    settings = f"source: {{rate: 15}}\ndetector: {{scale: {scale}, device: cpu, threads: 1}}\n"
    fleet_path.write_text(fleet_path.read_text() + settings)
    results = [probe.collect_messages(Detection2DArray, f"/{view}/detections") for view in "ab"]
    with subprocess.Popen([CE_EXECUTABLE, "up", fleet_path], stdout=subprocess.DEVNULL) as process:
        try:
            for count in range(1, 31):
                probe.wait_until(lambda count=count: min(map(len, results)) >= count)
        finally:
            process.send_signal(signal.SIGINT)
    slower, faster = sorted(results, key=len)
    stamps = [message.header.stamp for message in faster]
    assert sum(message.header.stamp in stamps for message in slower[10:30]) >= 15
    published_count = 15 * (to_nanoseconds(stamps[29]) - to_nanoseconds(stamps[10])) / 1e9
    assert published_count > 1.5 * 20  # so even the faster view was overloaded

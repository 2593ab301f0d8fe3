"""Benchmarks of node processes, over DDS on loopback."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from cloud_edge import msg
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from ce_core.config.deployment import create_node_specs
from ce_core.config.fleet import Fleet
from ce_core.errors import InputError
from ce_core.keys import load_key
from ce_experiments.benchmark import worker
from ce_experiments.benchmark.api_latency import (
    ResultTables,
    create_input_frames,
    generate_scene_detections,
)
from ce_experiments.benchmark.runner import (
    INPUT_COUNT,
    BenchmarkCase,
    BenchmarkResult,
    BenchmarkRunner,
    read_peak_megabytes,
)
from ce_fleet.supervisor.running_fleet import RunningFleet, run_fleet
from ce_ros import messages
from ce_ros.images import to_image_message
from ce_ros.post import Post

_VIEW_COUNT, _SCENE_RATE_HZ, _SECONDS_PER_ROUND = 50, 10, 2
_TIMEOUT_SECONDS = 60


def benchmark_topic_latency(runner: BenchmarkRunner) -> ResultTables:
    for width, height in (worker.FRAME_SIDE_PIXELS, worker.FRAME_SIDE_PIXELS), (1920, 1080):
        images = create_input_frames(runner, (width, height))
        rows = runner.run_cases(
            runner.start_case(
                "the Python call",
                worker.create_detector_workload,
                runner.save_inputs(images),
                runner.model_path,
                1.0,
            ),
            _start_detector_node_case(runner, images),
        )
        yield f"{width}x{height} over ROS, at scale 1", rows


def benchmark_fleet_load(runner: BenchmarkRunner) -> ResultTables:
    """Publish observations at a fixed rate, whether or not the nodes keep up."""
    fleet = create_benchmark_fleet(runner, [f"view{index}" for index in range(_VIEW_COUNT)])
    boxes = generate_scene_detections(_VIEW_COUNT)
    scene_count = runner.round_count * _SECONDS_PER_ROUND * _SCENE_RATE_HZ
    scene_messages = [
        [
            messages.pack_observation(observation, messages.make_header(0, ""))
            for observation in observations
        ]
        for observations in (worker.create_observations(scene, 0) for scene in boxes)
    ]
    row = BenchmarkResult("scene to agreement")

    def on_agreement(message: msg.Agreement) -> None:
        if len(message.views) == _VIEW_COUNT:
            row.durations_ms.append(
                (time.time_ns() - messages.to_nanoseconds(message.header.stamp)) / 1e6
            )

    with run_fleet(fleet, create_node_specs(fleet, [], include_ground=True)) as running_fleet:
        running_fleet.node.create_subscription(
            msg.Agreement, "agreement", on_agreement, messages.QUEUE_DEPTH
        )
        post = Post(running_fleet.node, load_key(fleet.key))
        publishers = [
            post.publisher(msg.Observation, f"{view}/observation") for view in fleet.views
        ]
        wait_until(
            running_fleet,
            lambda: running_fleet.is_ready() and all(publisher.ready for publisher in publishers),
        )
        pids = {name: running_fleet.get_process(name).pid for name in ("fusion", "policy")}
        initial_cpu_seconds = {name: _read_cpu_seconds(pid) for name, pid in pids.items()}
        start_time = time.monotonic()
        for index in range(scene_count):
            header = messages.make_header(time.time_ns(), "")
            for publisher, message in zip(
                publishers, scene_messages[index % INPUT_COUNT], strict=True
            ):
                message.header, message.frame = header, index
                publisher.publish(message)
            if index == scene_count // 2:
                halfway_megabytes = {name: read_peak_megabytes(pid) for name, pid in pids.items()}
            deadline = start_time + (index + 1) / _SCENE_RATE_HZ
            running_fleet.spin_until(lambda: False, deadline - time.monotonic())
        running_fleet.spin_until(lambda: len(row.durations_ms) == scene_count, 2)
        row.comment = f"{len(row.durations_ms)} of {scene_count} scenes"
        elapsed_seconds = time.monotonic() - start_time
        cpu_loads = {
            name: (_read_cpu_seconds(pid) - initial_cpu_seconds[name]) / elapsed_seconds
            for name, pid in pids.items()
        }
        node_rows = [
            BenchmarkResult(f"{name} node", [], read_peak_megabytes(pid))
            for name, pid in pids.items()
        ]
        for name, node_row in zip(pids, node_rows, strict=True):
            node_row.comment = (
                f"{cpu_loads[name]:.0%} of a core; {halfway_megabytes[name]:.0f} MB halfway through"
            )
    yield (
        f"{_VIEW_COUNT} views of {boxes.shape[2]} objects at {_SCENE_RATE_HZ} Hz",
        [row, *node_rows],
    )


@contextmanager
def _start_detector_node_case(
    runner: BenchmarkRunner, images: list[np.ndarray]
) -> Iterator[BenchmarkCase]:
    fleet = create_benchmark_fleet(runner, ["bench"])
    row = BenchmarkResult("image published to detections received")
    with run_fleet(
        fleet, create_node_specs(fleet, ["bench"], include_ground=False)
    ) as running_fleet:
        image_publisher = running_fleet.node.create_publisher(Image, "bench/image", 1)
        responses: list[Detection2DArray] = []
        subscription = running_fleet.node.create_subscription(
            Detection2DArray, "bench/detections", responses.append, 1
        )
        wait_until(
            running_fleet,
            lambda: image_publisher.get_subscription_count() and subscription.get_publisher_count(),
        )

        def time_input(index: int) -> float:
            message = to_image_message(images[index], messages.make_header(time.time_ns(), "bench"))
            responses.clear()
            start_time = time.perf_counter()
            image_publisher.publish(message)
            wait_until(running_fleet, lambda: responses)
            return 1000 * (time.perf_counter() - start_time)

        yield BenchmarkCase(row, lambda indices: list(map(time_input, indices)))
        row.peak_megabytes = read_peak_megabytes(running_fleet.get_process("bench/detector").pid)


def create_benchmark_fleet(runner: BenchmarkRunner, view_names: list[str]) -> Fleet:
    detector = {"scale": 1, "device": "cpu", "threads": runner.thread_count}
    settings = {
        "model": runner.model_path,
        "detector": detector,
        "output": runner.work_directory / "fleet",
    }
    settings["key"] = runner.work_directory / "fleet.key"
    return Fleet.model_validate(settings | {"views": {view: {} for view in view_names}})


def wait_until(running_fleet: RunningFleet, condition: Any) -> None:
    if not running_fleet.spin_until(condition, _TIMEOUT_SECONDS):
        raise InputError(f"no response from the nodes within {_TIMEOUT_SECONDS} s")


def _read_cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

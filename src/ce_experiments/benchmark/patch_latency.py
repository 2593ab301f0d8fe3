"""Times a class patch on a detector node, from the request to the report that it is applied."""

import time
from collections import Counter

import numpy as np
from cloud_edge import msg
from sensor_msgs.msg import Image

from ce_core.config.deployment import create_node_specs
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model
from ce_core.formats.patch_file import CLASS_PATCH_TYPE
from ce_core.keys import load_key
from ce_core.protocols import MIN_REFERENCE_VIEWS, Labels, Transfer
from ce_detector import Detector
from ce_experiments.benchmark.api_latency import ResultTables
from ce_experiments.benchmark.runner import BenchmarkResult, BenchmarkRunner
from ce_experiments.benchmark.topic_latency import create_benchmark_fleet, wait_until
from ce_fleet.supervisor.remote_view import RemoteView
from ce_fleet.supervisor.running_fleet import run_fleet
from ce_ros import messages
from ce_ros.images import to_image_message
from ce_ros.post import Post

_BIAS_REDUCTION = 5.0
"""Subtracted from the bias of the most frequent class, so that the patch has an error to fix."""


def benchmark_class_patch(runner: BenchmarkRunner) -> ResultTables:
    """The detections of the original model serve as labels for a degraded copy."""
    detector = Detector.load(runner.model_path, device="cpu")
    images = [
        np.rot90(image, quarter_turns).copy()
        for quarter_turns in range(3)
        for image in runner.images
    ]
    reference_detections = [detector(image) for image in images]
    counts = Counter(name for detections in reference_detections for name in detections.names)
    name = max(detector.model.spec.classes, key=counts.__getitem__)
    class_weights = detector.model.class_weights.copy()
    class_weights[1 + detector.classes.index(name), -1] -= _BIAS_REDUCTION
    degraded_model = Model.create(
        detector.model.spec, {**detector.model.tensors, CLASS_WEIGHTS_KEY: class_weights}
    )
    degraded_model.save(path := runner.work_directory / "degraded.safetensors")
    fleet = create_benchmark_fleet(runner, ["bench"])
    fleet = fleet.model_copy(
        update={"model": path, "detector": fleet.detector.model_copy(update={"scale": 0.0})}
    )

    with run_fleet(
        fleet, create_node_specs(fleet, ["bench"], include_ground=False)
    ) as running_fleet:
        observations: list[msg.Observation] = []
        reports: list[msg.PatchReport] = []
        post = Post(running_fleet.node, key := load_key(fleet.key))
        post.create_subscription(msg.Observation, "bench/observation", observations.append)
        post.create_subscription(msg.PatchReport, "bench/patch_report", reports.append)
        label_publisher = post.publisher(msg.Labels, "bench/labels")
        request_publisher = post.publisher(msg.Transfer, "bench/transfer")
        image_publisher = running_fleet.node.create_publisher(Image, "bench/image", 1)
        remote_view = RemoteView(running_fleet, key, "", "bench")
        wait_until(
            running_fleet,
            lambda: running_fleet.is_ready() and label_publisher.ready and request_publisher.ready,
        )
        for image, detections in zip(images, reference_detections, strict=True):
            observations.clear()
            image_publisher.publish(
                to_image_message(image, messages.make_header(time.time_ns(), "bench"))
            )
            wait_until(running_fleet, lambda: observations)
            footprint = np.diag([1 / image.shape[1], 1 / image.shape[0], 1])
            labels = Labels(
                "bench",
                observations[0].frame,
                detections,
                np.stack([footprint] * MIN_REFERENCE_VIEWS),
            )
            label_publisher.publish(messages.pack_labels(labels))

        def time_request(row: BenchmarkResult, class_name: str) -> None:
            start_time, action = time.perf_counter(), time.time_ns()
            request_publisher.publish(
                messages.pack_transfer(Transfer("bench", action, CLASS_PATCH_TYPE, class_name))
            )
            wait_until(running_fleet, lambda: reports and reports[-1].action == action)
            row.durations_ms.append(1000 * (time.perf_counter() - start_time))
            row.comment = reports[-1].reason
            remote_view.revert_patch("")

        table = [BenchmarkResult("one class"), BenchmarkResult("every class")]
        for _ in range(runner.round_count):
            time_request(table[0], name)
            time_request(table[1], "")
    yield f"A class patch from {len(images)} frames, from order to use", table

"""A detector node whose frames saturate its only core while a requested patch trains."""

import os
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from cloud_edge import msg
from sensor_msgs.msg import Image

from ce_core.formats.patch_file import SENSOR_PATCH_TYPE
from ce_core.images import read_image
from ce_core.protocols import CANCELLED_REASON, Labels, Transfer
from ce_ros import messages
from ce_ros.images import to_image_message

pytestmark = pytest.mark.nodes

FULL_FOOTPRINTS = np.stack([np.diag([1 / 640, 1 / 640, 1])] * 2)


def get_cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def start_on_one_core(probe):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The node inherits this affinity.
    try:
        return psutil.Process(probe.start_node("detector", {"threads": 1, "scale": 1.0}).popen.pid)
    finally:
        os.sched_setaffinity(0, cores)


def test_training_gets_half_the_cpu_counts_dropped_frames_and_can_be_cancelled(
    probe, detector, airports
):
    node = start_on_one_core(probe)
    observations = probe.collect_messages(msg.Observation, "observation", wait_for_publisher=True)
    reports = probe.collect_messages(msg.PatchReport, "patch_report", wait_for_publisher=True)
    camera, label_publisher = (
        probe.create_publisher(Image, "image"),
        probe.create_publisher(msg.Labels, "labels"),
    )
    request_publisher = probe.create_publisher(msg.Transfer, "transfer")
    images = [read_image(path) for path in sorted(airports.glob("*.jpg"))[:12]]
    frame_seconds = []
    for count, image in enumerate(images, 1):
        start_seconds = get_cpu_seconds([node])
        camera.publish(to_image_message(image, probe.create_header()))
        probe.wait_until(lambda count=count: len(observations) == count)
        frame_seconds.append(get_cpu_seconds([node]) - start_seconds)
        observation = messages.unpack_observation(observations[-1])
        frame_labels = Labels(
            observation.view, observation.frame_number, detector(image), FULL_FOOTPRINTS
        )
        label_publisher.publish(messages.pack_labels(frame_labels))
    published_count = len(images)

    def overload_until(result_count):
        """Publishes twice as many frames as a whole core can process."""
        nonlocal published_count
        target_count, deadline = len(observations) + result_count, time.monotonic() + 300
        while len(observations) < target_count:
            assert time.monotonic() < deadline
            camera.publish(to_image_message(images[0], probe.create_header()))
            published_count += 1
            probe.spin_for(np.median(frame_seconds) / 2)

    def get_count(key):
        return int(probe.get_status("detector")[key])

    request = Transfer(observation.view, 7, SENSOR_PATCH_TYPE)
    request_publisher.publish(messages.pack_transfer(request))
    probe.wait_until(lambda: probe.get_status("detector").get("training") == SENSOR_PATCH_TYPE)
    assert get_count("dropped_while_training") == 0
    overload_until(3)
    children = node.children()
    node_seconds, trainer_seconds = get_cpu_seconds([node]), get_cpu_seconds(children)
    overload_until(8)
    node_seconds = get_cpu_seconds([node]) - node_seconds
    assert get_cpu_seconds(children) - trainer_seconds > node_seconds > 0

    probe.wait_until(lambda: get_count("frames") + get_count("dropped") == published_count)
    dropped_count = get_count("dropped_while_training")
    assert published_count / 2 < dropped_count + len(images) and reports == []
    assert dropped_count <= get_count("dropped")

    trainer = max(children, key=lambda child: get_cpu_seconds([child]))
    for count in (1, 2):  # The policy repeats a cancellation until it receives the report.
        request_publisher.publish(messages.pack_transfer(replace(request, cancel=True)))
        probe.wait_until(lambda count=count: len(reports) == count)
    assert {(report.action, report.accepted, report.reason) for report in reports} == {
        (7, False, CANCELLED_REASON)
    }
    assert not trainer.is_running()

    overload_until(3)
    probe.wait_until(lambda: get_count("frames") + get_count("dropped") == published_count)
    assert get_count("dropped_while_training") == dropped_count < get_count("dropped")
    assert (probe.get_status("detector")["training"], get_count("patches")) == ("", 0)

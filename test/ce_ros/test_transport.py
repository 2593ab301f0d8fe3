"""Default DDS settings use multicast, so these tests run in isolated network namespaces."""

import os
import sys

import pytest

from ros_harness import run_in_network_namespace

pytestmark = pytest.mark.alone

IMPORTS = """
import signal, sys
from pathlib import Path
import numpy as np
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray
from ce_ros.images import to_image_message
from ros_harness import Probe
"""

RELIABLE_CAMERA = """
with Probe(Path(sys.argv[1])) as probe:
    environment = dict(pair.split("=") for pair in sys.argv[2:])
    probe.start_node("detector", {"scale": 0.25}, environment=environment)
    results = probe.collect_messages(Detection2DArray, "detections")
    camera = probe.create_publisher(Image, "image", 10)
    for _ in range(60):
        camera.publish(to_image_message(np.zeros((800, 800, 3), np.uint8), probe.create_header()))
        probe.spin_for(0.1)
    probe.spin_for(1)
    print(len(results))
"""

# While the detector is suspended, 19 MB of frames cannot fit into the default buffers.
OVERFLOWING_CAMERA = """
with Probe(Path(sys.argv[1])) as probe:
    process = probe.start_node("detector")
    results = probe.collect_messages(Detection2DArray, "detections")
    camera = probe.create_publisher(Image, "image", qos_profile_sensor_data)

    def publish_frame(side):
        header = probe.create_header(str(side))
        camera.publish(to_image_message(np.zeros((side, side, 3), np.uint8), header))

    def publish_until_detected(side):
        for _ in range(60):
            publish_frame(side)
            probe.spin_for(0.5)
            if results and results[-1].header.frame_id == str(side):
                return
        raise TimeoutError(process.log_text)

    publish_until_detected(64)
    assert "frames lost" not in process.log_text
    process.popen.send_signal(signal.SIGSTOP)
    for _ in range(10):
        publish_frame(800)
    process.popen.send_signal(signal.SIGCONT)
    publish_until_detected(96)
    print(process.log_text)
"""


def run_camera_script(script, *arguments):
    return run_in_network_namespace(sys.executable, "-c", IMPORTS + script, *arguments).stdout


def test_large_reliable_frames_arrive_under_default_settings(detector, tmp_path):
    assert int(run_camera_script(RELIABLE_CAMERA, tmp_path).split()[-1]) >= 57


def test_camera_with_default_settings_reaches_a_detector_on_loopback(detector, tmp_path):
    names = "FASTRTPS_DEFAULT_PROFILES_FILE", "ROS_AUTOMATIC_DISCOVERY_RANGE"
    variables = [f"{name}={os.environ[name]}" for name in names]
    assert int(run_camera_script(RELIABLE_CAMERA, tmp_path, *variables).split()[-1]) >= 57


def test_lost_best_effort_frames_log_a_configuration_hint(detector, tmp_path):
    log = run_camera_script(OVERFLOWING_CAMERA, tmp_path)
    (warning,) = [line for line in log.splitlines() if "frames lost on" in line]
    assert "make the camera reliable" in warning
    assert "FASTRTPS_DEFAULT_PROFILES_FILE and FASTDDS_DEFAULT_PROFILES_FILE" in warning

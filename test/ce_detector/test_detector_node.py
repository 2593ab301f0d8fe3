import time

import numpy as np
import pytest
from cloud_edge.srv import DescribeModel
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from ce_core.images import encode_image
from ce_ros.images import to_image_message, to_rgb
from ce_ros.messages import make_header
from ros_harness import JAZZY_PREFIX, unpack_detections

pytestmark = pytest.mark.nodes


class DetectorProcess:
    """A detector process and a camera publisher. The `detector` fixture fills the compile cache."""

    def __init__(self, probe, message_type=Image, topic="image", qos=100, **node_options):
        self.probe, self.process = probe, probe.start_node("detector", **node_options)
        self.results = probe.collect_messages(Detection2DArray, "detections")
        self.camera = probe.create_publisher(message_type, topic, qos)

    def process_frame(self, frame):
        count = len(self.results)
        self.camera.publish(frame)
        self.probe.wait_until(lambda: len(self.results) > count)
        return self.results[-1]


def assert_detections_match(message, expected):
    actual = unpack_detections(message, expected.classes)
    assert actual.names == expected.names != []
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.05)


def to_compressed_message(image, suffix, header):
    return CompressedImage(header=header, format=suffix[1:], data=encode_image(image, suffix))


@pytest.mark.parametrize("qos", [100, qos_profile_sensor_data], ids=["reliable", "best_effort"])
def test_standalone_node_supports_both_qos_reliabilities(probe, detector, airport, qos):
    view, header = DetectorProcess(probe, qos=qos), probe.create_header("optical")
    result = view.process_frame(to_image_message(airport.image, header))
    assert_detections_match(result, detector(airport.image, 0.25))
    assert result.header == result.detections[0].header == header

    header = probe.create_header("other")
    empty = view.process_frame(to_image_message(np.full((64, 64, 3), 90, np.uint8), header))
    assert (empty.header, empty.detections) == (header, [])


def test_node_runs_on_python_3_12_and_numpy_1(probe, detector, airport):
    view = DetectorProcess(probe, prefix=JAZZY_PREFIX)
    result = view.process_frame(to_image_message(airport.image, probe.create_header()))
    assert len(result.detections) == len(detector(airport.image, 0.25))
    with open(f"/proc/{view.process.popen.pid}/maps") as maps:  # noqa: PTH123
        assert "python3.12/site-packages/numpy/core" in maps.read()


@pytest.mark.parametrize("topic", ["cam/compressed", "cam"])
def test_compressed_topics_need_no_republisher(probe, detector, airport, topic):
    view = DetectorProcess(probe, CompressedImage, topic, remap=["image:=cam"])
    expected = detector(airport.image, 0.25)
    assert_detections_match(
        view.process_frame(to_compressed_message(airport.image, ".png", probe.create_header())),
        expected,
    )
    lossy = view.process_frame(to_compressed_message(airport.image, ".jpg", probe.create_header()))
    assert len(lossy.detections) == len(expected)


def test_camera_with_raw_and_compressed_topics_is_subscribed_once(probe, detector, airport):
    view = DetectorProcess(probe)
    compressed_camera = probe.create_publisher(CompressedImage, "image/compressed")
    header = probe.create_header()
    view.process_frame(to_image_message(airport.image, header))
    compressed_camera.publish(to_compressed_message(airport.image, ".jpg", header))
    probe.wait_until(lambda: not compressed_camera.get_subscription_count())
    assert len(view.results) == 1


def test_invalid_frames_are_logged_and_processing_continues(probe, detector, airport):
    view = DetectorProcess(probe, parameters={"view": "north"})
    depth, truncated = (to_image_message(airport.image, probe.create_header()) for _ in range(2))
    depth.encoding, truncated.data = "32FC1", truncated.data[:100]
    for frame, cause in ((depth, "'32FC1' is not supported"), (truncated, "and has 100")):
        view.camera.publish(frame)
        probe.wait_until(lambda cause=cause: cause in view.process.log_text)
    assert view.process_frame(to_image_message(airport.image, make_header(0, "camera"))).detections
    assert view.process_frame(
        to_image_message(airport.image, make_header(10**9, "camera"))
    ).detections
    probe.wait_until(lambda: probe.get_status("detector").get("refused") == "2")
    assert (
        "view north: frames on" in view.process.log_text and "zero stamps" in view.process.log_text
    )
    assert (
        "view north: stamps on" in view.process.log_text and "skewed by -" in view.process.log_text
    )


def test_camera_timeout_is_reported_with_the_resolved_topic_and_its_publishers(probe, detector):
    view = DetectorProcess(probe, topic="cam", qos=qos_profile_sensor_data, remap=["image:=cam"])
    probe.wait_until(lambda: "no frame" in probe.get_status("detector").get("message", ""))
    assert f"no frame for 5 s on {probe.namespace}/cam " in view.process.log_text
    assert f"publishers: {probe.namespace}/probe" in view.process.log_text
    assert "FASTRTPS_DEFAULT_PROFILES_FILE" in view.process.log_text


def test_overloaded_node_processes_the_newest_frame_and_counts_drops(probe, detector, airport):
    view = DetectorProcess(probe, parameters={"scale": 4})  # One inference spans many frames.
    for index in range(30):
        view.camera.publish(to_image_message(airport.image, probe.create_header(str(index))))
        time.sleep(0.005)
    probe.wait_until(lambda: view.results and view.results[-1].header.frame_id == "29")
    assert len(view.results) < 10
    probe.wait_until(lambda: probe.get_status("detector").get("frames") == str(len(view.results)))
    assert int(probe.get_status("detector")["dropped"]) == 30 - len(view.results)


def test_node_publishes_annotated_images_and_accepts_a_new_min_score(probe, detector, airport):
    view = DetectorProcess(probe)
    annotated_images = probe.collect_messages(Image, "annotated", wait_for_publisher=True)
    header = probe.create_header()
    view.process_frame(to_image_message(airport.image, header))
    probe.wait_until(lambda: annotated_images)
    assert annotated_images[0].header == header
    assert 0 < (to_rgb(annotated_images[0]) != airport.image).any(2).mean() < 0.2

    changes = [Parameter("min_score", value=value).to_parameter_msg() for value in (1, 7.0, None)]
    outcomes = probe.call_service(
        SetParameters, "detector/set_parameters", parameters=changes
    ).results
    assert [outcome.successful for outcome in outcomes] == [True, False, False]
    assert view.process_frame(to_image_message(airport.image, header)).detections == []


def test_node_without_autostart_follows_lifecycle_transitions(probe, detector, airport):
    probe.start_node("detector", {"autostart": False})

    def change_state(transition):
        request = Transition(id=transition)
        assert probe.call_service(ChangeState, "detector/change_state", transition=request).success

    assert probe.call_service(GetState, "detector/get_state").current_state.label == "unconfigured"
    results = probe.collect_messages(Detection2DArray, "detections")
    for count in (1, 2):
        change_state(Transition.TRANSITION_CONFIGURE)
        description = probe.call_service(DescribeModel, "detector/describe_model")
        assert description.identity == detector.model.identity
        change_state(Transition.TRANSITION_ACTIVATE)
        camera = probe.create_publisher(Image, "image")
        camera.publish(to_image_message(airport.image, probe.create_header()))
        probe.wait_until(lambda count=count: len(results) == count)
        change_state(Transition.TRANSITION_DEACTIVATE)
        probe.wait_until(lambda camera=camera: not camera.get_subscription_count())
        change_state(Transition.TRANSITION_CLEANUP)


def test_missing_model_exits_with_a_one_line_error(probe):
    process = probe.start_node("detector", {"model": "/no/such/model"})
    assert process.popen.wait(60) == 1
    assert process.log_text == "error: /no/such/model: no such file\n"

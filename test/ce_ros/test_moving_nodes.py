"""Real detector and fusion nodes, with a moving view as `ros2 bag play --loop` publishes it."""

import numpy as np
import pytest
from rclpy.qos import qos_profile_sensor_data
from vision_msgs.msg import Detection2DArray
from visualization_msgs.msg import Marker, MarkerArray

from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_ros.messages import to_nanoseconds
from ce_sim.airport import generate_airport
from flights import compute_position_errors, generate_flight_messages
from ros_harness import JAZZY_PREFIX

pytestmark = pytest.mark.nodes


def test_looping_flight_with_gimbal_produces_the_same_map_twice(probe, detector, tmp_path):
    """`detector` fills the compile cache, because the Jazzy environment has no torch."""
    airport = generate_airport(2_000_002, 560, aircraft=7)
    flight_messages = [
        (topic.removeprefix("/a/"), message)
        for topic, _, message in generate_flight_messages(
            airport, duration_seconds=4, clock_skew_seconds=0.2
        )
        if topic.startswith("/a/")
    ]
    navigation_topics = {
        "pose": "mavros/local_position/pose",
        "gimbal": "gimbal/attitude",
        "fix": "gps/fix",
    }
    settings = navigation_topics | {"camera_offset": 0.2, "threads": 1}
    probe.start_node(
        "detector", settings, namespace="a", remap=["image:=camera/image_raw"], prefix=JAZZY_PREFIX
    )
    fusion = probe.start_node(
        "fusion", {"views": ["a"], "output": str(tmp_path)}, prefix=JAZZY_PREFIX
    )
    maps = probe.collect_messages(Detection2DArray, "objects", wait_for_publisher=True)
    markers = probe.collect_messages(MarkerArray, "markers")
    detection_messages = probe.collect_messages(
        Detection2DArray, "a/detections", wait_for_publisher=True
    )
    message_types = {topic: type(message) for topic, message in flight_messages}
    publishers = {
        topic: probe.create_publisher(
            message_type, f"a/{topic}", qos_profile_sensor_data if "mavros" in topic else 50
        )
        for topic, message_type in message_types.items()
    }

    frames = [message for topic, message in flight_messages if "image" in topic]

    def play_flight():
        frame_count = len(detection_messages)
        for topic, message in flight_messages:
            publishers[topic].publish(message)
            frame_count += "image" in topic
            probe.wait_until(lambda: len(detection_messages) == frame_count)  # noqa: B023
            probe.spin_for(0.002)

    def get_fused_frame_count():
        return int(probe.get_status("fusion").get("frames", 0))

    # Observations are lost until the two nodes have discovered each other, so one pass warms up.
    play_flight()
    end_stamp = pytest.approx(to_nanoseconds(frames[-1].header.stamp), abs=10**7, rel=0)
    probe.wait_until(lambda: maps and to_nanoseconds(maps[-1].header.stamp) == end_stamp)
    for _ in range(2):  # The first status may have been sent before the last frame was fused.
        probe.clear_statuses()
        probe.wait_until(get_fused_frame_count)

    objects_by_pass = []
    for _ in range(2):
        expected_count = get_fused_frame_count() + len(frames)
        play_flight()
        probe.wait_until(lambda: get_fused_frame_count() == expected_count)  # noqa: B023
        probe.spin_for(0.7)
        objects_by_pass.append(
            [
                (detection.id, detection.results[0].hypothesis.class_id)
                for detection in maps[-1].detections
            ]
        )
    assert objects_by_pass[0] == objects_by_pass[1] and len(objects_by_pass[0]) >= 5
    assert markers[-1].markers[0].action == Marker.DELETEALL

    frame_without_pose = frames[0]
    frame_without_pose.header.stamp.sec += 60
    publishers["camera/image_raw/compressed"].publish(frame_without_pose)
    probe.wait_until(
        lambda: "frame not on the map" in probe.get_status("a/detector").get("message", "")
    )
    assert fusion.stop() == 0
    distances = compute_position_errors(ObjectMap.load(tmp_path / OBJECTS_FILE_NAME), airport)
    assert np.median(distances.min(1)) < 2

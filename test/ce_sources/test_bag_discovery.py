import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped, Quaternion
from nav_msgs.msg import Odometry
from rclpy.serialization import serialize_message
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import CameraInfo, NavSatFix

from ce_core.config.settings import NavigationSettings
from ce_core.errors import InputError
from ce_core.geometry.pose_buffer import PoseBuffer
from ce_ros.images import to_image_message
from ce_ros.messages import get_type_name, make_header
from ce_sources.bags.discovery import discover_views
from ce_sources.bags.reader import Bag

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
MESSAGES_BY_KEYWORD = {
    "image": to_image_message(np.zeros((8, 8, 3), np.uint8), make_header(1, "camera_optical")),
    "info": CameraInfo(),
    "odom": Odometry(child_frame_id="base_link"),
    "global": NavSatFix(latitude=47.0),
    "orientation": Quaternion(),
    "fix": NavSatFix(),
}


def make_message(type_name, *fields):
    return TYPESTORE.types[type_name.replace("/", "/msg/")](*fields)


def discover_views_in_topics(directory, topics, transforms=None):
    """Write a bag and discover its views. A topic's name determines its message type."""
    with Writer(directory / "bag", version=8) as writer:
        for topic in topics.split():
            base_name = topic.rpartition("/")[2]
            message = next(
                (value for key, value in MESSAGES_BY_KEYWORD.items() if key in base_name),
                PoseStamped(),
            )
            connection = writer.add_connection(
                topic, get_type_name(type(message)), typestore=TYPESTORE
            )
            writer.write(connection, 1, serialize_message(message))
        if transforms:
            type_name = "tf2_msgs/msg/TFMessage"
            data = TYPESTORE.serialize_cdr(TYPESTORE.types[type_name](transforms), type_name)
            writer.write(
                writer.add_connection("/tf_static", type_name, typestore=TYPESTORE), 1, data
            )
    return discover_views(Bag(directory / "bag"))[0]


def test_mavros_topics_are_selected_among_unrelated_topics(tmp_path):
    topics = """/camera/image_raw /camera/image_rect /camera/depth/image_raw /camera/camera_info
        /mavros/local_position/odom /mavros/local_position/pose /mavros/setpoint_position/local
        /mavros/vision_pose/pose /goal_pose /mavros/global_position/global
        /mavros/global_position/raw/fix"""
    assert discover_views_in_topics(tmp_path, topics) == {
        "camera": {
            "topic": "/camera/image_raw",
            "camera_info": "/camera/camera_info",
            "pose": "/mavros/local_position/pose",
            "fix": "/mavros/global_position/global",
        }
    }


def test_camera_does_not_use_pose_or_calibration_of_another_drone(tmp_path):
    topics = """/uav/one/left/image /uav/one/left/camera_info /uav/one/right/image /uav/one/pose
        /uav/two/image /uav/two/camera_info /uav/three/image /uav/three/camera_info
        /uav/three/odom"""
    poses = {
        view["topic"]: view.get("pose")
        for view in discover_views_in_topics(tmp_path, topics).values()
    }
    assert poses == {
        "/uav/one/left/image": "/uav/one/pose",
        "/uav/one/right/image": None,
        "/uav/two/image": None,
        "/uav/three/image": "/uav/three/odom",
    }


def test_stereo_camera_is_one_view_with_autopilot_pose_and_gimbal(tmp_path):
    topics = """/zed/left/image_rect_color /zed/left/camera_info /zed/rgb/image_rect_color
        /zed/rgb/camera_info /zed/stereo/image_rect_color /zed/odom /zed/pose
        /mavros/local_position/pose /mavros/mount_control/orientation /mavros/raw/fix"""
    assert discover_views_in_topics(tmp_path, topics) == {
        "zed": {
            "topic": "/zed/left/image_rect_color",
            "camera_info": "/zed/left/camera_info",
            "pose": "/mavros/local_position/pose",
            "gimbal": "/mavros/mount_control/orientation",
            "gimbal_frame": "level",
            "gimbal_axes": "frd",
        }
    }


def test_ambiguous_pose_topics_are_rejected(tmp_path):
    with pytest.raises(InputError, match="/d1/pose or /d2/pose"):
        discover_views_in_topics(tmp_path, "/cam/image /cam/camera_info /d1/pose /d2/pose")


def test_mount_is_composed_from_static_transforms(tmp_path):
    def make_transform(parent, child, x, quaternion):
        header = make_message(
            "std_msgs/Header", make_message("builtin_interfaces/Time", 0, 0), parent
        )
        fields = (
            make_message("geometry_msgs/Vector3", x, 0, 0),
            make_message("geometry_msgs/Quaternion", *quaternion),
        )
        return make_message(
            "geometry_msgs/TransformStamped",
            header,
            child,
            make_message("geometry_msgs/Transform", *fields),
        )

    tilted = make_transform(
        "base_link", "camera", 0.5, (0, np.sin(np.pi / 8), 0, np.cos(np.pi / 8))
    )
    optical = make_transform("camera", "camera_optical", 0, (-0.5, 0.5, -0.5, 0.5))
    (view,) = discover_views_in_topics(
        tmp_path, "/image /camera_info /odom", [tilted, optical]
    ).values()
    assert (view["mount"], view["mount_offset"]) == ([0, 45, 0], [0.5, 0, 0])
    pose_buffer = PoseBuffer(NavigationSettings(pose="/odom", fov=60, mount=view["mount"]))
    pose_buffer.add_pose(1, (0, 0, 50), (0, 0, 0, 1))
    ground_points = pose_buffer.get_viewpoint(1, 8, 8).project_to_ground(np.array([(4, 4)]))
    assert ground_points[0] == pytest.approx((50, 0))

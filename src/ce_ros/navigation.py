"""Subscribes to pose, gimbal, GNSS fix and calibration topics, and fills a `PoseBuffer`."""

from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped, Quaternion, QuaternionStamped
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, Imu, NavSatFix

from ce_core.config.settings import NavigationSettings
from ce_core.errors import InputError
from ce_core.geometry.camera_model import CameraModel
from ce_core.geometry.pose_buffer import PoseBuffer
from ce_ros.diagnostics import Diagnostics
from ce_ros.messages import get_type_name, to_nanoseconds
from ce_ros.node_process import create_periodic_timer

MESSAGE_TYPES_BY_ROLE: dict[str, tuple[type, ...]] = {
    "pose": (PoseStamped, Odometry, PoseWithCovarianceStamped),
    "gimbal": (QuaternionStamped, Quaternion, Imu),
    "fix": (NavSatFix,),
    "camera_info": (CameraInfo,),
}
"""The message types that each role accepts."""
_QUEUE_DEPTH = 200


def get_navigation_topics(settings: NavigationSettings, image_topic: str) -> dict[str, str]:
    """Return the topic of each configured role, for the camera on `image_topic`."""
    default_camera_info_topic = (
        image_topic.removesuffix("/compressed").rpartition("/")[0] + "/camera_info"
    )
    topics = {role: getattr(settings, role) for role in MESSAGE_TYPES_BY_ROLE}
    topics["camera_info"] = (
        "" if settings.fov else settings.camera_info or default_camera_info_topic
    )
    return {role: topic for role, topic in topics.items() if topic}


def add_navigation_message(
    pose_buffer: PoseBuffer, role: str, message: Any, image_topic: str
) -> None:
    stamp = to_nanoseconds(message.header.stamp) if hasattr(message, "header") else None
    if role == "camera_info":
        pose_buffer.camera_model = _unpack_camera_info(
            message, is_rectified="image_rect" in image_topic
        )
    elif role == "gimbal":
        quaternion = getattr(message, "quaternion", getattr(message, "orientation", message))
        pose_buffer.add_gimbal_attitude(
            stamp, (quaternion.x, quaternion.y, quaternion.z, quaternion.w)
        )
    elif role == "pose" and stamp is not None:
        pose = getattr(message.pose, "pose", message.pose)
        position, quaternion = pose.position, pose.orientation
        pose_buffer.add_pose(
            stamp,
            (position.x, position.y, position.z),
            (quaternion.x, quaternion.y, quaternion.z, quaternion.w),
        )
    elif stamp is not None and has_fix(message):
        pose_buffer.add_fix(stamp, message.latitude, message.longitude, message.altitude)


def has_fix(message: NavSatFix) -> bool:
    """Only STATUS_NO_FIX (-1) counts as no fix: many drivers leave the status at `unknown`."""
    return bool(message.status.status != -1 and abs(message.latitude) + abs(message.longitude) > 0)


def _unpack_camera_info(info: CameraInfo, *, is_rectified: bool) -> CameraModel:
    matrix = info.p.reshape(3, 4) if is_rectified else info.k.reshape(3, 3)
    roi = info.roi
    # CameraInfo's origin is the first pixel's centre, and CameraModel's is its top left corner.
    centre = matrix[0, 2] + 0.5 - roi.x_offset, matrix[1, 2] + 0.5 - roi.y_offset
    intrinsics = tuple(map(float, (matrix[0, 0], matrix[1, 1], *centre)))
    is_distorted = not is_rectified and (any(info.d) or info.distortion_model == "equidistant")
    is_zero_padded = info.distortion_model == "equidistant" and not any(info.d[4:])
    distortion = (
        (info.distortion_model, tuple(info.d[: 4 if is_zero_padded else None]))
        if is_distorted
        else ("", ())
    )
    return CameraModel(roi.width or info.width, roi.height or info.height, intrinsics, *distortion)


class NavigationSubscriber:
    """Subscribes to each topic once it has a publisher, with the publisher's type and QoS."""

    def __init__(self, node: Node, pose_buffer: PoseBuffer, diagnostics: Diagnostics) -> None:
        self._node, self._pose_buffer, self._diagnostics = node, pose_buffer, diagnostics
        self._image_topic = node.resolve_topic_name("image")
        self._topics = get_navigation_topics(pose_buffer.settings, self._image_topic)
        self._subscriptions: dict[str, tuple[tuple[Any, ...], Any]] = {}
        self._timer = create_periodic_timer(node, 0.2, self._update_subscriptions)
        self._update_subscriptions()

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        for _, subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)

    def _update_subscriptions(self) -> None:
        for role, topic in self._topics.items():
            publishers = self._node.get_publishers_info_by_topic(
                self._node.resolve_topic_name(topic)
            )
            supported_types = {
                get_type_name(message_type): message_type
                for message_type in MESSAGE_TYPES_BY_ROLE[role]
            }
            if publishers and publishers[0].topic_type not in supported_types:
                text = (
                    f"{topic} has type {publishers[0].topic_type}; "
                    f"{role} requires one of {', '.join(supported_types)}"
                )
                self._diagnostics.report_warning(role, text)
            elif publishers:
                self._subscribe(
                    role,
                    supported_types[publishers[0].topic_type],
                    [info.qos_profile for info in publishers],
                )

    def _subscribe(self, role: str, message_type: type, offered_profiles: list[QoSProfile]) -> None:
        is_reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in offered_profiles)
        is_latched = all(
            qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in offered_profiles
        )
        current_settings, current_subscription = self._subscriptions.get(role, ((), None))
        if current_settings == (message_type, is_reliable, is_latched):
            return
        if current_subscription:
            self._node.destroy_subscription(current_subscription)
        qos = QoSProfile(
            depth=_QUEUE_DEPTH,
            reliability=ReliabilityPolicy.RELIABLE
            if is_reliable
            else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL
            if is_latched
            else DurabilityPolicy.VOLATILE,
        )
        callback = partial(self._on_message, role)
        subscription = self._node.create_subscription(
            message_type, self._topics[role], callback, qos
        )
        self._subscriptions[role] = (message_type, is_reliable, is_latched), subscription

    def _on_message(self, role: str, message: Any) -> None:
        try:
            add_navigation_message(self._pose_buffer, role, message, self._image_topic)
        except InputError as error:
            self._diagnostics.report_warning(role, f"{role} refused: {error}")

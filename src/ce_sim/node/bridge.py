"""The `bridge` node: replaces `ros_gz_bridge` for Gazebo installations that lack it."""

import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point, Quaternion, Twist
from nav_msgs.msg import Odometry
from pydantic import Field
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image

from ce_core.config.settings import Settings
from ce_core.errors import InputError
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import run_node
from ce_ros.parameters import declare_settings
from ce_sim.gazebo.install import CondaGazebo
from ce_sim.gazebo.relay import GazeboRelay

_GAZEBO_TO_ROS_TYPES = {"Clock": Clock, "Image": Image, "Odometry": Odometry}


class Parameters(Settings):
    config_file: str = Field(
        default="", description="Path of a topic list in ros_gz_bridge's YAML format."
    )


class BridgeNode(Node):
    def __init__(self) -> None:
        super().__init__("bridge")
        entries = yaml.safe_load(Path(declare_settings(self, Parameters).config_file).read_bytes())
        topics = {
            entry["topic_name"]: entry["gz_type_name"].rpartition(".")[2] for entry in entries
        }
        self._topic_publishers = {}
        for topic, type_name in topics.items():
            if type_name == "Twist":
                self.create_subscription(Twist, topic, partial(self._on_velocity_command, topic), 1)
            else:
                self._topic_publishers[topic] = self.create_publisher(
                    _GAZEBO_TO_ROS_TYPES[type_name], topic, 20
                )
        self._relay = GazeboRelay(CondaGazebo.require_installation(), topics, os.environ)
        self._reader_thread = threading.Thread(target=self._forward_messages, daemon=True)
        self._reader_thread.start()
        Diagnostics(self, self._get_status)

    def _get_status(self) -> dict[str, object]:
        if not self._reader_thread.is_alive():
            raise InputError("the relay process for Gazebo's topics has exited")
        return {}

    def _on_velocity_command(self, topic: str, twist: Twist) -> None:
        vectors = {"linear": twist.linear, "angular": twist.angular}
        fields = {
            name: {"x": vector.x, "y": vector.y, "z": vector.z} for name, vector in vectors.items()
        }
        self._relay.publish(topic, fields)

    def _forward_messages(self) -> None:
        for topic, fields, data in self._relay:
            message = self._topic_publishers[topic].msg_type()
            if isinstance(message, Clock):
                message.clock = _parse_time(fields["sim"])
            else:
                message.header.stamp = _parse_time(fields["header"]["stamp"])
            if isinstance(message, Image):
                message.width, message.height = fields["width"], fields["height"]
                message.encoding, message.step = "rgb8", fields["step"]
                message.data.frombytes(data)
            elif isinstance(message, Odometry):
                message.pose.pose.position = Point(**_convert_to_floats(fields["pose"]["position"]))
                message.pose.pose.orientation = Quaternion(
                    **_convert_to_floats(fields["pose"]["orientation"])
                )
            self._topic_publishers[topic].publish(message)

    def destroy_node(self) -> None:
        self._relay.close()
        self._reader_thread.join()
        super().destroy_node()


def _parse_time(fields: dict[str, Any]) -> Time:
    return Time(sec=int(fields["sec"]), nanosec=fields["nsec"])


def _convert_to_floats(fields: dict[str, Any]) -> dict[str, float]:
    return {axis: float(value) for axis, value in fields.items()}


def main() -> None:
    run_node(BridgeNode)


if __name__ == "__main__":
    main()

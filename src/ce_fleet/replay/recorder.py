"""Writes a ROS 2 bag in MCAP format, including the message definitions for other tools."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cloud_edge
import vision_msgs
from cloud_edge import msg
from rclpy.node import Node
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from vision_msgs.msg import Detection2DArray
from visualization_msgs.msg import MarkerArray

from ce_core.config.fleet import Fleet
from ce_core.files import attach_path_to_errors
from ce_ros.messages import get_type_name

RECORDING_DIRECTORY_NAME = "recording"
"""The bag's directory, relative to a run's output directory."""
_QUEUE_DEPTH = 1000
_VIEW_TOPIC_TYPES = {
    "detections": Detection2DArray,
    "observation": msg.Observation,
    "labels": msg.Labels,
    "transfer": msg.Transfer,
    "patch_report": msg.PatchReport,
}
_FLEET_TOPIC_TYPES = {
    "fused": Detection2DArray,
    "objects": Detection2DArray,
    "markers": MarkerArray,
    "agreement": msg.Agreement,
}


def get_output_topics(fleet: Fleet) -> dict[str, type]:
    """Return the message type of each topic that the fleet publishes, by absolute name."""
    view_topics = {
        f"/{view}/{topic}": message_type
        for view in fleet.views
        for topic, message_type in _VIEW_TOPIC_TYPES.items()
    }
    return view_topics | {
        f"/{topic}": message_type for topic, message_type in _FLEET_TOPIC_TYPES.items()
    }


class BagRecorder:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._type_store = writer, get_typestore(Stores.ROS2_JAZZY)
        self._connections: dict[str, Connection] = {}
        for package in (cloud_edge, vision_msgs):
            name = package.__name__
            # The ament index needs a sourced ROS environment, which a pip install lacks.
            prefixes = Path(package.__file__).parents
            directories = (prefix / "share" / name / "msg" for prefix in prefixes)
            for path in sorted(next(filter(Path.is_dir, directories)).glob("*.msg")):
                self._type_store.register(
                    get_types_from_msg(path.read_text(), f"{name}/msg/{path.stem}")
                )

    def write_message(self, topic: str, message_type: type, time_ns: int, data: bytes) -> None:
        if topic not in self._connections:
            type_name = get_type_name(message_type)
            self._connections[topic] = self._writer.add_connection(
                topic, type_name, typestore=self._type_store
            )
        with attach_path_to_errors(self._writer.path):
            self._writer.write(self._connections[topic], time_ns, data)

    def record_topics(
        self, node: Node, message_types: Mapping[str, type], get_time_ns: Callable[[], int]
    ) -> None:
        def record_message(topic: str, data: bytes) -> None:
            self.write_message(topic, message_types[topic], get_time_ns(), data)

        for topic, message_type in message_types.items():
            callback = partial(record_message, topic)
            node.create_subscription(message_type, topic, callback, _QUEUE_DEPTH, raw=True)


@contextmanager
def open_recorder(bag_directory: Path) -> Iterator[BagRecorder]:
    """The bag is finalised on exit, even after an exception."""
    writer = Writer(bag_directory, version=8, storage_plugin=StoragePlugin.MCAP)
    with attach_path_to_errors(bag_directory):
        writer.open()
    try:
        yield BagRecorder(writer)
    finally:
        with attach_path_to_errors(bag_directory):
            writer.close()

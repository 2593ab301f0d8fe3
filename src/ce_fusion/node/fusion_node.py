"""Connects `FusionService` to ROS parameters, topics and timers."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from cloud_edge import msg
from pydantic import Field
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from vision_msgs.msg import Detection2DArray
from visualization_msgs.msg import MarkerArray

from ce_core.config.settings import FusionSettings, PresetSettings, ViewFusionSettings
from ce_core.errors import InputError, format_error
from ce_fusion.node.conversion import FusionOutputPacker
from ce_fusion.service import FusionOutput, FusionService
from ce_ros import messages
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import create_periodic_timer, run_node
from ce_ros.parameters import ViewListSettings, declare_key, declare_settings
from ce_ros.post import Post

_SAVE_PERIOD_SECONDS = 5.0
_LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Parameters(FusionSettings, PresetSettings):
    output: str = Field(default="out", description="Output directory for the map's GeoJSON files.")


class FusionNode(Node):
    def __init__(self) -> None:
        super().__init__("fusion")
        views = declare_settings(self, ViewListSettings).views
        settings = declare_settings(self, Parameters)
        view_settings = {
            view: declare_settings(self, ViewFusionSettings, f"view.{view}.") for view in views
        }
        self._diagnostics = Diagnostics(self, self._get_status)
        self._post = Post(self, declare_key(self), self._diagnostics.report_warning)
        self._fusion_service = FusionService(
            view_settings,
            settings,
            settings.preset,
            Path(settings.output).expanduser(),
            self._diagnostics.report_warning,
        )
        self._output_packer = FusionOutputPacker(settings.frame_id)
        self._publishers_by_topic: dict[str, Any] = {
            "fused": self.create_publisher(Detection2DArray, "fused", 10),
            "objects": self.create_publisher(Detection2DArray, "objects", _LATCHED_QOS),
            "markers": self.create_publisher(MarkerArray, "markers", _LATCHED_QOS),
            "agreement": self._post.publisher(msg.Agreement, "agreement"),
        }
        for topic in (f"{view}/labels" for view in views):
            self._publishers_by_topic[topic] = self._post.publisher(msg.Labels, topic)
        for view in views:
            callback = partial(self._on_observation, view)
            self._post.create_subscription(msg.Observation, f"{view}/observation", callback)
        create_periodic_timer(self, min(settings.deadline / 5, 0.1), self._process_timeouts)
        create_periodic_timer(self, _SAVE_PERIOD_SECONDS, self._save_map)

    def _on_observation(self, view: str, message: msg.Observation) -> None:
        if message.view != view:
            raise InputError(f"view={message.view!r} does not match the topic's view {view!r}")
        observation = messages.unpack_observation(message)
        self._publish_outputs(self._fusion_service.add_observation(observation, time.monotonic()))

    def _process_timeouts(self) -> None:
        self._publish_outputs(self._fusion_service.process_timeouts(time.monotonic()))

    def _publish_outputs(self, outputs: list[FusionOutput]) -> None:
        for output in outputs:
            for topic, message in self._output_packer.pack_output(output).items():
                self._publishers_by_topic[topic].publish(message)

    def _get_status(self) -> dict[str, object]:
        status = self._fusion_service.get_status(time.monotonic())
        return status | {"refused_messages": self._post.rejected_count}

    def _save_map(self) -> None:
        try:
            self._fusion_service.save_map()
        except OSError as error:
            self._diagnostics.report_warning("save", format_error(error))

    def destroy_node(self) -> None:
        self._save_map()
        super().destroy_node()


def main() -> None:
    run_node(FusionNode)

"""The detector node's publishers, shared by its session and its services."""

from cloud_edge import msg
from rclpy.node import Node
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from ce_core.protocols import PatchReport, PatchStatus
from ce_ros import messages
from ce_ros.diagnostics import Diagnostics
from ce_ros.post import Post


class DetectorPublishers:
    def __init__(self, node: Node, post: Post, diagnostics: Diagnostics) -> None:
        self._logger, self._diagnostics = node.get_logger(), diagnostics
        self.detections = node.create_publisher(Detection2DArray, "detections", 10)
        self.annotated = node.create_publisher(Image, "annotated", 1)
        self.observation = post.publisher(msg.Observation, "observation")
        self.patch_report = post.publisher(msg.PatchReport, "patch_report")

    def publish_report(self, report: PatchReport) -> None:
        """Log and publish `report`, with a warning if it needs an operator's attention."""
        text = f"{report.remedy} patch {report.class_name}".strip() + f": {report.reason}"
        self._logger.info(text)
        if report.status in (PatchStatus.TOO_FEW_LOCATIONS, PatchStatus.FAILED):
            self._diagnostics.report_warning(report.reason, f"view {report.view}: {text}")
        self.patch_report.publish(messages.pack_report(report))

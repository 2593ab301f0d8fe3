"""The `detectors` executable: several views' detector nodes in one process."""

from pydantic import Field
from rclpy.node import Node

from ce_core.config.settings import OptionalTopic, Settings
from ce_detector.node.lifecycle import DetectorNode
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import run_node
from ce_ros.parameters import ViewListSettings, declare_settings


class _CameraSettings(Settings):
    topic: OptionalTopic = Field(
        default="", description="Camera topic. Empty selects `image` in the view's namespace."
    )


class DetectorPoolNode(Node):
    """Each view's node has the same name, topics and parameters as in a separate process."""

    def __init__(self) -> None:
        super().__init__("detectors")
        self.detectors: list[DetectorNode] = []
        for view in declare_settings(self, ViewListSettings).views:
            rules = ["__node:=detector", f"__ns:={self.get_namespace().rstrip('/')}/{view}"]
            if topic := declare_settings(self, _CameraSettings, f"view.{view}.").topic:
                rules.append(f"image:={topic}")
            arguments = [argument for rule in rules for argument in ("--remap", rule)]
            self.detectors.append(DetectorNode(["--ros-args", *arguments]))
        Diagnostics(self, lambda: {"views": len(self.detectors)})

    def destroy_node(self) -> None:
        for detector in self.detectors:
            detector.destroy_node()
        super().destroy_node()


def main() -> None:
    run_node(DetectorPoolNode, lambda pool: pool.detectors)


if __name__ == "__main__":
    main()

"""The `edge` node: it forwards a round to its UAVs and averages their replies, without torch."""

from pathlib import Path

from pydantic import Field
from rclpy.node import Node

from ce_core.config.fleet import ViewName
from ce_core.config.settings import Settings
from ce_pruning.blobs import BlobStore
from ce_pruning.node.child import RoundWorker
from ce_pruning.node.link import PeerLink
from ce_pruning.node.parent import RoundCoordinator
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import run_node
from ce_ros.parameters import declare_settings


class Parameters(Settings):
    uavs: tuple[ViewName, ...] = Field(default=(), min_length=1, description="Its UAVs' names.")
    folder: str = Field(default="", min_length=1, description="Directory for relayed files.")


class EdgeNode(Node):
    def __init__(self) -> None:
        super().__init__("edge")
        parameters = declare_settings(self, Parameters)
        link = PeerLink(self, BlobStore(Path(parameters.folder).expanduser() / "files"))
        diagnostics = Diagnostics(self, lambda: self._round_worker.get_status())
        coordinator = RoundCoordinator(
            link, {name: [name] for name in parameters.uavs}, diagnostics.report_warning
        )
        self._round_worker = RoundWorker(link, "cloud", coordinator.gather_replies)

    def destroy_node(self) -> None:
        self._round_worker.close()
        super().destroy_node()


def main() -> None:
    run_node(EdgeNode)


if __name__ == "__main__":
    main()

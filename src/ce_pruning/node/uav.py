"""The `uav` node: it ranks and fine-tunes on its own images."""

import os
from pathlib import Path
from typing import Any, Literal

import cv2
from pydantic import Field
from rclpy.node import Node

from ce_core.config.fleet import ViewName
from ce_core.config.settings import Settings
from ce_core.errors import InputError
from ce_pruning.blobs import BlobStore
from ce_pruning.data_partition import ClientDataset, partition_indices
from ce_pruning.node.child import RoundWorker
from ce_pruning.node.link import PeerLink
from ce_pruning.node.round_context import RoundContext
from ce_pruning.node.view import DetectorClient
from ce_pruning.rounds import RoundParameters, RoundReply, RoundRequest
from ce_pruning.tasks import PruningTask
from ce_pruning.uav import PruningClient
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import run_node
from ce_ros.parameters import declare_settings

# Fraction of the timeout after which no batch starts, so that the last one can finish.
_WORK_TIME_FRACTION = 0.85


class Parameters(Settings):
    edge: ViewName = Field(default="edge", description="Its edge's name.")
    folder: str = Field(default="", min_length=1, description="Directory for downloaded files.")
    data: str = Field(default="", description="Labelled images; empty uses detector frames.")
    shares: int = Field(default=1, ge=1, le=256, description="Number of partitions of `data`.")
    share: int = Field(default=0, ge=0, le=255, description="This UAV's partition, from 0.")
    skew: float = Field(default=0.0, ge=0, description="Dirichlet concentration; 0 splits evenly.")
    patch_dir: str = Field(default="", description="patch_dir of the detector of the same name.")
    budget: int = Field(default=0, ge=0, description="Samples in a round; 0 sets no limit.")
    device: Literal["auto", "cpu", "cuda", "reference"] = Field(
        default="auto", description="Compute device, as for the detector."
    )
    threads: int = Field(default=0, ge=0, le=1024, description="CPU threads; 0 uses every core.")


class UavNode(Node):
    def __init__(self) -> None:
        super().__init__("uav")
        self._node_parameters = parameters = declare_settings(self, Parameters)
        if (
            bool(parameters.data) == bool(parameters.patch_dir)
            or parameters.share >= parameters.shares
        ):
            raise InputError(
                f"exactly one of data={parameters.data!r} and patch_dir={parameters.patch_dir!r} "
                f"must be set, and share={parameters.share} must be below "
                f"shares={parameters.shares}"
            )
        link = PeerLink(self, BlobStore(Path(parameters.folder).expanduser() / "files"))
        self._detector_client = None
        if parameters.patch_dir:
            # Detection has priority over pruning. Threads started below inherit this niceness.
            os.nice(19)
            self._detector_client = DetectorClient(
                self, link.key, Path(parameters.patch_dir).expanduser()
            )
        cv2.setNumThreads(1)
        self._pruning_client = PruningClient(
            link.name,
            link.blob_store,
            self._load_dataset,
            budget=parameters.budget,
            device=parameters.device,
            threads=parameters.threads,
            deploy_model=self._deploy_model,
        )
        self._round_worker = RoundWorker(link, parameters.edge, self._handle_request)
        Diagnostics(self, self._round_worker.get_status)

    def destroy_node(self) -> None:
        self._round_worker.close()
        super().destroy_node()

    def _handle_request(
        self, round_request: RoundRequest, _blob_name: str, round_context: RoundContext
    ) -> RoundReply:
        self._round_context = round_context
        return self._pruning_client.handle_request(
            round_request,
            lambda: (
                round_context.remaining_seconds
                < (1 - _WORK_TIME_FRACTION) * round_context.timeout_seconds
            ),
        )

    def _load_dataset(self, task: PruningTask, parameters: RoundParameters) -> ClientDataset:
        if self._detector_client:
            return self._detector_client.fetch_dataset(task.spec.classes, self._round_context)
        node_parameters = self._node_parameters
        data = task.load_data(Path(node_parameters.data).expanduser(), for_evaluation=False)
        indices = partition_indices(
            data.labels, node_parameters.shares, node_parameters.skew, parameters.seed
        )[node_parameters.share]
        return ClientDataset.from_indices(data, indices, use_holdout=parameters.holds_out)

    def _deploy_model(self, model: Any, parameters: RoundParameters) -> str:
        if self._detector_client is None:
            raise InputError("cannot deploy the model: this UAV has no detector")
        return self._detector_client.deploy_model(model, parameters.tolerance, self._round_context)


def main() -> None:
    run_node(UavNode)


if __name__ == "__main__":
    main()

"""The `cloud` node: it coordinates a run, writes the model and `result.json`, and exits."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import Field
from rclpy.node import Node

from ce_core.config.fleet import ViewName
from ce_core.config.settings import PresetSettings, PruningSettings, Settings
from ce_core.config.topology import RESULT_FILE_NAME
from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_core.output_kinds import PRUNED_MODEL
from ce_core.outputs import check_output_files
from ce_detector import BUNDLED_MODEL
from ce_pruning.blobs import BlobStore
from ce_pruning.node.link import PeerLink
from ce_pruning.node.parent import RoundCoordinator
from ce_pruning.node.round_context import RoundContext
from ce_pruning.result import run_pruning
from ce_pruning.rounds import RoundReply, RoundRequest
from ce_pruning.session import PruningSession
from ce_pruning.tasks import load_task
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import create_periodic_timer, get_process_start_time, run_node
from ce_ros.parameters import declare_settings


class Parameters(PresetSettings):
    model: str = Field(default="", description="Model file; empty selects the bundled model.")
    out: str = Field(default="", min_length=1, description="The model file to write.")
    val: str = Field(default="", description="Validation data; empty uses UAV holdout sets.")
    folder: str = Field(default="", min_length=1, description="Checkpoint and result directory.")
    edges: tuple[ViewName, ...] = Field(default=(), min_length=1, description="The edges' names.")
    live: bool = Field(default=False, description="Offer the result to the UAVs' detectors.")
    data_id: str = Field(default="", description="Identifies the data set in the checkpoint.")
    device: str = Field(default="auto", description="Compute device, as for the detector.")


class EdgeMembers(Settings):
    uavs: tuple[ViewName, ...] = Field(default=(), min_length=1, description="The edge's UAVs.")


class CloudNode(Node):
    def __init__(self) -> None:
        super().__init__("cloud")
        self._node_parameters = declare_settings(self, Parameters)
        self._settings = declare_settings(self, PruningSettings)
        self._uavs_by_edge = {
            edge: declare_settings(self, EdgeMembers, f"edge.{edge}.").uavs
            for edge in self._node_parameters.edges
        }
        self._output_directory = Path(self._node_parameters.folder).expanduser()
        self._link = PeerLink(self, BlobStore(self._output_directory / "files"))
        self._session: PruningSession | None = None
        self._round_context: RoundContext | None = None
        self._round_type = "starting"
        self._last_message = ""
        self._shutdown_event = threading.Event()
        diagnostics = Diagnostics(self, self._get_status)
        self._coordinator = RoundCoordinator(
            self._link, self._uavs_by_edge, diagnostics.report_warning
        )
        self._thread_pool = ThreadPoolExecutor(1)
        self._run_future = self._thread_pool.submit(self._run_pruning)
        create_periodic_timer(self, 0.1, self._exit_when_done)

    def destroy_node(self) -> None:
        self._shutdown_event.set()
        if self._round_context:
            self._round_context.is_cancelled = True
        self._thread_pool.shutdown()
        super().destroy_node()

    def _run_pruning(self) -> dict[str, Any]:
        parameters = self._node_parameters
        model_path, output_path = (
            Path(parameters.model or BUNDLED_MODEL).expanduser(),
            Path(parameters.out).expanduser(),
        )
        check_output_files([output_path], PRUNED_MODEL, [model_path])
        task = load_task(model_path, parameters.device, 0)
        if parameters.live and task.kind != "detector":
            raise InputError(
                f"{model_path}: is a classifier, so live=true is invalid; set the UAVs' data"
            )
        self._session = PruningSession(
            task,
            self._settings,
            [name for uavs in self._uavs_by_edge.values() for name in uavs],
            self._send_request,
            self._output_directory,
            validation_data=task.load_data(Path(parameters.val).expanduser(), for_evaluation=True)
            if parameters.val
            else None,
            job_id=f"{parameters.preset} {parameters.val} {parameters.data_id}",
            start_time=get_process_start_time(),
            log=self._log_progress,
        )
        return run_pruning(
            self._session, output_path, preset=parameters.preset, deploy=parameters.live
        )

    def _send_request(self, round_request: RoundRequest, timeout_seconds: float) -> RoundReply:
        parameters, self._round_type = round_request.parameters, round_request.parameters.work
        self._round_context = RoundContext(
            "cloud",
            parameters.run,
            parameters.round,
            round_request.snapshot.identity,
            timeout_seconds,
        )
        self._round_context.is_cancelled |= self._shutdown_event.is_set()
        blob_name = self._link.blob_store.write_blob(round_request.encode())
        reply = self._coordinator.gather_replies(
            round_request, blob_name, self._round_context, in_cloud=True
        )
        if self._shutdown_event.is_set():
            raise InterruptedError
        return reply

    def _log_progress(self, text: str) -> None:
        self._last_message = text
        self.get_logger().info(text)

    def _get_status(self) -> dict[str, object]:
        if (session := self._session) is None:
            return {"work": self._round_type}
        return {
            "work": self._round_type,
            "round": session.record.round,
            "progress": f"{session.progress:.3f}",
            "filters_pruned": f"{session.pruned_filter_fraction:.3f}",
            "absent": ", ".join(sorted(session.client_sampler.unresponsive_uavs)),
            "last_message": self._last_message,
        }

    def _exit_when_done(self) -> None:
        if self._run_future.done():
            result = self._run_future.result()
            write_atomically(
                self._output_directory / RESULT_FILE_NAME, json.dumps(result, indent=2).encode()
            )
            assert self._session is not None
            self._session.delete_checkpoint()
            for view, text in result["views"].items():
                self._log_progress(f"{view}: {text}")
            self._log_progress(f"wrote {self._node_parameters.out}")
            raise SystemExit


def main() -> None:
    run_node(CloudNode)


if __name__ == "__main__":
    main()

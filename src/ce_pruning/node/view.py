"""Client of the detector on the same drone. Frames and models are exchanged as local files."""

import time
from pathlib import Path
from typing import Any

from cloud_edge import srv
from rclpy.node import Node

from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.keys import Key
from ce_detector.patching.frame_export import import_frames
from ce_detector.patching.model_history import CANDIDATE_MODEL_FILE, EXPORTED_FRAMES_FILE
from ce_pruning.data_partition import ClientDataset
from ce_pruning.node.round_context import RoundContext
from ce_pruning.tasks.detection import FrameDataset
from ce_ros.calls import Caller

_RESPONSE_TIMEOUT_SECONDS = 15.0
_SERVICE_TYPES = {
    "describe_model": srv.DescribeModel,
    "lend_frames": srv.LendFrames,
    "swap_model": srv.SwapModel,
}


class DetectorClient:
    def __init__(self, node: Node, key: Key, patch_directory: Path) -> None:
        self._patch_directory = patch_directory
        self._node_name = f"{node.get_namespace().rpartition('/')[0]}/{node.get_name()}/detector"
        self._callers = {
            name: Caller(node, key, service_type, f"{self._node_name}/{name}")
            for name, service_type in _SERVICE_TYPES.items()
        }

    def fetch_dataset(self, classes: tuple[str, ...], round_context: RoundContext) -> ClientDataset:
        """Held-out frames are never trained on, since the detector validates new models on them."""
        self._call_and_wait("lend_frames", round_context)
        training_frames, holdout_frames = import_frames(
            self._patch_directory / EXPORTED_FRAMES_FILE, classes
        )
        return ClientDataset(FrameDataset(training_frames), FrameDataset(holdout_frames))

    def deploy_model(self, model: Model, tolerance: float, round_context: RoundContext) -> str:
        model.save(self._patch_directory / CANDIDATE_MODEL_FILE)
        self._call_and_wait("swap_model", round_context, model=model.identity, tolerance=tolerance)
        return f"runs {self._call_service('describe_model', round_context).identity}"

    def _call_and_wait(self, service: str, round_context: RoundContext, **fields: Any) -> None:
        response = self._call_service(service, round_context, **fields)
        if not response.started:
            raise InputError(response.message)
        while (description := self._call_service("describe_model", round_context)).changing:
            time.sleep(0.2)
        if description.failure:
            raise InputError(description.failure)

    def _call_service(self, service: str, round_context: RoundContext, **fields: Any) -> Any:
        request = _SERVICE_TYPES[service].Request(**fields)
        try:
            return round_context.call_with_retries(
                self._callers[service], request, _RESPONSE_TIMEOUT_SECONDS, []
            )
        except InputError as error:
            raise InputError(f"{self._node_name}: {error}; is the fleet running?") from error

"""A client for the services of one view's detector in a running fleet."""

import json
import time
from typing import Any

from cloud_edge import srv

from ce_core.errors import InputError
from ce_core.formats.patch_file import Patch
from ce_core.keys import Key
from ce_fleet.supervisor.running_fleet import RunningFleet
from ce_ros.calls import Caller

_RESPONSE_TIMEOUT_SECONDS, _RETRY_INTERVAL_SECONDS = 15, 3
_MODEL_CHANGE_TIMEOUT_SECONDS = 600.0  # allows compiling the paper architecture on a small board
_SERVICE_TYPES = {
    "describe_model": srv.DescribeModel,
    "apply_patch": srv.ApplyPatch,
    "revert_patch": srv.RevertPatch,
    "get_patch": srv.GetPatch,
    "swap_model": srv.SwapModel,
    "change_parameters": srv.ChangeParameters,
}


class RemoteView:
    def __init__(self, running_fleet: RunningFleet, key: Key, namespace: str, view: str) -> None:
        self._running_fleet, self.name = running_fleet, view
        self._node_name = "/" + f"{namespace.strip('/')}/{view}/detector".lstrip("/")
        self._callers = {
            name: Caller(running_fleet.node, key, service_type, f"{self._node_name}/{name}")
            for name, service_type in _SERVICE_TYPES.items()
        }

    def describe_model(self) -> Any:
        description = self._call_service("describe_model", srv.DescribeModel.Request())
        if not description.identity:
            raise InputError(f"view {self.name}: the detector is not configured")
        return description

    def list_patch_ids(self) -> list[str]:
        return list(self.describe_model().patches)

    def get_patch(self, patch_id: str) -> Patch:
        response = self._call_service("get_patch", srv.GetPatch.Request(id=patch_id))
        if not response.data:
            raise InputError(f"view {self.name}: {response.message}")
        return Patch.decode(response.data.tobytes())

    def apply_patch(self, patch: Patch) -> None:
        request = srv.ApplyPatch.Request()
        request.data.frombytes(patch.encode())
        self._request_model_change("apply_patch", request)

    def revert_patch(self, patch_id: str) -> None:
        self._request_model_change("revert_patch", srv.RevertPatch.Request(id=patch_id))

    def restore_previous_model(self) -> None:
        self._request_model_change("swap_model", srv.SwapModel.Request())

    def set_parameters(self, values: dict[str, Any]) -> None:
        request = srv.ChangeParameters.Request(parameters=json.dumps(values))
        response = self._call_service("change_parameters", request)
        if not response.successful:
            raise InputError(f"view {self.name}: {response.message}")

    def _request_model_change(self, service_name: str, request: Any) -> None:
        response = self._call_service(service_name, request)
        deadline = time.monotonic() + _MODEL_CHANGE_TIMEOUT_SECONDS
        if not response.started:
            raise InputError(f"view {self.name}: {response.message}")
        while (description := self.describe_model()).changing:
            if time.monotonic() > deadline:
                raise InputError(
                    f"view {self.name}: {service_name} did not finish within "
                    f"{_MODEL_CHANGE_TIMEOUT_SECONDS:.0f} s"
                )
            self._running_fleet.spin_until(lambda: False, 0.1)
        if description.failure:
            raise InputError(f"view {self.name}: {description.failure}")

    def _call_service(self, service_name: str, request: Any) -> Any:
        """A response is lost if the server has not yet discovered this client. The call is
        therefore retried until it has received an authentication challenge, before which the
        server cannot have executed it."""
        caller = self._callers[service_name]
        if self._running_fleet.spin_until(
            caller.client.service_is_ready, _RESPONSE_TIMEOUT_SECONDS
        ):
            future = caller.call(request)
            for _ in range(_RESPONSE_TIMEOUT_SECONDS // _RETRY_INTERVAL_SECONDS):
                if self._running_fleet.spin_until(future.done, _RETRY_INTERVAL_SECONDS):
                    if error := future.exception():
                        raise InputError(f"view {self.name}: {error}")
                    return future.result()
                if not caller.has_challenge:
                    future.cancel()
                    future = caller.call(request)
        raise InputError(
            f"view {self.name}: no response from {self._node_name}; is the fleet running?"
        )

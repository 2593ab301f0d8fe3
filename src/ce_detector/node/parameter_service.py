"""Restricts changes of a running detector's parameters to holders of the fleet's key."""

import json
from typing import Any

from cloud_edge import srv
from rcl_interfaces.msg import SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from ce_core.config.settings import Settings
from ce_core.errors import InputError
from ce_core.keys import Key
from ce_ros.calls import create_signed_service
from ce_ros.parameters import read_settings

PUBLIC_PARAMETERS = frozenset({"min_score"})
"""Needs no key: it only filters `detections` and `annotated`, which no fleet node reads."""


class ParameterService:
    """Serves the signed `~/change_parameters`, and rejects ROS's unsigned `~/set_parameters`.

    Create it after the parameters of `settings_class` are declared, since a declaration also
    runs the callback. The node needs a single-threaded executor.
    """

    def __init__(self, node: Node, key: Key, settings_class: type[Settings]) -> None:
        self._node, self._settings_class = node, settings_class
        self._is_authenticated = False
        node.add_on_set_parameters_callback(self._check_authentication)
        create_signed_service(
            node, key, srv.ChangeParameters, "~/change_parameters", self._change_parameters
        )

    def _check_authentication(self, parameters: list[Parameter]) -> SetParametersResult:
        protected_names = [
            parameter.name for parameter in parameters if parameter.name not in PUBLIC_PARAMETERS
        ]
        if protected_names and not self._is_authenticated:
            reason = (
                f"{protected_names[0]} needs the fleet's key; use `ce set` or ~/change_parameters"
            )
            return SetParametersResult(successful=False, reason=reason)
        return SetParametersResult(successful=True)

    def _change_parameters(self, request: Any, response: Any) -> None:
        changes = _parse_changes(request.parameters)
        if unknown_names := changes.keys() - self._settings_class.model_fields.keys():
            raise InputError(f"parameter {min(unknown_names)}: is unknown or read-only")
        # Validation also converts each value to its field's type, as a ROS array requires.
        values = read_settings(self._node, self._settings_class, changes=changes).model_dump(
            mode="json"
        )
        self._is_authenticated = True
        try:
            result = self._node.set_parameters_atomically(
                [Parameter(name, value=values[name]) for name in changes]
            )
        finally:
            self._is_authenticated = False
        response.successful, response.message = result.successful, result.reason
        if result.successful:
            self._node.get_logger().info(f"parameters changed: {json.dumps(changes)}")


def _parse_changes(text: str) -> dict[str, Any]:
    try:
        changes = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"parameters: invalid JSON: {error}") from error
    if not isinstance(changes, dict):
        raise InputError("parameters: expected a JSON object of names and values")
    return changes

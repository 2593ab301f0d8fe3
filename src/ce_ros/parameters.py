"""ROS parameters, declared from the same settings classes that the fleet file uses."""

from typing import Any

from pydantic import Field, ValidationError
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from ce_core.config.fleet import ViewName, format_validation_error
from ce_core.config.settings import Settings
from ce_core.errors import InputError
from ce_core.keys import Key, load_key


class ViewListSettings(Settings):
    views: tuple[ViewName, ...] = Field(
        default=(), min_length=1, description="Names of the views, which are their namespaces."
    )


class KeyFileSettings(Settings):
    key: str = Field(default="", description="Path of the fleet's key file. Empty uses ROS_HOME's.")


def declare_key(node: Node) -> Key:
    return load_key(declare_settings(node, KeyFileSettings).key)


def declare_settings[S: Settings](
    node: Node, settings_type: type[S], prefix: str = "", *, read_only: bool = True
) -> S:
    """Declare each field as a parameter, and return the validated values."""
    for name, field in settings_type.model_fields.items():
        descriptor = ParameterDescriptor(
            description=field.description or "",
            additional_constraints=", ".join(map(repr, field.metadata)),
            read_only=read_only,
            dynamic_typing=True,  # accepts `scale:=1` as well as `scale:=1.0`
        )
        default = None if field.default == () else field.default
        node.declare_parameter(prefix + name, default, descriptor)

    def validate_changes(changes: list[Parameter]) -> SetParametersResult:
        if any(change.value is None for change in changes):  # rclpy would undeclare it
            return SetParametersResult(successful=False, reason="a parameter cannot be deleted")
        try:
            read_settings(
                node, settings_type, prefix, {change.name: change.value for change in changes}
            )
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    if not read_only:
        node.add_on_set_parameters_callback(validate_changes)
    return read_settings(node, settings_type, prefix)


def read_settings[S: Settings](
    node: Node, settings_type: type[S], prefix: str = "", changes: dict[str, Any] | None = None
) -> S:
    values = {}
    for name, field in settings_type.model_fields.items():
        value = (changes or {}).get(prefix + name, node.get_parameter(prefix + name).value)
        values[name] = field.default if value is None else value
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        raise InputError(f"parameter {prefix}{format_validation_error(error)}") from error

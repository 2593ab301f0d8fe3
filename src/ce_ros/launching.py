"""Builds the launch descriptions of the fleet, drone, ground and prune launch files."""

import atexit
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch_ros.actions import Node

from ce_core.config.deployment import NodeSpec, compose_detectors, create_node_specs
from ce_core.config.fleet import CLOUD_NODE_NAME, Fleet, load_fleet
from ce_core.config.topology import create_pruning_specs, get_node_hosts
from ce_core.outputs import claim_fleet_directory
from ce_ros.transport import prepare_transport_environment

Role = Literal["fleet", "drone", "ground", "prune"]

_ARGUMENTS = {
    "namespace": ("", "Namespace prefix for every node and topic of the fleet."),
    "params_file": ("", "A ROS parameter file, whose values override the fleet file's."),
    "log_level": ("info", "Log level of every node."),
}
_BOOLEAN_ARGUMENTS = {
    "use_sim_time": ("false", "Take the time from /clock."),
    "autostart": ("true", "Configure and activate the detectors."),
    "use_respawn": ("false", "Restart a node whose process exits."),
}


def create_launch_description(role: Role) -> LaunchDescription:
    entries = [DeclareLaunchArgument("fleet", description="Path of the fleet file.")]
    if role == "drone":
        description = "Comma-separated names of the views on this drone."
        entries.append(DeclareLaunchArgument("view", description=description))
    if role == "prune":
        description = "Comma-separated names of the nodes on this host. Empty starts all."
        entries.append(DeclareLaunchArgument("nodes", default_value="", description=description))
    for name, (default, description) in _ARGUMENTS.items():
        entries.append(DeclareLaunchArgument(name, default_value=default, description=description))
    for name, (default, description) in _BOOLEAN_ARGUMENTS.items():
        choices = ["true", "false", "True", "False"]
        entries.append(
            DeclareLaunchArgument(
                name, default_value=default, description=description, choices=choices
            )
        )
    return LaunchDescription([*entries, OpaqueFunction(function=_create_node_actions, args=[role])])


def _select_node_specs(
    fleet: Fleet, role: Role, launch_arguments: dict[str, str]
) -> list[NodeSpec]:
    def parse_names(argument: str) -> list[str]:
        return [name.strip() for name in launch_arguments[argument].split(",")]

    if role == "prune":
        return create_pruning_specs(
            fleet, parse_names("nodes") if launch_arguments["nodes"] else get_node_hosts(fleet)
        )
    views = parse_names("view") if role == "drone" else list(fleet.views) if role == "fleet" else []
    return create_node_specs(fleet, views, include_ground=role != "drone")


def _on_cloud_exit(use_respawn: bool, event: Any, _context: LaunchContext) -> Shutdown | None:
    """Shut down when the cloud node finishes or fails, unless it was killed and will respawn.

    A respawned cloud node resumes from its checkpoint.
    """
    return None if use_respawn and event.returncode < 0 else Shutdown()


def create_node_action(
    fleet: Fleet,
    spec: NodeSpec,
    namespace: str = "",
    parameter_files: Sequence[Path] = (),
    environment: Mapping[str, str] = {},
    **options: Any,
) -> Node:
    """The values in `parameter_files` override those of `spec`."""
    return Node(
        package="cloud_edge",
        executable=spec.executable,
        name=spec.name,
        namespace="/".join(filter(None, [namespace.strip("/"), spec.namespace])) or None,
        parameters=[spec.write_parameters(fleet.output / "parameters"), *parameter_files],
        remappings=list(spec.remappings.items()),
        additional_env={**prepare_transport_environment(fleet, spec.executable), **environment},
        output="screen",
        **options,
    )


def _create_node_actions(context: LaunchContext, role: Role) -> list[Node]:
    arguments = context.launch_configurations
    flags = {name: arguments[name].lower() == "true" for name in _BOOLEAN_ARGUMENTS}
    fleet = load_fleet(Path(arguments["fleet"]).expanduser())
    specs = _select_node_specs(fleet, role, arguments)
    for spec in specs:
        spec.parameters["use_sim_time"] = flags["use_sim_time"]
        if spec.executable == "detector":
            spec.parameters["autostart"] = flags["autostart"]
    parameter_files = [
        Path(path).expanduser().resolve(strict=True) for path in [arguments["params_file"]] if path
    ]
    locks = ExitStack()
    atexit.register(locks.close)
    locks.enter_context(claim_fleet_directory(fleet.output, (spec.path for spec in specs)))
    on_cloud_exit = partial(_on_cloud_exit, flags["use_respawn"])
    return [
        create_node_action(
            fleet,
            spec,
            arguments["namespace"],
            parameter_files,
            ros_arguments=["--log-level", arguments["log_level"]],
            respawn=flags["use_respawn"],
            respawn_delay=2.0,
            on_exit=on_cloud_exit if spec.executable == CLOUD_NODE_NAME else None,
        )
        for spec in compose_detectors(specs)
    ]

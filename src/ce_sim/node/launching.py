"""The launch description of a simulated flight."""

import atexit
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, LogInfo, OpaqueFunction, Shutdown

from ce_core.config.deployment import compose_detectors, create_node_specs
from ce_core.outputs import claim_run_directory
from ce_ros.isolation import isolate_domain
from ce_ros.launching import create_node_action
from ce_ros.transport import prepare_transport_environment
from ce_sim.gazebo.flight import FlightSettings
from ce_sim.gazebo.install import (
    CondaGazebo,
    build_flight_commands,
    get_isolated_transport_environment,
)


def create_flight_launch_description() -> LaunchDescription:
    arguments = {
        name: (field.default, field.description)
        for name, field in FlightSettings.model_fields.items()
    }
    arguments["output"] = "out/sim", "Output directory for the world and the results."
    arguments["domain"] = "", "DDS domain. Empty reserves an unused one, for isolation."
    entries = [
        DeclareLaunchArgument(name, default_value=str(default), description=description)
        for name, (default, description) in arguments.items()
    ]
    return LaunchDescription([*entries, OpaqueFunction(function=_create_launch_actions)])


def _create_launch_actions(context: LaunchContext) -> list[Any]:
    arguments = context.launch_configurations
    flight = FlightSettings.model_validate(
        {name: arguments[name] for name in FlightSettings.model_fields}
    )
    output_directory = Path(arguments["output"]).expanduser().absolute()
    commands = build_flight_commands(output_directory / "world")
    exit_stack, messages = ExitStack(), list[str]()
    atexit.register(exit_stack.close)
    exit_stack.enter_context(claim_run_directory(output_directory))
    site, fleet = flight.write_files(output_directory)
    requested_domain = int(arguments["domain"]) if arguments["domain"] else None
    domain = exit_stack.enter_context(isolate_domain(requested_domain, messages.append))
    fleet = fleet.model_copy(update={"domain": domain})
    gazebo_environment = get_isolated_transport_environment()
    specs = create_node_specs(fleet, list(fleet.views), include_ground=True, use_sim_time=True)
    specs += flight.create_node_specs(site, include_bridge=bool(CondaGazebo.find_installation()))
    nodes = [
        create_node_action(fleet, spec, environment=gazebo_environment)
        for spec in compose_detectors(specs)
    ]
    environment = prepare_transport_environment(fleet) | gazebo_environment
    processes = [
        ExecuteProcess(
            cmd=command, name=name, on_exit=Shutdown(), output="screen", additional_env=environment
        )
        for name, command in commands.items()
    ]
    return [*(LogInfo(msg=text) for text in messages), *nodes, *processes]

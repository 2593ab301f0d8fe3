"""Runs a fleet on a Gazebo flight, and scores its map against the simulated ground truth."""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from sensor_msgs.msg import CameraInfo, CompressedImage, NavSatFix

from ce_console.flight_report import write_flight_report
from ce_core.config.deployment import create_node_specs
from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_core.geometry.geodesy import to_degrees, to_metres
from ce_experiments.flight_log import FOG_SCORING_SECONDS, FlightLog
from ce_experiments.progress import ProgressCallbacks
from ce_fleet.replay.recorder import RECORDING_DIRECTORY_NAME, get_output_topics, open_recorder
from ce_fleet.supervisor.node_states import get_flight_seconds
from ce_fleet.supervisor.processes import ChildProcess, stop_processes
from ce_fleet.supervisor.running_fleet import RunningFleet, run_fleet
from ce_ros.isolation import isolate_domain
from ce_sim.gazebo.flight import ORIGIN, TOPICS, FlightSettings
from ce_sim.gazebo.install import (
    CondaGazebo,
    get_isolated_transport_environment,
)

_INPUT_TOPIC_TYPES = {
    TOPICS["topic"]: CompressedImage,
    "camera/camera_info": CameraInfo,
    TOPICS["pose"]: PoseStamped,
    TOPICS["fix"]: NavSatFix,
    "sim/odometry": Odometry,
}
_STALL_TIMEOUT_SECONDS = 120.0


def simulate_flight(
    flight: FlightSettings,
    commands: dict[str, list[str]],
    duration_seconds: float,
    model_path: Path | None,
    output_directory: Path,
    domain_id: int | None,
    progress: ProgressCallbacks,
    *,
    record_bag: bool,
) -> dict[str, Any]:
    """Run the flight, write score.json and report.html, and return the contents of score.json.

    `commands` holds the command line of each simulator process, by the name of its log file.
    """
    site, fleet = flight.write_files(output_directory)
    fleet = fleet.model_copy(update={"model": model_path and model_path.absolute()})
    specs = create_node_specs(fleet, list(fleet.views), include_ground=True, use_sim_time=True)
    specs += flight.create_node_specs(site, include_bridge=bool(CondaGazebo.find_installation()))
    os.environ.update(get_isolated_transport_environment())
    progress.report_status(
        f"flying over {flight.aircraft} aircraft for {duration_seconds:.0f} s; Ctrl-C ends it"
    )

    with ExitStack() as stack:
        recorder = (
            stack.enter_context(open_recorder(output_directory / RECORDING_DIRECTORY_NAME))
            if record_bag
            else None
        )
        stack.enter_context(isolate_domain(domain_id, progress.report_status))
        running_fleet = stack.enter_context(run_fleet(fleet, specs))
        processes: list[ChildProcess] = []
        stack.callback(stop_processes, processes)
        flight_log = FlightLog(running_fleet.node, flight, site)
        if recorder:
            input_topics = {
                f"/{view}/{topic}": message_type
                for view in fleet.views
                for topic, message_type in _INPUT_TOPIC_TYPES.items()
            }
            recorder.record_topics(
                running_fleet.node,
                input_topics | get_output_topics(fleet),
                lambda: flight_log.time_ns,
            )
        with suppress(KeyboardInterrupt):
            running_fleet.spin_until(running_fleet.is_ready)
            processes.extend(
                ChildProcess(command, output_directory / f"logs/{name}.log", {})
                for name, command in commands.items()
            )
            has_flight_ended = _create_end_condition(running_fleet, processes, duration_seconds)
            progress.spin_fleet(running_fleet, list(fleet.views), has_flight_ended)
        flight_seconds = get_flight_seconds(running_fleet)

    if not (output_directory / OBJECTS_FILE_NAME).exists():
        raise InputError(
            f"{output_directory / 'logs'}: the flight ended before any frame reached the map"
        )
    object_map = ObjectMap.load(output_directory / OBJECTS_FILE_NAME)
    score: dict[str, Any] = {"seconds": flight_seconds} | flight_log.compute_scores(
        object_map, fleet, has_fog=flight_seconds > flight.fog_at + FOG_SCORING_SECONDS
    )
    write_atomically(output_directory / "score.json", json.dumps(score, indent=2).encode())
    true_positions = to_metres(object_map.origin, to_degrees(ORIGIN, site.centres))
    write_flight_report(
        output_directory, f"Simulated flight {flight.seed}", true_positions, _format_metrics(score)
    )
    return score


def _create_end_condition(
    running_fleet: RunningFleet, processes: list[ChildProcess], duration_seconds: float
) -> Callable[[], bool]:
    """The returned condition raises `InputError` if a process exits or the simulation stalls."""
    last_flight_seconds, last_progress_time = 0.0, time.monotonic()

    def has_flight_ended() -> bool:
        nonlocal last_flight_seconds, last_progress_time
        for process in processes:
            if process.exit_status is not None:
                raise InputError(
                    f"{process.log_path}: the process exited: {process.read_exit_reason()}"
                )
        if (flight_seconds := get_flight_seconds(running_fleet)) > last_flight_seconds:
            last_flight_seconds, last_progress_time = flight_seconds, time.monotonic()
        elif time.monotonic() - last_progress_time > _STALL_TIMEOUT_SECONDS:
            raise InputError(
                f"{processes[0].log_path}: no image received from Gazebo for "
                f"{_STALL_TIMEOUT_SECONDS:.0f} s; rendering requires Mesa's EGL library"
            )
        return last_flight_seconds >= duration_seconds

    return has_flight_ended


def format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def format_median_error(score: dict[str, Any]) -> str:
    return "-" if score["median_error"] is None else f"{score['median_error']:.2f} m"


def _format_metrics(score: dict[str, Any]) -> dict[str, str]:
    metrics = {
        f"Of {score['aircraft']} aircraft, mapped once": format_percentage(score["mapped_once"]),
        "Median error": format_median_error(score),
        "False objects": str(score["false_objects"]),
        "Class accuracy, fused": format_percentage(score["type_accuracy"]),
        "Class accuracy of each drone": " / ".join(
            format_percentage(drone_score["type_accuracy"])
            for drone_score in score["drones"].values()
        ),
    }
    if fog := score["fog"]:
        metrics[f"mAP50 loss to fog recovered by {fog['drone']}"] = format_percentage(
            fog["won_back"]
        )
    return metrics

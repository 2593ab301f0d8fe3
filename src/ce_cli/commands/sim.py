"""`ce sim`: runs a simulated flight and prints its scores."""

from functools import partial
from pathlib import Path
from typing import Any

from ce_cli.dashboard import show_dashboard
from ce_cli.output import (
    create_table,
    print_json,
    print_result,
    print_status,
    stdout_console,
    track_progress,
)
from ce_core.files import REPORT_FILE_NAME
from ce_core.formats.model_file import Model
from ce_core.outputs import claim_run_directory
from ce_experiments.progress import ProgressCallbacks
from ce_experiments.simulated_flight import format_median_error, format_percentage, simulate_flight
from ce_sim.gazebo.flight import FlightSettings
from ce_sim.gazebo.install import build_flight_commands

_DASHBOARD_PROGRESS = ProgressCallbacks(
    print_status, track_progress, partial(show_dashboard, timeout_seconds=None)
)
_PROGRESS_WITHOUT_DASHBOARD = ProgressCallbacks(
    print_status, track_progress, lambda fleet, views, condition: fleet.spin_until(condition)
)


def run_sim(
    flight: FlightSettings,
    duration_seconds: float,
    model_path: Path | None,
    output_directory: Path,
    domain_id: int | None,
    *,
    record_bag: bool,
    as_json: bool,
) -> None:
    commands = build_flight_commands(output_directory.absolute() / "world")
    if model_path:
        Model.load(model_path)
    with claim_run_directory(output_directory, [model_path], print_status):
        progress = _PROGRESS_WITHOUT_DASHBOARD if as_json else _DASHBOARD_PROGRESS
        score = simulate_flight(
            flight,
            commands,
            duration_seconds,
            model_path,
            output_directory,
            domain_id,
            progress,
            record_bag=record_bag,
        )
    if as_json:
        print_json(score)
    else:
        _print_score(score)
        print_result(f"report: {output_directory / REPORT_FILE_NAME}")


def _print_score(score: dict[str, Any]) -> None:
    map_scores = {f"{name} alone": drone_score for name, drone_score in score["drones"].items()}
    rows = [
        (
            name,
            format_percentage(map_score["mapped_once"]),
            format_percentage(map_score["type_accuracy"]),
            format_median_error(map_score),
        )
        for name, map_score in (map_scores | {"fused": score}).items()
    ]
    headings = ["map", "mapped once", "class accuracy", "median error"]
    stdout_console.print(create_table(headings, rows))
    if fog := score["fog"]:
        map50_text = ", ".join(
            f"{100 * map50:.1f} {name.replace('_', ' ')}" for name, map50 in fog["map50"].items()
        )
        recovered = format_percentage(fog["won_back"])
        print_result(f"{fog['drone']} recovered {recovered} of its loss; mAP50 {map50_text}")

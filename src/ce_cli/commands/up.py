"""`ce up`: runs the nodes of a fleet and shows their status."""

from contextlib import suppress
from pathlib import Path

from ce_cli.dashboard import show_dashboard
from ce_cli.output import print_status
from ce_core.config.deployment import NodeSpec, create_node_specs
from ce_core.config.fleet import Fleet, load_fleet
from ce_core.errors import InputError
from ce_core.files import REPORT_FILE_NAME
from ce_core.keys import load_key
from ce_core.outputs import claim_fleet_directory
from ce_fleet.supervisor.node_states import PlaybackMonitor
from ce_fleet.supervisor.processes import is_local_host, list_local_views
from ce_fleet.supervisor.running_fleet import run_fleet


def run_up(
    fleet_path: Path, views: list[str], start_ground_nodes: bool, duration_seconds: float | None
) -> None:
    """Without `views` or `start_ground_nodes`, starts the nodes assigned to this host."""
    fleet = load_fleet(fleet_path)
    if not views and not start_ground_nodes:
        views = list_local_views(fleet)
        start_ground_nodes = is_local_host(fleet.ground_host)
    specs = create_node_specs(fleet, views, include_ground=start_ground_nodes)
    if not specs:
        raise InputError(f"{fleet_path}: no node is assigned to this host; pass --view or --ground")
    with claim_fleet_directory(fleet.output, (spec.path for spec in specs)):
        _supervise_fleet(fleet, specs, views, start_ground_nodes, duration_seconds)
        if start_ground_nodes and any(view.pose for view in fleet.views.values()):
            from ce_console.flight_report import write_flight_report

            if write_flight_report(fleet.output, fleet_path.stem):
                print_status(f"the map is in {fleet.output / REPORT_FILE_NAME}")


def _supervise_fleet(
    fleet: Fleet,
    specs: list[NodeSpec],
    views: list[str],
    start_ground_nodes: bool,
    duration_seconds: float | None,
) -> None:
    print_status(
        f"starting {len(specs)} nodes, {fleet.transport_description}; "
        f"results in {fleet.output}; Ctrl-C stops them"
    )
    key = load_key(fleet.key)
    if fleet.hosts:
        print_status(f"every host needs the same key; {key.path} has fingerprint {key.fingerprint}")
    with (
        suppress(KeyboardInterrupt),
        run_fleet(fleet, specs, report_callback=print_status) as running_fleet,
    ):
        playback = PlaybackMonitor(running_fleet, fleet, specs, views)
        displayed_views = list(fleet.views) if start_ground_nodes else views
        show_dashboard(running_fleet, displayed_views, playback.is_complete, duration_seconds)

"""The status table of a running fleet."""

import math
import time
from collections.abc import Callable, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ce_cli.output import create_table, stdout_console
from ce_fleet.supervisor.running_fleet import RunningFleet

_HEADINGS = "view", "state", "Hz", "latency (ms)", "dropped", "agreement", "patches", "requested"
_LOG_PERIOD_SECONDS = 10.0


def show_dashboard(
    running_fleet: RunningFleet,
    views: Sequence[str],
    stop_condition: Callable[[], bool],
    timeout_seconds: float | None,
    console: Console = stdout_console,
) -> None:
    """Show the table until `stop_condition` holds or the timeout expires. On a terminal it is
    redrawn in place; otherwise it is printed every ten seconds and at the end."""
    deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
    period_seconds = 0.5 if console.is_terminal else _LOG_PERIOD_SECONDS
    with Live(
        _render_dashboard(running_fleet, views), console=console, auto_refresh=False
    ) as live_display:
        try:
            while not running_fleet.spin_until(
                stop_condition, min(period_seconds, deadline - time.monotonic())
            ):
                if time.monotonic() >= deadline:
                    break
                live_display.update(_render_dashboard(running_fleet, views), refresh=True)
                if not console.is_terminal:
                    console.print(_render_dashboard(running_fleet, views))
        finally:
            live_display.update(_render_dashboard(running_fleet, views))
    if not console.is_terminal:
        console.line()


def _format_view_row(running_fleet: RunningFleet, view: str) -> list[str]:
    status = running_fleet.statuses.get(f"{view}/detector")
    values = status.values if status else {}
    state = "waiting" if status is None else "silent" if status.is_stale else values.get("state")
    agreement = running_fleet.get_status_number("fusion", f"agreement/{view}")
    cells = [
        view,
        state,
        *(values.get(key) for key in ("rate_hz", "latency_ms", "dropped")),
        None if math.isnan(agreement) else f"{agreement:.0%}",
        values.get("remedies"),
        running_fleet.get_status_value("policy", f"trying/{view}"),
    ]
    return [cell or "-" for cell in cells]


def _render_dashboard(running_fleet: RunningFleet, views: Sequence[str]) -> Group:
    rows = [_format_view_row(running_fleet, view) for view in views]
    summary = f" {running_fleet.get_status_value('fusion', 'scenes') or 0} scenes fused"
    if frames := running_fleet.get_status_value("fusion", "frames"):
        object_count = running_fleet.get_status_value("fusion", "objects")
        summary = f" {object_count} objects on the map, from {frames} frames"
    if "policy" in running_fleet.statuses:
        summary += f"; policy round {running_fleet.get_status_value('policy', 'round')}"
    warnings = [
        Text(f" {path}: {status.warning}", style="yellow")
        for path, status in running_fleet.statuses.items()
        if status.warning and not status.is_stale
    ]
    return Group(create_table(_HEADINGS, rows), Text(summary), *warnings)

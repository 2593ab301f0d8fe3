"""The callbacks through which an experiment reports its progress."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ce_fleet.supervisor.running_fleet import RunningFleet


@dataclass(frozen=True)
class ProgressCallbacks:
    report_status: Callable[[str], None]
    track_items: Callable[[Sequence[Any], str], Iterable[Any]]
    """Takes items and a description. Yields the items, and may show a progress bar."""
    spin_fleet: Callable[[RunningFleet, Sequence[str], Callable[[], bool]], object]
    """Spins the fleet until the condition is true, and may show the status of the named views."""

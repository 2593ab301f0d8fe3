"""Typed node states. This module decodes the /diagnostics key-value pairs for their users."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ce_core.config.deployment import NodeSpec
from ce_core.config.fleet import Fleet
from ce_fleet.supervisor.running_fleet import RunningFleet

_IDLE_SECONDS = 2.0  # beyond the fusion deadline, before playback counts as complete


@dataclass(frozen=True)
class PlaybackState:
    are_sources_finished: bool
    frame_counts: tuple[int | None, ...]
    """The frames that each view's detector has processed; None before its first status."""


@dataclass(frozen=True)
class PruningProgress:
    round_number: int
    round_type: str
    completed_fraction: float
    pruned_filter_fraction: float


@dataclass(frozen=True)
class PatchState:
    patch_count: int
    reviewed_frame_count: int
    """The frames that the detector has checked for a rollback."""


def get_patch_state(running_fleet: RunningFleet, view: str) -> PatchState | None:
    """None while the view's detector reports no status."""
    patch_count, reviewed_frame_count = (
        _get_count(running_fleet, f"{view}/detector", key) for key in ("patches", "reviewed")
    )
    return None if patch_count is None else PatchState(patch_count, reviewed_frame_count or 0)


def get_frame_count(running_fleet: RunningFleet, view: str) -> int | None:
    """The frames that the view's detector has processed; None before its first status."""
    return _get_count(running_fleet, f"{view}/detector", "frames")


def get_flight_seconds(running_fleet: RunningFleet) -> float:
    """The simulated time since take-off; 0 until the pilot node has published its status."""
    seconds = running_fleet.get_status_number("pilot", "flight_seconds")
    return seconds if math.isfinite(seconds) else 0.0


def get_pruning_progress(running_fleet: RunningFleet, node_path: str) -> PruningProgress | None:
    """None until the cloud node at `node_path` has started its session."""
    if (round_number := _get_count(running_fleet, node_path, "round")) is None:
        return None
    return PruningProgress(
        round_number,
        running_fleet.get_status_value(node_path, "work"),
        min(1, max(0, running_fleet.get_status_number(node_path, "progress"))),
        running_fleet.get_status_number(node_path, "filters_pruned"),
    )


class PlaybackMonitor:
    """Detects the end of a run in which every view plays an image directory once."""

    def __init__(
        self,
        running_fleet: RunningFleet,
        fleet: Fleet,
        specs: Sequence[NodeSpec],
        views: Sequence[str],
    ) -> None:
        self._running_fleet, self._views = running_fleet, views
        self._source_paths = [spec.path for spec in specs if spec.executable == "source"]
        self._can_finish = bool(self._source_paths) and all(
            fleet.views[view].folder for view in views
        )
        self._idle_timeout_seconds = _IDLE_SECONDS + fleet.fusion.deadline
        self._last_state, self._last_activity_seconds = self._get_state(), time.monotonic()

    def is_complete(self) -> bool:
        """True once all sources have finished and the detectors have been idle for the timeout."""
        state = self._get_state()
        if state != self._last_state or not state.are_sources_finished:
            self._last_state, self._last_activity_seconds = state, time.monotonic()
        idle_seconds = time.monotonic() - self._last_activity_seconds
        return self._can_finish and idle_seconds > self._idle_timeout_seconds

    def _get_state(self) -> PlaybackState:
        return PlaybackState(
            all(_get_flag(self._running_fleet, path, "finished") for path in self._source_paths),
            tuple(get_frame_count(self._running_fleet, view) for view in self._views),
        )


def _get_count(running_fleet: RunningFleet, node_path: str, key: str) -> int | None:
    value = running_fleet.get_status_number(node_path, key)
    return int(value) if math.isfinite(value) else None


def _get_flag(running_fleet: RunningFleet, node_path: str, key: str) -> bool:
    return running_fleet.get_status_value(node_path, key) == str(True)

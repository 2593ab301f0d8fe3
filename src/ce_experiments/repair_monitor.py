"""Tracks the repairs of a running fleet by counting scenes and requests rather than seconds."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from cloud_edge import msg
from vision_msgs.msg import Detection2DArray

from ce_core.config.fleet import Fleet
from ce_core.errors import InputError
from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES
from ce_core.protocols import MIN_REFERENCE_VIEWS
from ce_experiments.progress import ProgressCallbacks
from ce_fleet.supervisor.running_fleet import RunningFleet
from ce_policy.policy import MIN_DECISION_SCENES
from ce_policy.rounds import SCENES_PER_ROUND
from ce_ros.messages import QUEUE_DEPTH

_MAX_IDLE_SCENES = MIN_DECISION_SCENES + 3 * SCENES_PER_ROUND
_MAX_REQUESTS = len(AUTOMATIC_PATCH_TYPES)
_STALL_TIMEOUT_SECONDS = 300.0  # Ends a stalled run. A slow machine fuses a scene far sooner.


@dataclass
class RepairProgress:
    """The patch requests of one view.

    Its repair is finished after `_MAX_IDLE_SCENES` scenes without a pending request, or after
    `_MAX_REQUESTS` requests.
    """

    requested_action_ids: set[int] = field(default_factory=set)
    answered_action_ids: set[int] = field(default_factory=set)
    idle_scene_count: int = 0
    is_finished: bool = False

    @property
    def has_pending_request(self) -> bool:
        return bool(self.requested_action_ids - self.answered_action_ids)

    def record_scene(self) -> None:
        self.idle_scene_count = 0 if self.has_pending_request else self.idle_scene_count + 1
        # A lost request is never answered, so a request beyond the limit also ends the repair.
        is_limit_reached = (
            len(self.answered_action_ids) >= _MAX_REQUESTS
            or len(self.requested_action_ids) > _MAX_REQUESTS
        )
        self.is_finished |= is_limit_reached or self.idle_scene_count >= _MAX_IDLE_SCENES


class RepairMonitor:
    """Subscribes to the agreement, requests, reports and detections of a running fleet."""

    def __init__(
        self, running_fleet: RunningFleet, fleet: Fleet, progress_callbacks: ProgressCallbacks
    ) -> None:
        self._progress_callbacks = progress_callbacks
        self.running_fleet, self._fleet = running_fleet, fleet
        self.longest_gap_seconds = 0.0
        """The longest interval between two results of one view, while any request was pending."""
        self._progress_by_view = {view: RepairProgress() for view in fleet.views}
        self._last_result_times: dict[str, float] = {}
        self._scene_count, self._last_scene_time = 0, time.monotonic()
        subscribe = running_fleet.node.create_subscription
        subscribe(msg.Agreement, "agreement", self._on_agreement, QUEUE_DEPTH)
        for view in fleet.views:
            subscribe(
                msg.Transfer, f"{view}/transfer", partial(self._on_request, view), QUEUE_DEPTH
            )
            subscribe(
                msg.PatchReport, f"{view}/patch_report", partial(self._on_report, view), QUEUE_DEPTH
            )
            subscribe(
                Detection2DArray, f"{view}/detections", partial(self._on_result, view), 10, raw=True
            )

    def wait_for_repairs(self, views: Collection[str]) -> None:
        self.wait_until(lambda: all(self._progress_by_view[view].is_finished for view in views))

    def wait_for_scenes(self, scene_count: int) -> None:
        target_count = self._scene_count + scene_count
        self.running_fleet.spin_until(
            partial(self._poll_condition, lambda: self._scene_count >= target_count)
        )

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self._progress_callbacks.spin_fleet(
            self.running_fleet, list(self._fleet.views), partial(self._poll_condition, condition)
        )

    def _poll_condition(self, condition: Callable[[], bool]) -> bool:
        if time.monotonic() - self._last_scene_time > _STALL_TIMEOUT_SECONDS:
            log_directory = self._fleet.output / "logs"
            raise InputError(
                f"{log_directory}: no scene was fused for {_STALL_TIMEOUT_SECONDS:.0f} s"
            )
        return condition()

    def _on_agreement(self, message: msg.Agreement) -> None:
        """Count the same scenes as the policy does."""
        if len(message.views) > MIN_REFERENCE_VIEWS:
            self._scene_count, self._last_scene_time = self._scene_count + 1, time.monotonic()
            for view in self._progress_by_view.keys() & message.views:
                self._progress_by_view[view].record_scene()

    def _on_request(self, view: str, message: msg.Transfer) -> None:
        self._progress_by_view[view].requested_action_ids.add(message.action)

    def _on_report(self, view: str, message: msg.PatchReport) -> None:
        if message.action:
            self._progress_by_view[view].answered_action_ids.add(message.action)
            self._progress_by_view[view].idle_scene_count = 0

    def _on_result(self, view: str, _message: bytes) -> None:
        now = time.monotonic()
        if any(progress.has_pending_request for progress in self._progress_by_view.values()):
            gap_seconds = now - self._last_result_times.get(view, now)
            self.longest_gap_seconds = max(self.longest_gap_seconds, gap_seconds)
        self._last_result_times[view] = now

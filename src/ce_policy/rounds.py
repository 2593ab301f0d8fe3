"""The base class of policies: groups scenes into rounds, and matches reports to requests."""

import itertools
from abc import ABC, abstractmethod

from ce_core.agreement import AgreementWindow
from ce_core.protocols import (
    MAP_VIEW_NAME,
    MIN_REFERENCE_VIEWS,
    AgreementCounts,
    PatchReport,
    Transfer,
)
from ce_policy.dqn import DQN
from ce_policy.run_log import Decision, RequestState, RunLog

SCENES_PER_ROUND = 8
"""Applies to live runs. Offline, a round is one pass over all scenes."""
_REPORT_TIMEOUT_SECONDS = 900.0  # After this, the request or its report is considered lost.
_MAX_ROUND_SCENES = 1024


class BasePolicy(ABC):
    saves_checkpoints = True
    """Whether the DQN is stored, so that the next run resumes from it."""

    def __init__(self, dqn: DQN, first_action_id: int) -> None:
        self.dqn, self.run_log = dqn, RunLog()
        self.round_number = self.scene_count = 0
        self.pending_transfers: dict[int, tuple[Decision, float]] = {}
        """By action id: the decision behind each pending request, and its time in seconds."""
        self._round_counts = AgreementWindow(_MAX_ROUND_SCENES)
        self._action_ids = itertools.count(first_action_id)

    def record_scene(self, agreement_counts: AgreementCounts) -> None:
        if (
            len(agreement_counts.views) > MIN_REFERENCE_VIEWS
            or MAP_VIEW_NAME in agreement_counts.views
        ):
            self.scene_count += 1
            self._round_counts.add_counts(agreement_counts)
            self._accumulate_counts(agreement_counts)

    def process_scene(self, agreement_counts: AgreementCounts, now: float) -> list[Transfer]:
        """Record a live scene. If it completes a round, return the requests of that round."""
        self.record_scene(agreement_counts)
        return (
            self.close_round(now)
            if self.scene_count >= (self.round_number + 1) * SCENES_PER_ROUND
            else []
        )

    def close_round(self, now: float = 0.0, *, decide: bool = True) -> list[Transfer]:
        """End the round, and return its requests and cancellations. `now` is in seconds."""
        self.round_number += 1
        self.run_log.record_round(
            self.round_number, self.scene_count, self._round_counts.get_agreement_by_view()
        )
        self._round_counts = AgreementWindow(_MAX_ROUND_SCENES)
        self._expire_transfers(
            [
                action_id
                for action_id, (_, request_time) in self.pending_transfers.items()
                if now - request_time > _REPORT_TIMEOUT_SECONDS
            ]
        )
        return self._decide_transfers(now) if decide else []

    def handle_report(self, report: PatchReport) -> None:
        self.run_log.record_report(self.round_number, report)
        decision, _ = self.pending_transfers.pop(report.action, (None, 0.0))
        # Under the paper preset one decision covers a request to every view.
        if decision and not any(other is decision for other, _ in self.pending_transfers.values()):
            decision.outcome = report.reason
        self._on_report(report, decision)

    @property
    def has_converged(self) -> bool:
        """Whether repeating the scenes of a round without requests would again yield none."""
        return True

    def _expire_transfers(self, action_ids: list[int]) -> None:
        for action_id in action_ids:
            self.pending_transfers.pop(action_id)[0].outcome = RequestState.NO_REPORT

    def _register_transfer(self, decision: Decision, now: float) -> int:
        action_id = next(self._action_ids)
        self.pending_transfers[action_id] = decision, now
        decision.outcome = RequestState.UNFINISHED
        return action_id

    @abstractmethod
    def _accumulate_counts(self, agreement_counts: AgreementCounts) -> None: ...

    @abstractmethod
    def _decide_transfers(self, now: float) -> list[Transfer]: ...

    @abstractmethod
    def _on_report(self, report: PatchReport, decision: Decision | None) -> None: ...

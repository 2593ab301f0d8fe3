"""The default policy: for each view, the DQN either requests a patch type or does nothing."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ce_core.protocols import (
    MAP_VIEW_NAME,
    AgreementCounts,
    PatchReport,
    PatchStatus,
    Transfer,
)
from ce_policy.action_space import ACTIONS, SKIP, create_transition, list_allowed_actions
from ce_policy.dqn import DQN
from ce_policy.reward import compute_reward
from ce_policy.rounds import BasePolicy
from ce_policy.run_log import Decision
from ce_policy.state import SceneHistory, ViewState

MIN_DECISION_SCENES = 32
"""The scenes that a live decision requires after startup, a change in conditions or a patch."""
_MIN_OBJECTS = 24
_MAX_FAILURES = 2
"""Per episode. Further training failures are treated as refused patches."""
_RECOVERY_SCENES = 16
_RECOVERED_DEFICIT_FRACTION = 0.25
"""A request is cancelled once the deficit falls below this fraction of its value at the request."""
_RESTART_FRAME_ID_GAP = 10**6
"""A larger jump means that the detector restarted: its first frame id is its clock, in ns."""
_RETRY_BACKOFF_FACTOR = 4
"""All patch types are allowed again once the scene count has grown by this factor."""


@dataclass
class _ViewEpisode:
    """The state of one view since its imaging conditions last changed."""

    first_frame_id: int = 0
    min_scene_count: int = MIN_DECISION_SCENES
    """The scenes required before the first decision. It doubles with each rollback."""
    failure_count: int = 0
    history: SceneHistory = field(default_factory=SceneHistory)
    scene_count: int = 0
    escalation_level: int = 0
    last_transfer_scene_count: int = 0
    """The value of `scene_count` when the last transfer ended."""
    last_decision: tuple[ViewState, Decision] | None = None
    """With its state. The DQN learns from a transfer once the next state is known."""


class Policy(BasePolicy):
    def __init__(self, dqn: DQN, *, is_offline: bool = False, first_action_id: int = 1) -> None:
        """`is_offline` means that every round repeats the same scenes, which disables change
        detection, the wait for more scenes, and exploration.
        """
        super().__init__(dqn, first_action_id)
        self._is_offline = is_offline
        self._episodes: dict[str, _ViewEpisode] = defaultdict(_ViewEpisode)
        self._latest_frame_ids: dict[str, int] = {}
        self._last_requests: dict[str, Transfer] = {}
        """The last request or cancellation sent to each view."""

    def _accumulate_counts(self, agreement_counts: AgreementCounts) -> None:
        for index, (view, frame_id) in enumerate(
            zip(agreement_counts.views, agreement_counts.frame_numbers, strict=True)
        ):
            if view == MAP_VIEW_NAME:
                continue
            if frame_id - self._latest_frame_ids.get(view, frame_id) > _RESTART_FRAME_ID_GAP:
                self._expire_transfers(
                    [
                        action_id
                        for action_id, (decision, _) in self.pending_transfers.items()
                        if decision.view == view
                    ]
                )
            self._latest_frame_ids[view] = frame_id
            self._episodes[view].history.add_scene(agreement_counts, index)
            self._episodes[view].scene_count += 1

    def _decide_transfers(self, now: float) -> list[Transfer]:
        transfers = []
        for view, episode in self._episodes.items():
            request = self._last_requests.get(view)
            if not self._is_offline and episode.history.has_changed():
                self._reset_episode(view)
            elif request and request.action in self.pending_transfers:
                deficit = episode.history.compute_recent_deficit(_RECOVERY_SCENES)
                has_recovered = (
                    deficit is not None and deficit < _RECOVERED_DEFICIT_FRACTION * request.deficit
                )
                if has_recovered and not request.cancel:
                    transfers.append(replace(request, cancel=True))
            elif decision := self._decide_for_view(view, episode):
                action = self._register_transfer(decision, now)
                transfers.append(
                    Transfer(
                        view, action, decision.action, "", episode.first_frame_id, decision.gap
                    )
                )
        self._last_requests |= {transfer.view: transfer for transfer in transfers}
        return transfers

    def _on_report(self, report: PatchReport, decision: Decision | None) -> None:
        if decision:
            self._apply_transfer_result(report, decision)
        elif not report.action:  # A rollback, or a change by an operator.
            min_scene_count = self._episodes[report.view].min_scene_count
            self._reset_episode(report.view)
            backoff_factor = 1 if report.accepted else 2
            self._episodes[report.view].min_scene_count = backoff_factor * min_scene_count

    def _apply_transfer_result(self, report: PatchReport, decision: Decision) -> None:
        if report.status is PatchStatus.CANCELLED:
            # The decision gets no reward, so the DQN does not learn from it.
            self._reset_episode(decision.view)
            return
        episode = self._episodes[decision.view]
        if report.status is PatchStatus.FAILED:
            episode.failure_count += 1
            if episode.failure_count <= _MAX_FAILURES:
                return  # An error is no evidence against the patch type, which is requested again.
        decision.reward = compute_reward(report)
        episode.last_transfer_scene_count = episode.scene_count
        if report.status is PatchStatus.APPLIED:
            episode.history.clear()
        elif report.status is PatchStatus.UNSUPPORTED:
            # Other views may support this patch type, so the DQN must not learn to avoid it.
            episode.last_decision = None

    def _reset_episode(self, view: str) -> None:
        self._episodes[view] = _ViewEpisode(first_frame_id=self._latest_frame_ids.get(view, 0))

    def _decide_for_view(self, view: str, episode: _ViewEpisode) -> Decision | None:
        """Return a decision to request a patch, or None if the view needs no request now."""
        min_scene_count = 1 if self._is_offline else MIN_DECISION_SCENES
        if len(episode.history) < min_scene_count or episode.history.object_count < _MIN_OBJECTS:
            return None
        if not self._is_offline and episode.scene_count < episode.min_scene_count:
            return None
        state, was_skipped = episode.history.compute_state(episode.escalation_level), False
        if episode.last_decision:
            previous_state, decision = episode.last_decision
            action = ACTIONS.index(decision.action)
            was_skipped = action == SKIP
            if decision.reward is None:  # The transfer was lost, so its patch type is untried.
                episode.escalation_level = previous_state.escalation_level
                state = state._replace(escalation_level=previous_state.escalation_level)
            elif not was_skipped:
                self.dqn.learn_transition(
                    create_transition(previous_state, action, decision.reward, state)
                )
        if (
            not self._is_offline
            and episode.scene_count >= _RETRY_BACKOFF_FACTOR * episode.last_transfer_scene_count
        ):
            state = state._replace(escalation_level=0)

        # Exploring again after a skip would eventually try every patch type on every view.
        select_action = (
            self.dqn.select_greedy_action
            if was_skipped or self._is_offline
            else self.dqn.select_action
        )
        action = select_action(state.to_vector(), list_allowed_actions(state))
        if was_skipped and action == SKIP:
            return None
        logged_state = state.agreement, None, state.deficit
        decision = Decision(
            self.round_number, view, None, *logged_state, ACTIONS[action], self.dqn.epsilon
        )
        self.run_log.decisions.append(decision)
        episode.last_decision = state, decision
        if action == SKIP:
            decision.reward = 0.0
            return None
        episode.escalation_level = action
        return decision

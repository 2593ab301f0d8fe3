"""The paper's policy: for each class, skip or transfer until the edge-cloud gap is small."""

from collections import Counter

from ce_core.formats.patch_file import CLASS_PATCH_TYPE
from ce_core.protocols import AgreementCounts, PatchReport, Transfer
from ce_policy.dqn import DQN, Transition
from ce_policy.rounds import BasePolicy
from ce_policy.run_log import Decision

ACTIONS = ("skip", "transfer")
FREEZE_GAP = 0.1
_ALL_VIEWS = "all"  # The paper has one edge model, so each decision applies to every view.


class PaperPolicy(BasePolicy):
    """Requires agreement counts from fusion under the `paper` preset, which uses fused labels."""

    saves_checkpoints = False

    def __init__(
        self, seed: int, first_action_id: int = 1, *, always_transfer: bool = False
    ) -> None:
        """`always_transfer` bypasses the DQN, as in the ablation of the paper's Table 5."""
        super().__init__(DQN(3, len(ACTIONS), seed), first_action_id)
        self.frozen_classes: set[str] = set()
        self._always_transfers = always_transfer
        self._views: dict[str, None] = {}
        self._agreed_counts: Counter[str] = Counter()
        self._label_counts: Counter[str] = Counter()
        self._last_decisions: dict[str, Decision] = {}
        self._rewards: dict[str, float] = {}

    def _accumulate_counts(self, agreement_counts: AgreementCounts) -> None:
        self._views |= dict.fromkeys(agreement_counts.views)
        for class_name, (agreed, missed, _) in zip(
            agreement_counts.classes, agreement_counts.counts.sum(0), strict=True
        ):
            self._agreed_counts[class_name] += int(agreed)
            self._label_counts[class_name] += int(agreed + missed)

    def _decide_transfers(self, now: float) -> list[Transfer]:
        if self.pending_transfers:
            return []
        transfers = []
        for class_name in +self._label_counts:
            if class_name not in self.frozen_classes and (
                decision := self._decide_for_class(class_name)
            ):
                transfers += [
                    Transfer(
                        view, self._register_transfer(decision, now), CLASS_PATCH_TYPE, class_name
                    )
                    for view in self._views
                ]
        self._agreed_counts.clear()
        self._label_counts.clear()
        return transfers

    def _on_report(self, report: PatchReport, decision: Decision | None) -> None:
        if decision:  # The next state must be measured on the patched views only.
            self._agreed_counts.clear()
            self._label_counts.clear()

    def _decide_for_class(self, class_name: str) -> Decision | None:
        # The cloud accuracy is 1, since fusion assigns the fused class to every view of an object.
        edge, cloud = self._agreed_counts[class_name] / self._label_counts[class_name], 1.0
        state = edge, cloud, cloud - edge
        should_freeze = cloud - edge < FREEZE_GAP
        if previous := self._last_decisions.pop(class_name, None):
            if previous.action == "transfer":
                self._rewards[class_name] = cloud - edge
            # A skip repeats the reward of the previous round.
            previous.reward = self._rewards[class_name]
            previous_state, action = (
                (previous.edge, cloud, previous.gap),
                ACTIONS.index(previous.action),
            )
            self.dqn.learn_transition(
                Transition(previous_state, action, previous.reward, state, [not should_freeze] * 2)
            )
        self._rewards.setdefault(class_name, cloud - edge)
        if should_freeze:
            self.frozen_classes.add(class_name)
            self.run_log.decisions.append(
                Decision(self.round_number, _ALL_VIEWS, class_name, *state, "freeze")
            )
            return None
        action_name = (
            "transfer" if self._always_transfers else ACTIONS[self.dqn.select_action(state, (0, 1))]
        )
        decision = Decision(
            self.round_number, _ALL_VIEWS, class_name, *state, action_name, self.dqn.epsilon
        )
        self.run_log.decisions.append(decision)
        self._last_decisions[class_name] = decision
        return decision if action_name == "transfer" else None

    @property
    def has_converged(self) -> bool:
        return not self._last_decisions

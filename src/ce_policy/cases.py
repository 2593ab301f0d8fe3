"""Recorded fault cases: for one fault on one view, the result of every action sequence."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from ce_policy.action_space import SKIP, list_allowed_actions
from ce_policy.reward import compute_cost
from ce_policy.state import ViewState

ActionSelector = Callable[[ViewState], int]


@dataclass(frozen=True)
class EpisodeStep:
    """The result of a sequence of transfers.

    `reward`, `seconds` (CPU time) and `size` (bytes) describe the last transfer only.
    """

    states: list[ViewState]
    """Samples of the resulting state, each from a different window of scenes."""
    true_map50: float
    reward: float = 0.0
    seconds: float = 0.0
    size: int = 0


class EpisodeOutcome(NamedTuple):
    map50_gain: float
    """Measured against ground truth."""
    cpu_seconds: float
    episode_return: float
    """`map50_gain` minus the cost of CPU time and patch size."""


@dataclass(frozen=True)
class FaultCase:
    fault: str
    steps: dict[str, EpisodeStep]
    """By action path: the indices of the actions taken, as digits. The initial state has ""."""

    def compute_outcome(self, action_path: str) -> EpisodeOutcome:
        path_steps = [self.steps[action_path[: length + 1]] for length in range(len(action_path))]
        gain = self.steps[action_path].true_map50 - self.steps[""].true_map50
        seconds = sum(step.seconds for step in path_steps)
        return EpisodeOutcome(
            gain, seconds, gain - compute_cost(seconds, sum(step.size for step in path_steps))
        )

    def run_episode(self, select_action: ActionSelector, rng: random.Random) -> str:
        """Return the action path that `select_action` takes in this case."""
        action_path = ""
        while True:
            state = rng.choice(self.steps[action_path].states)
            if len(list_allowed_actions(state)) == 1 or (action := select_action(state)) == SKIP:
                return action_path
            action_path += str(action)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> FaultCase:
        fields = json.loads(text)
        steps = {
            action_path: EpisodeStep(
                **step | {"states": [ViewState(*state) for state in step["states"]]}
            )
            for action_path, step in fields["steps"].items()
        }
        return cls(fields["fault"], steps)

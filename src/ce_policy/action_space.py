"""The DQN's action space: for one view, do nothing or request a patch type not yet tried."""

from collections.abc import Sequence
from pathlib import Path

from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES
from ce_policy.dqn import DQN, Hyperparameters, Transition
from ce_policy.state import STATE_SIZE, ViewState

ACTIONS = ("skip", *AUTOMATIC_PATCH_TYPES)
"""Patch types in escalation order. After a view tries one, its index is the view's escalation
level, and only later types are allowed.
"""
SKIP = 0
MIN_DEFICIT = 0.03
"""Below this deficit, no other view is reliable enough to learn from, so only skip is allowed."""
BUNDLED_POLICY = Path(__file__).with_name("ladder.safetensors")

_REWARD_SCALE = 10.0
# The learning rate is low, so that the few transitions of one run do not undo the pretraining.
_ONLINE_HYPERPARAMETERS = Hyperparameters(
    learning_rate=1e-4, discount=1.0, epsilon_start=0.05, warm_up_transitions=1
)


def list_allowed_actions(state: ViewState) -> list[int]:
    return [
        SKIP,
        *range(state.escalation_level + 1, len(ACTIONS) if state.deficit >= MIN_DEFICIT else 0),
    ]


def create_transition(
    state: ViewState, action: int, reward: float, next_state: ViewState | None
) -> Transition:
    """`next_state` is None after a skip, which ends the episode."""
    allowed_actions: Sequence[int] = list_allowed_actions(next_state) if next_state else ()
    mask = [len(allowed_actions) > 1 and index in allowed_actions for index in range(len(ACTIONS))]
    return Transition(
        state.to_vector(), action, _REWARD_SCALE * reward, (next_state or state).to_vector(), mask
    )


def load_dqn(path: Path, seed: int) -> DQN:
    dqn = DQN(STATE_SIZE, len(ACTIONS), seed, _ONLINE_HYPERPARAMETERS)
    dqn.load(path)
    return dqn

"""Constructs the policy for a preset."""

from pathlib import Path

from ce_policy.action_space import BUNDLED_POLICY, load_dqn
from ce_policy.paper import PaperPolicy
from ce_policy.policy import Policy
from ce_policy.rounds import BasePolicy


def create_policy(
    preset: str,
    seed: int,
    *,
    is_offline: bool = False,
    first_action_id: int = 1,
    checkpoint_path: Path | None = None,
) -> BasePolicy:
    """Return the policy for `preset`, which is "default" or "paper".

    The default policy resumes from `checkpoint_path` if that file exists, and otherwise starts
    from the bundled weights. `is_offline` means that every round repeats the same scenes. The
    paper's policy ignores both, and always starts from random weights.
    """
    if preset == "paper":
        return PaperPolicy(seed, first_action_id)
    weights_path = checkpoint_path if checkpoint_path and checkpoint_path.exists() else None
    dqn = load_dqn(weights_path or BUNDLED_POLICY, seed)
    return Policy(dqn, is_offline=is_offline, first_action_id=first_action_id)

"""Pretrains the DQN on recorded fault cases, and compares it with baselines on held-out cases."""

import itertools
import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from ce_core.formats.patch_file import SENSOR_PATCH_TYPE
from ce_policy.action_space import ACTIONS, SKIP, create_transition, list_allowed_actions
from ce_policy.cases import ActionSelector, FaultCase
from ce_policy.dqn import DQN, Hyperparameters
from ce_policy.state import STATE_SIZE, ViewState

NO_FAULT = "none"
_DEFAULT_UPDATE_COUNT = 6000
_PRETRAINING_HYPERPARAMETERS = Hyperparameters(
    learning_rate=5e-4, weight_decay=1e-2, discount=1.0, epsilon_end=0.5, batch_size=128
)
_DRIFT_NOISE_STD = 0.4
_CANDIDATE_THRESHOLDS = (0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 2.0)
_HEALTHY_VIEW_COUNT = 3  # Per faulty view.
_EPISODES_PER_CASE = 8


def train_dqn(
    cases: Sequence[FaultCase], seed: int, update_count: int = _DEFAULT_UPDATE_COUNT
) -> DQN:
    """As in deployment, rewards come from patch validation and never from ground truth."""
    dqn = DQN(STATE_SIZE, len(ACTIONS), seed, _PRETRAINING_HYPERPARAMETERS)
    rng = random.Random(seed)

    def sample_state(case: FaultCase, path: str) -> ViewState:
        """Sample a state with a randomized drift, so that a few dozen faults generalize."""
        state = rng.choice(case.steps[path].states)
        drift = [
            difference * rng.uniform(0, 2) + rng.gauss(0, _DRIFT_NOISE_STD)
            for difference in state.statistics_drift
        ]
        return state._replace(statistics_drift=tuple(drift))

    while dqn.update_count < update_count:
        case, path = rng.choice(cases), ""
        state: ViewState | None = sample_state(case, path)
        while state:
            action = dqn.select_action(state.to_vector(), list_allowed_actions(state))
            path += str(action)
            next_state = None if action == SKIP else sample_state(case, path)
            dqn.learn_transition(
                create_transition(
                    state, action, case.steps[path].reward if next_state else 0.0, next_state
                )
            )
            state = next_state if next_state and len(list_allowed_actions(next_state)) > 1 else None
    return dqn


def select_dqn_action(dqn: DQN, state: ViewState) -> int:
    return dqn.select_greedy_action(state.to_vector(), list_allowed_actions(state))


def select_threshold_action(thresholds: Sequence[float], state: ViewState) -> int:
    """Return the first allowed patch type whose threshold the deficit reaches, or skip."""
    eligible_actions = (
        action
        for action in list_allowed_actions(state)[1:]
        if state.deficit >= thresholds[action - 1]
    )
    return next(eligible_actions, SKIP)


def tune_thresholds(cases: Sequence[FaultCase]) -> tuple[float, ...]:
    """Grid-search one deficit threshold per patch type, to maximize the DQN's reward."""

    def compute_total_reward(thresholds: tuple[float, ...]) -> float:
        rng, select_action = random.Random(0), partial(select_threshold_action, thresholds)
        episodes = [
            (case, case.run_episode(select_action, rng))
            for case in cases
            for _ in range(_EPISODES_PER_CASE)
        ]
        return sum(
            case.steps[path[: index + 1]].reward
            for case, path in episodes
            for index in range(len(path))
        )

    return max(
        itertools.product(_CANDIDATE_THRESHOLDS, repeat=len(ACTIONS) - 1), key=compute_total_reward
    )


def compare_policies(
    training_cases: Sequence[FaultCase], test_cases: Sequence[FaultCase], dqns: Sequence[DQN]
) -> dict[str, np.ndarray]:
    """Return, by policy name, the mean `EpisodeOutcome` for each seed, with shape (seeds, 3).

    Outcomes are summed over a fleet of one faulty and three healthy views.
    """
    thresholds = partial(select_threshold_action, tune_thresholds(training_cases))
    healthy_cases = [case for case in test_cases if case.fault == NO_FAULT]
    faulty_cases = [case for case in test_cases if case.fault != NO_FAULT]
    results: dict[str, list[np.ndarray]] = {}
    for seed, dqn in enumerate(dqns):
        rng = random.Random(seed)
        selectors: dict[str, ActionSelector | None] = {
            "never": lambda state: SKIP,
            "always": None,
            "random": partial(_select_random_action, rng),
            "threshold": thresholds,
            "dqn": partial(select_dqn_action, dqn),
        }
        for name, select_action in selectors.items():
            means = (
                _compute_mean_outcome(cases, select_action, random.Random(seed))
                for cases in (faulty_cases, healthy_cases)
            )
            results.setdefault(name, []).append(np.dot([1, _HEALTHY_VIEW_COUNT], list(means)))
    return {name: np.array(rows) for name, rows in results.items()}


def _select_random_action(rng: random.Random, state: ViewState) -> int:
    return rng.choice(list_allowed_actions(state))


def _compute_mean_outcome(
    cases: Sequence[FaultCase], select_action: ActionSelector | None, rng: random.Random
) -> np.ndarray:
    """If `select_action` is None, every view gets the sensor patch."""
    outcomes = [
        case.compute_outcome(
            case.run_episode(select_action, rng)
            if select_action
            else str(ACTIONS.index(SENSOR_PATCH_TYPE))
        )
        for case in cases
        for _ in range(_EPISODES_PER_CASE)
    ]
    return np.asarray(np.mean(outcomes, 0))

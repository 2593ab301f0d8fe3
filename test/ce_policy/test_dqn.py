import random

import pytest

from ce_core.errors import InputError
from ce_policy.dqn import DQN, Transition


def test_layer_shapes_match_the_paper():
    shapes = [tensor.shape for tensor in DQN(3, 2, 0).parameters.values() if tensor.ndim == 2]
    assert shapes == [(64, 3), (64, 64), (2, 64)]


def test_dqn_learns_to_transfer_only_when_the_reward_is_positive():
    dqn, rng = DQN(3, 2, seed=1), random.Random(1)
    for _ in range(800):
        gap = rng.random()
        state = (1 - gap, 1.0, gap)
        action = dqn.select_action(state, (0, 1))
        dqn.learn_transition(Transition(state, action, action * (gap - 0.5), state, [False, False]))
    states = [(1 - gap, 1.0, gap) for gap in (0.1, 0.3, 0.7, 0.9)]
    assert [dqn.select_greedy_action(state, (0, 1)) for state in states] == [0, 0, 1, 1]
    assert dqn.epsilon == pytest.approx(0.05)


def test_same_seed_selects_the_same_actions():
    dqns = [DQN(3, 2, seed) for seed in (4, 4, 5)]
    first, second, other_seed = (
        [dqn.select_action((0.0, 0.0, 0.0), (0, 1)) for _ in range(40)] for dqn in dqns
    )
    assert first == second != other_seed


def test_saved_policy_loads_and_a_shape_mismatch_is_rejected(tmp_path):
    DQN(3, 2, 1).save(tmp_path / "dqn")
    loaded = DQN(3, 2, 2)
    loaded.load(tmp_path / "dqn")
    assert loaded.compute_q_values((0.1, 0.2, 0.3)) == DQN(3, 2, 1).compute_q_values(
        (0.1, 0.2, 0.3)
    )
    with pytest.raises(InputError, match="different state or action space"):
        DQN(4, 2, 1).load(tmp_path / "dqn")

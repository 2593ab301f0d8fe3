"""The NumPy DQN against a reference in torch."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from ce_policy.dqn import DQN, Hyperparameters, Transition
from ce_policy.network import compute_gradients

STATE_SIZE, ACTION_COUNT = 13, 4


def create_torch_network(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(STATE_SIZE, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, ACTION_COUNT),
        )


def generate_transitions(count):
    rng = np.random.default_rng(0)
    return [
        Transition(
            rng.random(STATE_SIZE).tolist(),
            int(rng.integers(ACTION_COUNT)),
            float(rng.normal()),
            rng.random(STATE_SIZE).tolist(),
            (rng.random(ACTION_COUNT) < 0.3).tolist(),
        )
        for _ in range(count)
    ]


def assert_tensors_close(arrays, tensors, tolerance):
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert arrays[name].dtype == np.float32
        np.testing.assert_allclose(arrays[name], tensor.numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", [0, 7, 2**32 + 5])
def test_initial_parameters_match(seed):
    parameters = DQN(STATE_SIZE, ACTION_COUNT, seed).parameters
    assert_tensors_close(parameters, create_torch_network(seed).state_dict(), 1e-7)


def test_gradients_match():
    network = create_torch_network(0)
    states, actions, targets, *_ = map(torch.tensor, zip(*generate_transitions(32), strict=True))
    nn.functional.mse_loss(network(states)[range(32), actions], targets).backward()
    parameters = DQN(STATE_SIZE, ACTION_COUNT, 0).parameters
    gradients = compute_gradients(parameters, states.numpy(), actions.numpy(), targets.numpy())
    expected = {name: tensor.grad for name, tensor in network.named_parameters()}
    assert_tensors_close(gradients, expected, 1e-6)


@pytest.mark.parametrize("weight_decay", [0.0, 1e-2])
def test_each_update_matches_across_target_network_syncs(weight_decay):
    settings = Hyperparameters(
        weight_decay=weight_decay, batch_size=16, warm_up_transitions=16, target_sync_interval=4
    )
    dqn, network = DQN(STATE_SIZE, ACTION_COUNT, 0, settings), create_torch_network(0)
    target_network, rng = copy.deepcopy(network), random.Random(0)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=weight_decay)
    transitions = generate_transitions(25)
    for count, transition in enumerate(transitions, 1):
        dqn.learn_transition(transition)
        if count < settings.warm_up_transitions:
            continue
        batch = zip(*rng.sample(transitions[:count], settings.batch_size), strict=True)
        states, actions, rewards, next_states, masks = map(torch.tensor, batch)
        next_values = target_network(next_states).detach().masked_fill(~masks, -torch.inf).amax(1)
        targets = rewards + settings.discount * next_values.where(masks.any(1), 0.0)
        optimizer.zero_grad()
        nn.functional.mse_loss(network(states)[range(len(states)), actions], targets).backward()
        optimizer.step()
        if dqn.update_count % settings.target_sync_interval == 0:
            target_network.load_state_dict(network.state_dict())
        assert_tensors_close(dqn.parameters, network.state_dict(), 1e-5)
    assert dqn.update_count == 10

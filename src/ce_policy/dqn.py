"""A deep Q-network (DQN) that learns online. The default hyperparameters are the paper's."""

import copy
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ce_core.errors import InputError
from ce_core.formats.tensor_file import read_tensors, write_tensors
from ce_policy import network


@dataclass(frozen=True)
class Hyperparameters:
    hidden_size: int = 64
    """Width of both hidden layers."""
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    discount: float = 0.99
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_decay: float = 0.995
    """Multiplies the exploration rate after each update."""
    replay_capacity: int = 10_000
    batch_size: int = 64
    warm_up_transitions: int = 64
    """The number of transitions to collect before the first update."""
    target_sync_interval: int = 50
    """The number of updates between two copies of the weights to the target network."""


class Transition(NamedTuple):
    state: Sequence[float]
    action: int
    reward: float
    next_state: Sequence[float]
    next_action_mask: Sequence[bool]
    """True for each action that is allowed in `next_state`. All false marks a terminal state."""


class DQN:
    def __init__(
        self, state_size: int, action_count: int, seed: int, settings: Hyperparameters | None = None
    ) -> None:
        self._settings = settings = settings or Hyperparameters()
        self._rng = random.Random(seed)
        layer_sizes = state_size, settings.hidden_size, settings.hidden_size, action_count
        self.parameters = network.initialize_parameters(layer_sizes, seed)
        self._target_parameters = copy.deepcopy(self.parameters)
        self._optimizer = network.AdamOptimizer(
            self.parameters, settings.learning_rate, settings.weight_decay
        )
        self._replay_buffer: deque[Transition] = deque(maxlen=settings.replay_capacity)
        self.epsilon = settings.epsilon_start
        self.update_count = 0

    def select_action(self, state: Sequence[float], allowed_actions: Sequence[int]) -> int:
        if self._rng.random() < self.epsilon:
            return self._rng.choice(allowed_actions)
        return self.select_greedy_action(state, allowed_actions)

    def select_greedy_action(self, state: Sequence[float], allowed_actions: Sequence[int]) -> int:
        return max(allowed_actions, key=self.compute_q_values(state).__getitem__)

    def compute_q_values(self, state: Sequence[float]) -> list[float]:
        inputs = np.array([state], np.float32)
        return list(network.compute_activations(self.parameters, inputs)[-1][0].tolist())

    def learn_transition(self, transition: Transition) -> None:
        """Add `transition` to the replay buffer and, after the warm-up, take one gradient step."""
        settings = self._settings
        self._replay_buffer.append(transition)
        if len(self._replay_buffer) < settings.warm_up_transitions:
            return
        batch = self._rng.sample(
            self._replay_buffer, min(settings.batch_size, len(self._replay_buffer))
        )
        states, actions, rewards, next_states, next_action_masks = zip(*batch, strict=True)
        targets = self._compute_targets(
            np.array(rewards, np.float32),
            np.array(next_states, np.float32),
            np.array(next_action_masks),
        )
        gradients = network.compute_gradients(
            self.parameters, np.array(states, np.float32), np.array(actions), targets
        )
        self._optimizer.apply_gradients(self.parameters, gradients)

        self.update_count += 1
        self.epsilon = max(self.epsilon * settings.epsilon_decay, settings.epsilon_end)
        if self.update_count % settings.target_sync_interval == 0:
            self._target_parameters = copy.deepcopy(self.parameters)

    def save(self, path: Path) -> None:
        write_tensors(path, "policy", {"updates": self.update_count}, self.parameters)

    def load(self, path: Path) -> None:
        description, tensors = read_tensors(path, "policy")
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        expected_shapes = {name: tensor.shape for name, tensor in self.parameters.items()}
        for name in sorted(shapes.keys() | expected_shapes.keys()):
            if shapes.get(name) != expected_shapes.get(name):
                raise InputError(
                    f"{path}: the policy has a different state or action space: tensor {name!r} "
                    f"has shape {shapes.get(name)}, expected {expected_shapes.get(name)}"
                )
        self.parameters = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        self._target_parameters = copy.deepcopy(self.parameters)
        self.update_count = description["updates"]

    def _compute_targets(
        self, rewards: np.ndarray, next_states: np.ndarray, next_action_masks: np.ndarray
    ) -> np.ndarray:
        """The one-step temporal-difference targets. A terminal state has a value of 0."""
        q_values = network.compute_activations(self._target_parameters, next_states)[-1]
        max_q_values = np.where(next_action_masks, q_values, -np.inf).max(1)
        next_values = np.where(next_action_masks.any(1), max_q_values, 0)
        return rewards + self._settings.discount * next_values

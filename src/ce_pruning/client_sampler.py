"""Sampling the UAVs that take part in a round."""

import math
from collections.abc import Collection, Sequence

import numpy as np


class ClientSampler:
    """Samples without replacement, so that all UAVs carry the same load."""

    def __init__(
        self, uav_names: Sequence[str], sample_fraction: float, quorum_fraction: float, seed: int
    ) -> None:
        self.uav_names, self._quorum_fraction = tuple(uav_names), quorum_fraction
        self.sample_size = max(round(sample_fraction * len(uav_names)), 1)
        self._rng = np.random.default_rng(seed)
        self._queue: list[str] = []
        self.unresponsive_uavs: set[str] = set()

    def sample_clients(self) -> tuple[str, ...]:
        """A UAV that missed its last round is still sampled, but in addition to `sample_size`."""
        sampled: list[str] = []
        while len(set(sampled) - self.unresponsive_uavs) < self.sample_size and len(sampled) < len(
            self.uav_names
        ):
            if not set(self._queue) - set(sampled):
                self._queue += self._rng.permutation(self.uav_names).tolist()
            sampled.append(next(name for name in self._queue if name not in sampled))
            self._queue.remove(sampled[-1])
        return tuple(sampled)

    def check_quorum(
        self, requested: Collection[str], missing: Collection[str], expected_count: int = 0
    ) -> bool:
        """Record the unresponsive UAVs, and return whether the replies form a quorum.

        The quorum is a fraction of `expected_count` or, if that is 0, of the requested UAVs that
        were responsive before this round.
        """
        expected = expected_count or len(set(requested) - self.unresponsive_uavs)
        self.unresponsive_uavs = self.unresponsive_uavs - set(requested) | set(missing)
        return len(requested) - len(missing) >= max(math.ceil(self._quorum_fraction * expected), 1)

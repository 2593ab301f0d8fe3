"""A UAV's data: its own images, or its partition of a common data set."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# The maximum is the number of images that can be evaluated within one round.
_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES = 0.1, 500


@dataclass(frozen=True, eq=False)
class ClientDataset:
    training_data: Any
    holdout_data: Any

    def compute_class_frequencies(self, class_count: int) -> np.ndarray:
        """Return each class's frequency in the training data, smoothed so that none is zero."""
        labels = self.training_data.labels
        counts = np.bincount(labels[labels >= 0], minlength=class_count) + 1
        return np.asarray(counts / counts.sum(), np.float32)

    @classmethod
    def from_indices(cls, data: Any, indices: np.ndarray, *, use_holdout: bool) -> "ClientDataset":
        holdout_count = min(math.ceil(_HOLDOUT_FRACTION * len(indices)), _MAX_HOLDOUT_IMAGES)
        holdout_count = holdout_count if use_holdout and len(indices) > 1 else 0
        return cls(
            data.select_subset(indices[holdout_count:]), data.select_subset(indices[:holdout_count])
        )


def partition_indices(
    labels: np.ndarray, uav_count: int, concentration: float, seed: int
) -> list[np.ndarray]:
    """Return each UAV's image indices.

    With `concentration` 0, every class is split evenly. Otherwise each class is split by a
    Dirichlet distribution with that concentration: the lower it is, the fewer classes a UAV gets.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(labels))
    if not concentration:
        order = order[np.argsort(labels[order], kind="stable")]
        return [rng.permutation(order[uav::uav_count]) for uav in range(uav_count)]
    uav_indices = np.zeros(len(labels), np.int64)
    for label in np.unique(labels):
        class_mask = labels == label
        uav_indices[class_mask] = rng.choice(
            uav_count, class_mask.sum(), p=rng.dirichlet([concentration] * uav_count)
        )
    return [order[uav_indices[order] == uav] for uav in range(uav_count)]

"""A partially pruned model, described in a few kilobytes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ce_core.formats.tensor_file import Tensors, compute_digest, encode_tensors, read_tensors
from ce_pruning.blobs import BlobStore
from ce_pruning.groups import ChannelCoupling

WEIGHTS_FILE_KIND = "weights"
"""The file kind of the blobs that a snapshot refers to."""


@dataclass(frozen=True, eq=False)
class ModelSnapshot:
    """A reference to the latest weights, plus all changes since they were written.

    Weights are therefore transferred only when they change, and a UAV that missed any number of
    rounds needs no data from those rounds.
    """

    original_blob: str
    """Name of the blob with the unpruned model, its metadata and its channel coupling."""
    weights_blob: str
    weights_plan: np.ndarray
    """The plan whose channels `weights_blob` contains."""
    plan: np.ndarray
    statistics: Tensors
    """BatchNorm statistics and int8 limits for `plan`. They override those in `weights_blob`."""

    @classmethod
    def from_original(cls, original_blob: str, coupling: ChannelCoupling) -> ModelSnapshot:
        full_plan = np.ones(len(coupling.group_indices), bool)
        return cls(original_blob, original_blob, full_plan, full_plan, {})

    @cached_property
    def identity(self) -> str:
        return compute_digest(*reversed(self.to_parts("")))

    @property
    def blob_names(self) -> list[str]:
        return list(dict.fromkeys([self.original_blob, self.weights_blob]))

    def load_tensors(
        self, blob_store: BlobStore, coupling: ChannelCoupling
    ) -> dict[str, np.ndarray]:
        _, stored_tensors = read_tensors(blob_store.get_path(self.weights_blob), WEIGHTS_FILE_KIND)
        return {
            **coupling.prune_tensors(stored_tensors, self.weights_plan, self.plan),
            **self.statistics,
        }

    def with_plan(self, plan: np.ndarray, coupling: ChannelCoupling) -> ModelSnapshot:
        statistics = coupling.prune_tensors(self.statistics, self.plan, plan)
        return replace(self, plan=plan, statistics=statistics)

    def with_weights(self, tensors: Tensors, blob_store: BlobStore) -> ModelSnapshot:
        weights = blob_store.write_blob(encode_tensors(WEIGHTS_FILE_KIND, {}, tensors))
        return ModelSnapshot(self.original_blob, weights, self.plan, self.plan, {})

    def to_parts(self, prefix: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return JSON metadata, and tensors whose names start with `prefix`."""
        snapshot_tensors = {
            "had": np.packbits(self.weights_plan),
            "plan": np.packbits(self.plan),
            **self.statistics,
        }
        metadata = {
            "origin": self.original_blob,
            "weights": self.weights_blob,
            "channels": len(self.plan),
        }
        return metadata, {prefix + name: tensor for name, tensor in snapshot_tensors.items()}

    @classmethod
    def from_parts(cls, metadata: dict[str, Any], tensors: Tensors, prefix: str) -> ModelSnapshot:
        snapshot_tensors = {
            n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)
        }
        weights_plan, plan = (
            np.unpackbits(snapshot_tensors.pop(n), count=metadata["channels"])
            for n in ("had", "plan")
        )
        return cls(
            metadata["origin"], metadata["weights"], weights_plan > 0, plan > 0, snapshot_tensors
        )

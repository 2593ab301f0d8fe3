"""The request and the reply of a round. Each is transferred as a file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from ce_core.errors import InputError
from ce_core.formats.tensor_file import Tensors, compute_digest, encode_tensors, read_tensors
from ce_pruning.snapshot import ModelSnapshot

RoundType = Literal[
    "roll_call", "rank", "signed_rank", "statistics", "limits", "train", "score", "adopt"
]
RANKS_KEY, CLASS_FREQUENCIES_KEY, METRIC_COUNTS_KEY = "ranks", "shares", "tallies"
NO_RESPONSE_REASON, TIMEOUT_REASON = "no answer", "past the deadline"


def compute_layout_hash(tensors: Tensors) -> str:
    """Hash tensor names, dtypes and shapes, so that an edge can check replies without a model."""
    return compute_digest({}, sorted((name, str(t.dtype), t.shape) for name, t in tensors.items()))


def select_calibration_tensors(tensors: Tensors, round_type: RoundType) -> dict[str, np.ndarray]:
    """Select the tensors that a `limits` or `statistics` round returns."""
    suffixes = (
        (".limit",) if round_type == "limits" else (".limit", ".running_mean", ".running_var")
    )
    return {name: tensor for name, tensor in tensors.items() if name.endswith(suffixes)}


class RoundParameters(BaseModel, frozen=True, allow_inf_nan=False):
    """The parameters of a round. The field names are keys in the request file."""

    run: str
    round: int
    work: RoundType
    uavs: tuple[str, ...]
    """The UAVs sampled for this round."""
    layout: str
    """Layout hash of the tensors that a reply must contain."""
    samples: int = 0
    """Maximum samples per UAV. With 0, only each UAV's own budget applies."""
    seconds: float = 0.0
    """Maximum computation time."""
    rate: float = 0.0
    """Learning rate of a `train` round."""
    shares: tuple[float, ...] = ()
    """For `train` rounds: the frequency of each class in the whole fleet's data."""
    seed: int = 0
    holds_out: bool = True
    """Whether UAVs hold out part of their data for evaluation."""
    tolerance: float = 0.0
    """For `adopt` rounds: the largest mAP50 drop that a view accepts."""


@dataclass(frozen=True, eq=False)
class RoundRequest:
    parameters: RoundParameters
    snapshot: ModelSnapshot

    def encode(self) -> bytes:
        metadata, tensors = self.snapshot.to_parts("")
        return encode_tensors(
            "order", {**self.parameters.model_dump(), "snapshot": metadata}, tensors
        )

    @classmethod
    def load(cls, path: Path) -> RoundRequest:
        metadata, tensors = read_tensors(path, "order")
        return cls(
            RoundParameters(**metadata),
            ModelSnapshot.from_parts(metadata["snapshot"], tensors, ""),
        )


class ResourceUsage(BaseModel, frozen=True, allow_inf_nan=False):
    """One node's resource usage in a round, or its sum over rounds."""

    rounds: int = Field(default=0, ge=0)
    samples: int = Field(default=0, ge=0, le=2**40)
    cpu_seconds: float = Field(default=0, ge=0)
    bytes_up: int = Field(default=0, ge=0)
    bytes_down: int = Field(default=0, ge=0)

    def __add__(self, other: ResourceUsage) -> ResourceUsage:
        return ResourceUsage(**{key: value + getattr(other, key) for key, value in self})


class ReplyMetadata(BaseModel, frozen=True):
    """The round that a reply belongs to, and the nodes that took part."""

    run: str
    round: int
    model: str
    count: int = Field(default=0, ge=0, le=2**40)
    """Number of samples that the tensors are averaged over."""
    efforts: dict[str, ResourceUsage] = {}
    """Resource usage, by node name."""
    missing: dict[str, str] = {}
    """The failure reason for each sampled UAV that did not contribute."""
    remarks: dict[str, str] = {}
    """For `adopt` rounds: the outcome of the deployment, by UAV name."""


@dataclass(frozen=True, eq=False)
class RoundReply:
    metadata: ReplyMetadata
    tensors: Tensors
    """Means over the samples. Unlike sums, they fit in 16 bits; `count` recovers the sums."""

    @classmethod
    def from_request(
        cls, round_request: RoundRequest, tensors: Tensors, **metadata: object
    ) -> RoundReply:
        identifiers = {
            "run": round_request.parameters.run,
            "round": round_request.parameters.round,
            "model": round_request.snapshot.identity,
        }
        return cls(ReplyMetadata.model_validate(identifiers | metadata), tensors)

    def encode(self) -> bytes:
        return encode_tensors("reply", self.metadata.model_dump(), self.tensors)

    @classmethod
    def load(cls, path: Path) -> RoundReply:
        try:
            metadata, tensors = read_tensors(path, "reply")
            return cls(ReplyMetadata.model_validate(metadata), tensors)
        except (InputError, ValidationError, TypeError) as error:
            raise InputError("malformed: the reply file is incomplete or invalid") from error

    def validate_against(self, round_request: RoundRequest) -> RoundReply:
        """Raise `InputError` if the reply is stale or malformed, and so must not be averaged."""
        metadata, parameters = self.metadata, round_request.parameters
        if (metadata.run, metadata.round) != (parameters.run, parameters.round):
            raise InputError(
                f"stale: reply has round={metadata.round}, expected {parameters.round}"
            )
        if metadata.model != round_request.snapshot.identity:
            raise InputError(f"stale: reply is for another model, {metadata.model[:32]}")
        if metadata.count and compute_layout_hash(self.tensors) != parameters.layout:
            raise InputError("malformed: tensor names, dtypes or shapes differ from the request")
        for name, tensor in self.tensors.items():
            if not np.isfinite(tensor).all():
                raise InputError(f"malformed: {name} is not finite")
            is_non_negative = name.endswith(
                (".running_var", ".limit", CLASS_FREQUENCIES_KEY, METRIC_COUNTS_KEY)
            )
            is_non_negative |= (name, parameters.work) == (RANKS_KEY, "rank")
            if is_non_negative and (tensor < 0).any():
                raise InputError(f"malformed: {name} is negative")
        return self

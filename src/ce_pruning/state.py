"""The cloud's persistent state, which is saved after every round."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from ce_core.formats.tensor_file import read_tensors, write_tensors
from ce_pruning.rounds import ResourceUsage
from ce_pruning.snapshot import ModelSnapshot

_CHECKPOINT_FILE_KIND = "pruning checkpoint"


class Stage(BaseModel):
    """One attempt: prune to `target`, fine-tune, evaluate. Costs are fractions of the original."""

    start: float
    target: float
    seconds: float
    began: float
    """Start time in elapsed run seconds, which exclude any downtime of the cloud."""
    ticks: int
    tick: int = 0
    overhead: float = 0.0
    """Seconds that a training round takes in addition to its computation."""
    timed: bool = False
    """Whether a latency goal is known to be met."""


class StageResult(BaseModel):
    """The evaluation at the end of a stage."""

    filters_pruned: float
    macs: float
    cost: float
    score: float
    original: float
    passed: bool


class RunRecord(BaseModel):
    """The progress of a run. The field names are keys in the checkpoint file."""

    job: str
    """Hash of the model, the data and the settings. Another job's checkpoint is rejected."""
    run: str
    round: int = 0
    seconds: float = 0.0
    fresh: bool = True
    """Whether the BatchNorm statistics are up to date for the current plan."""
    speedup: float = 0.0
    """The speed-up that a latency goal requires. It is measured once."""
    stage: Stage | None = None
    met: bool = False
    """Whether the goal has been met."""
    marks: list[StageResult] = []
    """The result of each finished stage."""
    efforts: dict[str, ResourceUsage] = {}
    """Total resource usage, by node name."""
    first_download: dict[str, int] = {}
    """Bytes that each node had downloaded after registration."""
    missed: dict[str, int] = {}
    """Number of missed rounds, by UAV name."""


@dataclass(eq=False)
class PruningState:
    record: RunRecord
    current: ModelSnapshot
    best: ModelSnapshot
    """The smallest model that has passed a stage."""

    def save(self, path: Path) -> None:
        current, current_tensors = self.current.to_parts("current.")
        best, best_tensors = self.best.to_parts("best.")
        metadata = {"record": self.record.model_dump(), "current": current, "best": best}
        write_tensors(path, _CHECKPOINT_FILE_KIND, metadata, current_tensors | best_tensors)

    @classmethod
    def load(cls, path: Path) -> PruningState:
        metadata, tensors = read_tensors(path, _CHECKPOINT_FILE_KIND)
        snapshots = (
            ModelSnapshot.from_parts(metadata[n], tensors, f"{n}.") for n in ("current", "best")
        )
        return cls(RunRecord(**metadata["record"]), *snapshots)

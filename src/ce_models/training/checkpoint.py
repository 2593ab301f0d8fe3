"""The state from which an interrupted training run resumes."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ce_core.errors import InputError
from ce_core.formats.tensor_file import read_tensors, write_tensors


@dataclass(frozen=True)
class TrainingProgress:
    step: int = 0
    fraction: float = 0.0
    """The completed fraction of the schedule."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run_hash: str
    """Hash of the data and the model spec. A checkpoint with another hash is rejected."""
    network: nn.Module
    optimizer: torch.optim.Optimizer

    def save(self, progress: TrainingProgress) -> None:
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        description = {"run": self.run_hash, "step": progress.step, "progress": progress.fraction}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        write_tensors(self.path, "checkpoint", description, arrays)

    def restore(self) -> TrainingProgress:
        description, arrays = read_tensors(self.path, "checkpoint")
        if description["run"] != self.run_hash:
            raise InputError(
                f"{self.path}: was written by a run with other data or settings; "
                "finish that run, delete this file, or choose another --out"
            )
        weights, state = {}, self.optimizer.state_dict()
        parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        for name, array in arrays.items():
            section, key = name.split(".", 1)
            tensor = torch.tensor(array)
            if section == "network":
                weights[key] = tensor
                continue
            index, key = key.split(".")
            # The fused optimiser needs each moment to have the memory layout of its parameter.
            if tensor.dim():
                tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
            state["state"].setdefault(int(index), {})[key] = tensor
        self.network.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        return TrainingProgress(description["step"], description["progress"])

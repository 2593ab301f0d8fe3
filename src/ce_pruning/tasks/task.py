"""The interface between pruning and one kind of model."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ce_core.formats.tensor_file import Tensors
from ce_models.runtimes.eager import resolve_torch_device
from ce_models.training.hardware import disable_malloc_trim
from ce_pruning.groups import ChannelCoupling

_MIN_BENCHMARK_SECONDS, _MIN_BENCHMARK_CALLS = 1.0, 9


class PruningTask(ABC):
    """The types of `data` and `batch` are specific to each task.

    `data` has a length, `select_subset(indices)`, and `labels` with one class index per image.
    """

    kind: ClassVar[str]
    metric_name: ClassVar[str]
    """The name of the evaluation metric, as `ce eval` reports it."""
    learning_rate: ClassVar[float]
    """Peak learning rate of fine-tuning."""
    momentum: ClassVar[float] = 0.0
    """Server momentum between fine-tuning rounds."""
    rank_sample_count: ClassVar[int]
    """Samples in one ranking round, summed over all UAVs."""
    reconstructs_channels: ClassVar[bool]
    """If true, pruned channels are reconstructed and the BatchNorm statistics are frozen. If false,
    only those statistics are re-estimated, so no weights are sent unless fine-tuning is on."""
    scoring_seconds: ClassVar[float]
    """Time to finish a stage on two cores: calibration, compilation and evaluation."""

    def __init__(self, spec: Any, tensors: Tensors, device: str, thread_count: int) -> None:
        """`tensors` are the unpruned model's. `device` and `thread_count` are as for a detector."""
        disable_malloc_trim()
        if thread_count:
            torch.set_num_threads(thread_count)
        self.spec, self.tensors = spec, tensors
        self._runtime_options: dict[str, Any] = {"device": device, "threads": thread_count}
        self.device = resolve_torch_device("cpu" if device == "reference" else device)

    def to_parts(self) -> tuple[dict[str, Any], Tensors]:
        return {"kind": self.kind, "spec": asdict(self.spec)}, self.tensors

    @abstractmethod
    def build_network(self, tensors: Tensors) -> nn.Module: ...

    @abstractmethod
    def trace_coupling(self) -> ChannelCoupling: ...

    @abstractmethod
    def build_model(self, tensors: Tensors) -> Any:
        """Return a model object that can be saved."""

    @abstractmethod
    def load_data(self, path: Path, *, for_evaluation: bool) -> Any:
        """Load the training split of a data set, or its evaluation split if `for_evaluation`."""

    @abstractmethod
    def generate_batches(self, data: Any, seed: int, round_type: str) -> Iterator[Any]:
        """Yield the batches for at most one round. A batch has a length, and can be sliced."""

    @abstractmethod
    def compute_sample_losses(self, network: nn.Module, batch: Any) -> Tensor:
        """Return one loss per sample of a ranking batch. The forward pass runs every layer."""

    @abstractmethod
    def create_training_loss(
        self,
        network: nn.Module,
        get_channel_mask: Callable[[str], np.ndarray],
        class_frequency_ratios: np.ndarray,
    ) -> Callable[[Any], Tensor]:
        """Return the loss function for fine-tuning.

        `get_channel_mask(layer_name)` marks the original input channels that a layer retains.
        `class_frequency_ratios` is each class's frequency on this UAV divided by that in the fleet.
        """

    @abstractmethod
    def create_empty_counts(self, *, exact: bool = False) -> np.ndarray:
        """Return zero metric counts. Counts add up over UAVs; `exact` ones are too large to
        send."""

    @abstractmethod
    def compute_metric_counts(
        self, tensors: Tensors, data: Any, *, exact: bool = False
    ) -> np.ndarray: ...

    @abstractmethod
    def compute_score(self, metric_counts: np.ndarray) -> float:
        """Return the evaluation metric, from 0 to 1."""

    @abstractmethod
    def create_inference_call(self, tensors: Tensors) -> Callable[[], object]:
        """Return a function that runs the model once, as it would be deployed."""

    def measure_latencies(self, *models: Tensors) -> list[float]:
        """Return median seconds per frame. Runs are interleaved, so all models see equal load."""
        calls = [self.create_inference_call(tensors) for tensors in models]
        times: list[list[float]] = [[] for _ in calls]
        while len(times[0]) < _MIN_BENCHMARK_CALLS or sum(times[0]) < _MIN_BENCHMARK_SECONDS:
            for call, model_times in zip(calls, times, strict=True):
                # Warm the CPU caches with this model first.
                call()
                start_time = time.perf_counter()
                call()
                model_times.append(time.perf_counter() - start_time)
        return list(map(statistics.median, times))

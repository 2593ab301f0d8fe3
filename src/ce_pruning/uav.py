"""A UAV's computation for each round type. Its images never leave this client."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ce_core.errors import InputError
from ce_core.formats.tensor_file import Tensors, read_tensors
from ce_models.training.calibration import estimate_norm_statistics, measure_activation_limits
from ce_models.training.schedule import apply_gradient_step
from ce_models.weights import export_weights
from ce_pruning.blobs import BlobStore
from ce_pruning.channel_reconstruction import get_probe_layers
from ce_pruning.data_partition import ClientDataset
from ce_pruning.groups import ChannelCoupling
from ce_pruning.moments import collect_moments
from ce_pruning.rounds import (
    CLASS_FREQUENCIES_KEY,
    METRIC_COUNTS_KEY,
    RANKS_KEY,
    ResourceUsage,
    RoundParameters,
    RoundReply,
    RoundRequest,
    select_calibration_tensors,
)
from ce_pruning.snapshot import WEIGHTS_FILE_KIND
from ce_pruning.tasks import PruningTask, create_task
from ce_pruning.taylor import compute_signed_ranks, compute_taylor_ranks

_WARM_UP_STEPS = 4
_CALIBRATION_BATCHES = 2
_WEIGHT_DECAY = 0.05


class _LimitedBatches:
    """Yields at least one batch, and continues until `max_samples` or until `should_stop()`."""

    def __init__(
        self, batches: Iterator[Any], max_samples: float, should_stop: Callable[[], bool]
    ) -> None:
        self._batches, self._max_samples, self._should_stop = batches, max_samples, should_stop
        self.calibration_batches: list[Any] = []
        self.sample_count = 0

    def __iter__(self) -> Iterator[Any]:
        # BatchNorm cannot compute statistics from a single sample, so batches are cut to 2 or more.
        for full_batch in self._batches:
            batch = full_batch[
                : max(int(min(self._max_samples - self.sample_count, len(full_batch))), 2)
            ]
            self.sample_count += len(batch)
            self.calibration_batches = [*self.calibration_batches, batch][:_CALIBRATION_BATCHES]
            yield batch
            if self.sample_count >= self._max_samples or self._should_stop():
                return


class PruningClient:
    def __init__(
        self,
        name: str,
        blob_store: BlobStore,
        load_dataset: Callable[[PruningTask, RoundParameters], ClientDataset],
        *,
        budget: int = 0,
        device: str = "auto",
        threads: int = 0,
        deploy_model: Callable[[Any, RoundParameters], str] | None = None,
    ) -> None:
        """`load_dataset` is called once per run. `budget` is the sample limit per round, or 0.

        `deploy_model` offers a model to the view's detector, and returns the outcome as text.
        """
        self.name = name
        self._blob_store = blob_store
        self._load_dataset = load_dataset
        self._deploy_model = deploy_model
        self._sample_budget, self._device, self._thread_count = budget, device, threads
        self._run_cache: tuple[str, PruningTask, ChannelCoupling, ClientDataset] | None = None
        self._original_metric_counts: np.ndarray | None = None

    def handle_request(
        self, round_request: RoundRequest, should_stop: Callable[[], bool] = lambda: False
    ) -> RoundReply:
        """The request's blobs must be in the blob store. `should_stop` ends the round early."""
        deadline = time.monotonic() + (round_request.parameters.seconds or np.inf)
        start_cpu_seconds = time.process_time()
        parameters = round_request.parameters
        task, coupling, dataset = self._prepare_run(round_request)
        sample_count, remarks = 0, {}
        if parameters.work == "roll_call":
            result: Tensors = {
                CLASS_FREQUENCIES_KEY: dataset.compute_class_frequencies(len(task.spec.classes))
            }
            reply_weight = len(dataset.training_data)
        elif parameters.work == "adopt":
            if self._deploy_model is None:
                raise InputError("cannot deploy the model: this UAV has no detector")
            model = task.build_model(
                round_request.snapshot.load_tensors(self._blob_store, coupling)
            )
            result, reply_weight, remarks = (
                {},
                1,
                {self.name: self._deploy_model(model, parameters)},
            )
        elif parameters.work == "score":
            result, reply_weight = self._evaluate_models(round_request), 1
            sample_count = len(dataset.holdout_data)
        else:
            entropy = np.random.SeedSequence(
                [parameters.seed, parameters.round, *self.name.encode()]
            )
            seed = int(entropy.generate_state(1)[0])
            torch.manual_seed(seed)
            max_samples = min(parameters.samples or np.inf, self._sample_budget or np.inf)
            batches = task.generate_batches(dataset.training_data, seed, parameters.work)
            limited_batches = _LimitedBatches(
                batches, max_samples, lambda: should_stop() or time.monotonic() > deadline
            )
            result = self._process_batches(round_request, limited_batches)
            reply_weight = sample_count = limited_batches.sample_count
        usage = ResourceUsage(
            rounds=1, samples=sample_count, cpu_seconds=time.process_time() - start_cpu_seconds
        )
        return RoundReply.from_request(
            round_request, result, count=reply_weight, efforts={self.name: usage}, remarks=remarks
        )

    def _prepare_run(
        self, round_request: RoundRequest
    ) -> tuple[PruningTask, ChannelCoupling, ClientDataset]:
        if self._run_cache is None or self._run_cache[0] != round_request.parameters.run:
            metadata, tensors = read_tensors(
                self._blob_store.get_path(round_request.snapshot.original_blob), WEIGHTS_FILE_KIND
            )
            task = create_task(metadata, tensors, self._device, self._thread_count)
            coupling = ChannelCoupling.from_json(metadata["coupling"])
            dataset = self._load_dataset(task, round_request.parameters)
            if not len(dataset.training_data):
                raise InputError("the UAV has no training images")
            self._run_cache = round_request.parameters.run, task, coupling, dataset
            self._original_metric_counts = None
        return self._run_cache[1:]

    def _evaluate_models(self, round_request: RoundRequest) -> Tensors:
        """Evaluate the original model too, so that both scores come from the same UAVs' data."""
        task, coupling, dataset = self._prepare_run(round_request)
        if self._original_metric_counts is None:
            self._original_metric_counts = task.compute_metric_counts(
                task.tensors, dataset.holdout_data
            )
        current_counts = self._original_metric_counts
        if not round_request.snapshot.plan.all():
            current_counts = task.compute_metric_counts(
                round_request.snapshot.load_tensors(self._blob_store, coupling),
                dataset.holdout_data,
            )
        return {
            METRIC_COUNTS_KEY: np.array([self._original_metric_counts, current_counts], np.float32)
        }

    def _process_batches(self, round_request: RoundRequest, batches: _LimitedBatches) -> Tensors:
        task, coupling, dataset = self._prepare_run(round_request)
        network = task.build_network(
            round_request.snapshot.load_tensors(self._blob_store, coupling)
        )
        round_type = round_request.parameters.work

        def compute_losses(batch: Any) -> torch.Tensor:
            return task.compute_sample_losses(network, batch)

        if round_type in ("statistics", "limits"):
            if round_type == "statistics":
                estimate_norm_statistics(network, compute_losses, batches)
            measure_activation_limits(
                network, compute_losses, batches.calibration_batches or batches
            )
            return select_calibration_tensors(export_weights(network), round_type)
        if round_type == "train":

            def get_channel_mask(layer_name: str) -> np.ndarray:
                group = next(layer.source for layer in coupling.layers if layer.name == layer_name)
                return np.asarray(round_request.snapshot.plan[coupling.group_indices == group])

            network.train(not task.reconstructs_channels).requires_grad_()
            class_frequency_ratios = (
                dataset.compute_class_frequencies(len(task.spec.classes))
                / round_request.parameters.shares
            )
            _train_network(
                network,
                task.create_training_loss(network, get_channel_mask, class_frequency_ratios),
                batches,
                round_request.parameters.rate,
            )
            return export_weights(network)
        if round_type == "signed_rank":
            return {
                RANKS_KEY: compute_signed_ranks(network, coupling, compute_losses, batches).astype(
                    np.float32
                )
            }
        widths = coupling.compute_widths(round_request.snapshot.plan)
        probe_widths = {
            name: widths[group]
            for name, group in get_probe_layers(coupling).items()
            if task.reconstructs_channels
        }
        with collect_moments(network, probe_widths) as sums:
            ranks = compute_taylor_ranks(network, coupling, compute_losses, batches)
        moments = {name: (total / total[-1, -1]).cpu().numpy() for name, total in sums.items()}
        return {RANKS_KEY: ranks.astype(np.float32), **moments}


def _train_network(
    network: nn.Module,
    loss_function: Callable[[Any], torch.Tensor],
    batches: _LimitedBatches,
    learning_rate: float,
) -> None:
    trainable_parameters = [
        parameter for parameter in network.parameters() if parameter.requires_grad
    ]
    groups = [
        {
            "params": [p for p in trainable_parameters if (p.dim() > 1) == is_matrix],
            "weight_decay": _WEIGHT_DECAY * is_matrix,
        }
        for is_matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step, batch in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * min(step / _WARM_UP_STEPS, 1)
        apply_gradient_step(optimizer, loss_function(batch))

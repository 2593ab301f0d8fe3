"""Trains a classifier: ResNet-18 from ImageNet weights, or AlexNet from scratch."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ce_classifier.batches import Batch, BatchLoader
from ce_classifier.network import ResNet18, build_classifier_network
from ce_core.formats.classifier_file import ClassifierModel, ClassifierSpec
from ce_core.formats.tensor_file import compute_digest
from ce_data.datasets.classification import ClassificationDataset
from ce_models.training.calibration import estimate_norm_statistics, measure_activation_limits
from ce_models.training.hardware import autocast, disable_malloc_trim, move_to_device
from ce_models.training.imagenet import load_imagenet_weights
from ce_models.training.schedule import (
    CALIBRATION_BATCHES,
    TrainingConfig,
    TrainingLoop,
    TrainingRun,
)
from ce_models.weights import export_weights

DEFAULT_CONFIG = TrainingConfig(
    batch_size=128, backbone_learning_rate=8e-4, head_learning_rate=3e-3, warm_up_fraction=0.1
)


def compute_cross_entropy(
    network: nn.Module, batch: Batch, logit_bias: Tensor | float = 0
) -> Tensor:
    """Return (B,) losses, with `logit_bias` added to the logits."""
    device = next(network.parameters()).device
    with autocast(device):
        (logits,) = network(torch.from_numpy(batch.images).to(device))
    labels = torch.from_numpy(batch.labels).to(device)
    return functional.cross_entropy(logits + logit_bias, labels, reduction="none")


def train_classifier(
    dataset: ClassificationDataset,
    spec: ClassifierSpec,
    run: TrainingRun,
    *,
    config: TrainingConfig = DEFAULT_CONFIG,
    device: torch.device,
    backbone_path: Path | None = None,
) -> ClassifierModel:
    disable_malloc_trim()
    torch.manual_seed(config.seed)
    network = move_to_device(build_classifier_network(spec), device)
    training_loop = TrainingLoop(
        network, compute_digest({"labels": dataset.labels}, asdict(spec)), run, config
    )
    if isinstance(network, ResNet18) and not training_loop.is_resumed:
        load_imagenet_weights(network.resnet, backbone_path)
    loader = BatchLoader(dataset, spec.size, config.cache_bytes)
    batch_size = min(config.batch_size, len(dataset))

    def select_indices(step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, len(dataset) // batch_size)
        order = np.random.default_rng([config.seed, epoch]).permutation(len(dataset))
        return order[batch_index * batch_size :][:batch_size]

    def iterate_losses() -> Iterator[Tensor]:
        for step in itertools.count(training_loop.initial_progress.step):
            indices, rng = select_indices(step), np.random.default_rng([config.seed, 1, step])
            yield compute_cross_entropy(network, loader.load_augmented_batch(indices, rng)).mean()

    def iterate_image_batches(batch_count: int) -> Iterator[Tensor]:
        return (
            torch.from_numpy(loader.load_batch(select_indices(step)).images).to(device)
            for step in range(batch_count)
        )

    batch_count = min(CALIBRATION_BATCHES, training_loop.run_steps(iterate_losses()).step)
    with autocast(device):
        estimate_norm_statistics(network, network, iterate_image_batches(batch_count))
    measure_activation_limits(network, network, iterate_image_batches(min(batch_count, 3)))
    return ClassifierModel(spec, export_weights(network))

"""Pruning a classifier."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ce_classifier.batches import Batch, BatchLoader
from ce_classifier.classifier import Classifier
from ce_classifier.network import build_classifier_network
from ce_classifier.training import compute_cross_entropy
from ce_core.formats.classifier_file import ClassifierModel
from ce_core.formats.tensor_file import Tensors
from ce_data.datasets.classification import (
    ClassificationDataset,
    load_classification_splits,
    select_split,
)
from ce_models.training.hardware import move_to_device
from ce_models.weights import load_frozen_weights
from ce_pruning.groups import ChannelCoupling
from ce_pruning.tasks.task import PruningTask

_BATCH_SIZE = 64
_LOCAL_EPOCHS = 2
_CACHE_BYTES = 512 << 20


@lru_cache(16)
def _get_cached_batches(data: ClassificationDataset, image_size: int) -> BatchLoader:
    return BatchLoader(data, image_size, _CACHE_BYTES)


class ClassificationTask(PruningTask):
    kind, metric_name, learning_rate, rank_sample_count = "classifier", "accuracy", 1e-3, 1152
    reconstructs_channels, scoring_seconds = False, 20.0

    def build_network(self, tensors: Tensors) -> nn.Module:
        return move_to_device(
            load_frozen_weights(build_classifier_network(self.spec), tensors), self.device
        )

    def trace_coupling(self) -> ChannelCoupling:
        from ce_pruning.tracing import trace_coupling

        network = self.build_network(self.tensors).cpu()
        image = torch.zeros(1, self.spec.size, self.spec.size, 3)
        return trace_coupling(network, lambda: network(image), [network.get_submodule("output")])

    def build_model(self, tensors: Tensors) -> ClassifierModel:
        return ClassifierModel(self.spec, tensors)

    def load_data(self, path: Path, *, for_evaluation: bool) -> ClassificationDataset:
        dataset = select_split(
            load_classification_splits(path), path, for_evaluation=for_evaluation
        )
        return dataset.with_classes(self.spec.classes, path)

    def generate_batches(
        self, data: ClassificationDataset, seed: int, round_type: str
    ) -> Iterator[Batch]:
        rng, loader = np.random.default_rng(seed), _get_cached_batches(data, self.spec.size)
        for _ in range(_LOCAL_EPOCHS if round_type == "train" else 1):
            order = rng.permutation(len(data))
            # BatchNorm cannot compute statistics from a single sample.
            order = order.repeat(2) if len(order) == 1 and round_type != "rank" else order
            for batch_indices in np.array_split(order, -(-len(order) // _BATCH_SIZE)):
                yield (
                    loader.load_augmented_batch(batch_indices, rng)
                    if round_type == "train"
                    else loader.load_batch(batch_indices)
                )

    def compute_sample_losses(self, network: nn.Module, batch: Batch) -> Tensor:
        return compute_cross_entropy(network, batch)

    def create_training_loss(
        self,
        network: nn.Module,
        get_channel_mask: Callable[[str], np.ndarray],
        class_frequency_ratios: np.ndarray,
    ) -> Callable[[Batch], Tensor]:
        """Add this UAV's label skew to the logits, so that the network does not learn it."""
        bias = torch.tensor(np.log(class_frequency_ratios), dtype=torch.float32, device=self.device)
        return lambda batch: compute_cross_entropy(network, batch, bias).mean()

    def create_empty_counts(self, *, exact: bool = False) -> np.ndarray:
        return np.zeros((len(self.spec.classes), 2))

    def compute_metric_counts(
        self, tensors: Tensors, data: ClassificationDataset, *, exact: bool = False
    ) -> np.ndarray:
        return Classifier(
            self.build_model(tensors), **self._runtime_options
        ).count_correct_predictions(data)

    def compute_score(self, metric_counts: np.ndarray) -> float:
        return float(metric_counts[:, 0].sum() / metric_counts[:, 1].sum())

    def create_inference_call(self, tensors: Tensors) -> Callable[[], object]:
        image = np.zeros((self.spec.size, self.spec.size, 3), np.uint8)
        return partial(Classifier(self.build_model(tensors), **self._runtime_options), image)

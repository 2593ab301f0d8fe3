"""Classifies images with a trained model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ce_classifier.batches import resize_to_square
from ce_core.formats.classifier_file import ClassifierModel
from ce_data.datasets.classification import ClassificationDataset
from ce_models.runtimes import Program, open_runtime

if TYPE_CHECKING:
    from torch import nn


class Classifier:
    def __init__(self, model: ClassifierModel, *, device: str = "auto", threads: int = 0) -> None:
        self.model, side = model, model.spec.size
        program = Program(model.identity, self._build_network, (1, side, side, 3))
        self._runtime = open_runtime(program, device, threads)

    @classmethod
    def load(cls, path: str | Path, *, device: str = "auto", threads: int = 0) -> Classifier:
        return cls(ClassifierModel.load(Path(path)), device=device, threads=threads)

    def __call__(self, image: np.ndarray) -> int:
        """Return the index in `model.spec.classes` for an (H, W, 3) RGB uint8 array of any size."""
        return int(self._runtime(resize_to_square(image, self.model.spec.size))[0].argmax())

    def count_correct_predictions(
        self, dataset: ClassificationDataset, indices: Iterable[int] | None = None
    ) -> np.ndarray:
        """Return (classes, 2) counts of correctly classified images and of all images.

        `dataset.classes` must equal the model's classes.
        """
        counts = np.zeros((len(dataset.classes), 2))
        for index in range(len(dataset)) if indices is None else indices:
            label = dataset.labels[index]
            counts[label] += self(dataset.image_readers[index]()) == label, 1
        return counts

    def _build_network(self) -> nn.Module:
        from ce_classifier.network import build_classifier_network
        from ce_models.layers import fold_batch_norms
        from ce_models.weights import load_frozen_weights

        return fold_batch_norms(
            load_frozen_weights(build_classifier_network(self.model.spec), self.model.tensors)
        )

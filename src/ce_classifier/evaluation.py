"""Evaluating a classifier on a labelled data set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ce_classifier.classifier import Classifier
from ce_core.errors import InputError
from ce_data.datasets.classification import (
    ClassificationDataset,
    load_classification_splits,
    select_split,
)


@dataclass(frozen=True)
class ClassAccuracy:
    accuracy: float
    images: int


@dataclass(frozen=True)
class ClassificationMetrics:
    """The field names are the keys that `ce eval --json` prints."""

    accuracy: float
    classes: dict[str, ClassAccuracy]
    images: int


def load_evaluation_split(path: Path, model_classes: tuple[str, ...]) -> ClassificationDataset:
    """The evaluation split of the data set at `path`, labelled by index into `model_classes`."""
    return select_split(load_classification_splits(path), path).with_classes(model_classes, path)


def evaluate_classifier(
    classifier: Classifier,
    dataset: ClassificationDataset,
    on_error: Callable[[InputError], None],
    track_progress: Callable[[Sequence[int]], Iterable[int]] = iter,
) -> ClassificationMetrics:
    """Unreadable images go to `on_error` and are not counted."""
    counts = np.zeros((len(dataset.classes), 2))  # correct predictions and images, by class
    for index in track_progress(range(len(dataset))):
        try:
            counts += classifier.count_correct_predictions(dataset, [index])
        except InputError as error:
            on_error(error)
    if not (total_count := int(counts[:, 1].sum())):
        raise InputError(f"none of the {len(dataset)} images could be scored")
    classes = {
        name: ClassAccuracy(correct_count / image_count, int(image_count))
        for name, (correct_count, image_count) in zip(dataset.classes, counts.tolist(), strict=True)
        if image_count
    }
    return ClassificationMetrics(float(counts[:, 0].sum() / total_count), classes, total_count)

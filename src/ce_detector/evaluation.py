"""Evaluating a detector on a labelled data set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.images import read_image
from ce_data.datasets import Dataset, Sample
from ce_data.metrics import (
    DetectionMetrics,
    GroundTruth,
    compute_type_accuracy,
    evaluate_detections,
)
from ce_detector.detector import Detector

_MERGED_CLASS_NAMES = ("any",)


@dataclass(frozen=True)
class DatasetDetections:
    """A detector's output for the readable images of a data set."""

    model_classes: tuple[str, ...]
    dataset_classes: tuple[str, ...]
    samples: list[Sample]
    detections: list[Detections]

    def compute_metrics(self) -> DetectionMetrics:
        return evaluate_detections(self.detections, self.samples, self.dataset_classes)

    def compute_class_agnostic_metrics(self) -> tuple[DetectionMetrics, float | None]:
        """The metrics with all classes merged, and the class accuracy on the detected objects.

        Only objects of the model's classes count. If the data set has none of those classes, all
        objects count and the accuracy is None.
        """
        is_known = np.isin(self.dataset_classes, self.model_classes)
        is_included = is_known if is_known.any() else ~is_known
        ground_truths = []
        for sample in self.samples:
            mask = is_included[sample.labels]
            ground_truths.append(
                GroundTruth(sample.boxes[mask], sample.labels[mask], sample.crowd[mask])
            )
        metrics = evaluate_detections(
            [
                replace(result, class_scores=result.scores[:, None], classes=_MERGED_CLASS_NAMES)
                for result in self.detections
            ],
            [replace(truth, labels=np.zeros_like(truth.labels)) for truth in ground_truths],
            _MERGED_CLASS_NAMES,
        )
        if not is_known.any():
            return metrics, None
        return metrics, compute_type_accuracy(self.detections, ground_truths, self.dataset_classes)


def detect_dataset(
    detector: Detector,
    dataset: Dataset,
    on_error: Callable[[InputError], None],
    track_progress: Callable[[list[Sample]], Iterable[Sample]] = iter,
) -> DatasetDetections:
    """Unreadable images go to `on_error`, and their objects do not count as false negatives."""
    detections, readable_samples = [], []
    for sample in track_progress(list(dataset.samples)):
        try:
            detections.append(detector(read_image(sample.path), min_score=0))
            readable_samples.append(sample)
        except InputError as error:
            on_error(error)
    if not readable_samples:
        raise InputError(f"none of the {len(dataset.samples)} images could be scored")
    return DatasetDetections(detector.classes, dataset.classes, readable_samples, detections)


def compare_ap50(
    before: DetectionMetrics, after: DetectionMetrics, class_name: str
) -> dict[str, tuple[float, float]]:
    """AP50 before and after for each class with objects, then the mean without `class_name`."""
    pairs = {
        name: (metrics.ap50, after.classes[name].ap50)
        for name, metrics in before.classes.items()
        if metrics.objects
    }
    if other_pairs := [pair for name, pair in pairs.items() if name != class_name]:
        mean_before, mean_after = np.mean(other_pairs, axis=0)
        pairs[f"mean without {class_name}"] = mean_before, mean_after
    return pairs

"""The guard set: an operator's labelled images, on which a patch must not lower mAP50."""

from pathlib import Path

from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.images import read_image
from ce_data.datasets import Dataset, Sample, load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector.detector import Detector

MAX_GUARD_IMAGES = 500
_MAP50_TOLERANCE = 0.005


def load_guard_set(path: Path, classes: tuple[str, ...]) -> Dataset:
    dataset = load_dataset(path).require_images()
    if (image_count := len(dataset.samples)) > MAX_GUARD_IMAGES:
        raise InputError(
            f"{path}: a guard set holds at most {MAX_GUARD_IMAGES} images, not {image_count}"
        )
    if not any(
        count and name in classes for name, count in dataset.count_objects_by_class().items()
    ):
        raise InputError(f"{path}: the guard set shows none of the model's classes")
    return dataset


def has_guard_set_regression(
    path: Path, before: Detector, after: Detector, tolerance: float = _MAP50_TOLERANCE
) -> bool:
    dataset = load_guard_set(path, before.classes)

    def detect_with_both_models(sample: Sample) -> tuple[Detections, Detections]:
        frame_features = before.extract_features(read_image(sample.path))
        return before.decode_detections(frame_features), after.decode_detections(frame_features)

    runs = zip(*map(detect_with_both_models, dataset.samples), strict=True)
    map50_before, map50_after = (
        evaluate_detections(detections, dataset.samples, dataset.classes).map50
        for detections in runs
    )
    return map50_after < map50_before - tolerance

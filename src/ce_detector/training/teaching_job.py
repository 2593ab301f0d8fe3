"""A few-shot teaching job: its data sets, the class to teach and the time budget."""

import time
from dataclasses import dataclass
from pathlib import Path

from ce_core.errors import InputError
from ce_core.formats.patch_file import Patch
from ce_data.datasets import Dataset
from ce_data.datasets.labelled_splits import SplitLoader
from ce_detector.detector import Detector
from ce_detector.training.teaching import train_specialist

_EXIT_RESERVE_SECONDS = 2.5  # calibrating, saving and unloading torch
_MIN_STEPS = 50
_MAX_IMAGES = 100


@dataclass(frozen=True, kw_only=True)
class TeachingOptions:
    """The options of `ce teach`."""

    dataset_path: Path
    class_name: str | None
    """None selects the one labelled class that the model lacks."""
    old_class_dataset_path: Path | None
    validation_path: Path | None
    time_limit_seconds: float
    step_count: int | None
    """Overrides the time limit, which makes the run repeatable."""
    seed: int
    start_time_seconds: float
    """When the time limit began to count, on the monotonic clock."""


class TeachingJob:
    def __init__(self, detector: Detector, options: TeachingOptions, loader: SplitLoader) -> None:
        """Loads and validates all data sets, so that bad input fails before training starts."""
        self._detector, self._options = detector, options
        self._first_step_seconds: float | None = None
        self.dataset = loader.load_split(options.dataset_path, "train")
        if (image_count := len(self.dataset.samples)) > _MAX_IMAGES:
            raise InputError(
                f"{options.dataset_path}: has {image_count} images, but teaching takes at most "
                f"{_MAX_IMAGES}; pass the others to --keep, or use `ce train`"
            )
        self.class_name = _choose_class(options, self.dataset, detector.classes)
        self._old_class_dataset: Dataset | None = None
        if path := options.old_class_dataset_path:
            self._old_class_dataset = loader.load_split(path, "train")
            object_counts = self._old_class_dataset.count_objects_by_class()
            if not any(object_counts.get(name) for name in detector.model.spec.classes):
                raise InputError(f"{path}: has no object of any of the model's classes")
        self.validation_dataset: Dataset | None = None
        if path := options.validation_path:
            classes = (*detector.classes, self.class_name)
            self.validation_dataset = loader.load_evaluation_split(path, classes)

    def train_patch(self) -> Patch:
        return train_specialist(
            self._detector,
            self.class_name,
            self.dataset,
            self._old_class_dataset,
            get_progress=self._get_progress,
            seed=self._options.seed,
        )

    def _get_progress(self, step: int) -> float:
        """The completed fraction. A timed run takes `_MIN_STEPS` even if it exceeds its limit."""
        options, now = self._options, time.monotonic()
        if options.step_count:
            return step / options.step_count
        if self._first_step_seconds is None:
            self._first_step_seconds = now
        deadline = options.start_time_seconds + options.time_limit_seconds - _EXIT_RESERVE_SECONDS
        budget_seconds = max(deadline - self._first_step_seconds, 1e-3)
        return min((now - self._first_step_seconds) / budget_seconds, step / _MIN_STEPS)


def _choose_class(
    options: TeachingOptions, dataset: Dataset, model_classes: tuple[str, ...]
) -> str:
    path = options.dataset_path
    labels = {label for sample in dataset.samples for label in sample.labels[~sample.crowd]}
    labelled_classes = [name for label, name in enumerate(dataset.classes) if label in labels]
    new_classes = [name for name in labelled_classes if name not in model_classes]
    candidates = [options.class_name] if options.class_name else new_classes or labelled_classes
    if len(candidates) > 1:
        raise InputError(f"{path}: choose one of {', '.join(candidates)} with --class")
    if (name := candidates[0]) not in labelled_classes:
        raise InputError(f"{path}: has no box of {name}, only of {', '.join(labelled_classes)}")
    if name not in model_classes:
        for model_class in model_classes:
            if model_class.casefold() == name.casefold():
                raise InputError(
                    f"{path}: {name} differs from the model's {model_class} only in case"
                )
    return name

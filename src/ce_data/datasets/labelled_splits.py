"""Loading a split of a detection data set, with the checks that training and evaluation need."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ce_core.errors import InputError
from ce_data.datasets import Dataset, load_dataset, select_evaluation_split


@dataclass(frozen=True)
class SplitLoader:
    on_error: Callable[[InputError], None]
    """Receives the error for each image that is skipped."""
    report_callback: Callable[[str], None]
    """Receives notes for the user."""

    def load_split(self, path: Path, split: str | None) -> Dataset:
        """Raises `InputError` unless the split has images and labelled objects."""
        dataset = load_dataset(path, split, self.on_error).require_images()
        for note in dataset.notes:
            self.report_callback(f"note: {note}")
        if all(sample.crowd.all() for sample in dataset.samples):
            raise InputError(f"{path}: holds no labelled objects")
        return dataset

    def load_evaluation_split(self, path: Path, model_classes: tuple[str, ...]) -> Dataset:
        """Raises `InputError` unless the split has objects of a class in `model_classes`."""
        dataset = self.load_split(path, select_evaluation_split(path))
        labelled_classes = [
            name for name, count in dataset.count_objects_by_class().items() if count
        ]
        unknown_classes = [name for name in labelled_classes if name not in model_classes]
        if unknown_classes == labelled_classes:
            raise InputError(
                f"{path}: none of its classes ({', '.join(labelled_classes)}) is among "
                f"the model's classes ({', '.join(model_classes)})"
            )
        if unknown_classes:
            self.report_callback(
                f"note: the model lacks these classes, which score 0: {', '.join(unknown_classes)}"
            )
        return dataset

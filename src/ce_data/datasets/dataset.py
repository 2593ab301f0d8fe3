"""The format-independent representation of a loaded data set."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ce_core.errors import InputError


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects, in the pixel coordinates of `read_image`'s result."""

    path: Path
    width: int
    height: int
    boxes: np.ndarray
    """(N, 4) float32: x1, y1, x2, y2, inside the image and not empty."""
    labels: np.ndarray
    """(N,) int64 index into the data set's classes."""
    crowd: np.ndarray
    """(N,) bool: marks regions of many objects that are not labelled individually."""


class MissingImage(NamedTuple):
    """Labels whose image was not found."""

    label_file: Path
    image_name: str
    object_classes: tuple[str, ...]
    """The class of each object."""


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    format: str
    """coco, voc, fair1m, dota or yolo. Multiple formats are joined by '+'."""
    notes: tuple[str, ...] = ()
    """User-facing messages, one for each kind of data that was skipped or modified."""
    clipped_box_count: int = 0
    """The number of boxes clipped at the image border."""
    dropped_box_count: int = 0
    """The number of boxes with no area inside the image."""
    missing_images: tuple[MissingImage, ...] = ()

    def count_objects_by_class(self) -> dict[str, int]:
        """Count the objects of each class, including those in `missing_images`."""
        counts = Counter(self.classes[i] for sample in self.samples for i in sample.labels)
        counts.update(name for missing in self.missing_images for name in missing.object_classes)
        return {name: counts[name] for name in self.classes}

    def require_images(self) -> Dataset:
        """Drop the labels of missing images. Raise `InputError` if every image is missing."""
        if self.missing_images and not self.samples:
            first = self.missing_images[0]
            raise InputError(
                f"{first.label_file}: found no image '{first.image_name}', nor any other labelled"
                " image; pass the directory that contains both images and labels"
            )
        return replace(self, missing_images=())

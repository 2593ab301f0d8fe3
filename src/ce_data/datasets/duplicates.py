"""Detects objects that are labelled twice, which limits the recall of even a perfect detector."""

import numpy as np

from ce_core.geometry.boxes import compute_nms_indices
from ce_data.datasets.dataset import Dataset, Sample

_DUPLICATE_IOU = 0.8


def describe_duplicate_labels(dataset: Dataset) -> list[str]:
    """Return a list with one note if the data set has duplicate labels, otherwise []."""
    duplicate_counts = {
        sample.path: count for sample in dataset.samples if (count := _count_duplicates(sample))
    }
    if not duplicate_counts:
        return []
    total, first_path = sum(duplicate_counts.values()), min(duplicate_counts)
    return [f"objects with duplicate labels: {total} (first: {first_path})"]


def _count_duplicates(sample: Sample) -> int:
    # Offset the boxes by class, so that one NMS pass handles each class separately.
    boxes = sample.boxes + sample.labels[:, None] * float(max(sample.width, sample.height))
    return len(boxes) - len(compute_nms_indices(boxes, np.ones(len(boxes)), _DUPLICATE_IOU))

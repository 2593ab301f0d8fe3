from pathlib import Path

import numpy as np

from ce_data.datasets import Dataset, Sample
from ce_data.datasets.duplicates import describe_duplicate_labels


def get_duplicate_notes(*labels):
    boxes = np.array([[10, 10, 60, 60], [11, 10, 61, 61], [40, 10, 90, 60]], np.float32)
    sample = Sample(Path("a.jpg"), 100, 100, boxes, np.array(labels), np.zeros(3, bool))
    return describe_duplicate_labels(Dataset(("jet", "prop"), (sample,), "coco"))


def test_only_nearly_identical_boxes_of_one_class_are_duplicates():
    assert get_duplicate_notes(0, 0, 0) == ["objects with duplicate labels: 1 (first: a.jpg)"]
    assert get_duplicate_notes(0, 1, 0) == []

"""Readers for labelled images in COCO, Pascal VOC, FAIR1M, DOTA and YOLO format."""

from ce_data.datasets.dataset import Dataset, Sample
from ce_data.datasets.loader import list_splits, load_dataset, select_evaluation_split

__all__ = ["Dataset", "Sample", "list_splits", "load_dataset", "select_evaluation_split"]

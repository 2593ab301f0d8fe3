"""Converts labelled boxes to pixels, applies EXIF orientation and clips them to the image."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ce_core.errors import InputError
from ce_core.geometry.boxes import clip_boxes, compute_sizes
from ce_core.images import ImageHeader
from ce_data.datasets.dataset import Sample
from ce_data.datasets.labels import ImageLabels

_CLIP_TOLERANCE_PIXELS = 0.01
"""The overhang that does not count as clipping, because YOLO coordinates are rounded."""


class SampleResult(NamedTuple):
    sample: Sample
    clipped_box_count: int
    dropped_box_count: int
    has_size_mismatch: bool
    """True if the size declared in the label file differs from the image's size."""


def create_sample(
    labels: ImageLabels, image_path: Path, header: ImageHeader, class_index: dict[str, int]
) -> SampleResult:
    width, height = header.width, header.height
    boxes = np.array([entry.box for entry in labels.objects], np.float64).reshape(-1, 4)
    has_size_mismatch = False
    if labels.is_normalised:
        boxes *= (width, height, width, height)
    elif labels.declared_size and labels.declared_size != (width, height):
        if header.orientation >= 5 and labels.declared_size == (height, width):
            boxes = _apply_exif_orientation(boxes, header)
        elif (boxes[:, 2:] > (width + 1, height + 1)).any() or _is_rescaled(
            labels.declared_size, header
        ):
            declared_width, declared_height = labels.declared_size
            raise InputError(
                f"{labels.label_file}: the labels are for a {declared_width:g}x{declared_height:g} "
                f"image, but {image_path} is {width}x{height}; correct the labels or the image"
            )
        else:
            has_size_mismatch = True

    clipped_boxes = clip_boxes(boxes, width, height).astype(np.float32)
    is_valid = (compute_sizes(clipped_boxes) > 0).all(1)
    is_clipped = is_valid & (np.abs(clipped_boxes - boxes) > _CLIP_TOLERANCE_PIXELS).any(1)
    classes = np.array([class_index[entry.class_name] for entry in labels.objects], np.int64)
    crowd = np.array([entry.is_crowd for entry in labels.objects], bool)
    sample = Sample(
        image_path, width, height, clipped_boxes[is_valid], classes[is_valid], crowd[is_valid]
    )
    return SampleResult(sample, int(is_clipped.sum()), int((~is_valid).sum()), has_size_mismatch)


def _is_rescaled(declared_size: tuple[float, float], header: ImageHeader) -> bool:
    """Detect an image that was resized after labelling: same aspect ratio, different size."""
    x_scale, y_scale = header.width / declared_size[0], header.height / declared_size[1]
    return abs(x_scale - y_scale) < 0.01 * x_scale and abs(x_scale - 1) > 0.01


def _apply_exif_orientation(boxes: np.ndarray, header: ImageHeader) -> np.ndarray:
    """Transform boxes from a labelling tool that ignored EXIF orientation 5 to 8."""
    y1, x1, y2, x2 = boxes.T
    if header.orientation in (6, 7):
        x1, x2 = header.width - x2, header.width - x1
    if header.orientation in (7, 8):
        y1, y2 = header.height - y2, header.height - y1
    return np.stack([x1, y1, x2, y2], axis=1)

"""Converts a view's labelled frames to training data, for its patches and for its UAV node."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from ce_core.detections import CONFIDENT_SCORE, DEFAULT_MIN_SCORE
from ce_core.errors import InputError
from ce_core.formats.tensor_file import Tensors, read_tensors, write_tensors
from ce_core.geometry.boxes import compute_sizes
from ce_core.geometry.viewpoint import create_unit_grid
from ce_detector.correction import apply_correction
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example
from ce_detector.tiling import PADDING_VALUE
from ce_detector.training.crops import LabelledImage

_MASK_CELL_PIXELS = 16
_FILE_KIND = "frames"


def to_labelled_images(
    examples: Sequence[Example], classes: tuple[str, ...], correction: Tensors, scale: float
) -> list[LabelledImage]:
    """Labels with a low score, or of a class outside `classes`, become ignored regions.

    Each image's size is set so that resizing by `scale` reproduces the network's input, regardless
    of the scale at which the frame was processed.
    """
    images = []
    for example in examples:
        objects = example.labels.objects
        objects = objects.with_classes(
            tuple(dict.fromkeys([*classes, *objects.classes]))
        ).filter_by_score(DEFAULT_MIN_SCORE)
        objects = objects[compute_sizes(objects.boxes).min(1) > 0]
        is_ignored = (objects.scores < CONFIDENT_SCORE) | (objects.labels >= len(classes))
        frame_features = example.frame_features
        zoom = frame_features.pixels.shape[1] / frame_features.width / scale
        size = round(frame_features.width * zoom), round(frame_features.height * zoom)
        read_pixels = cache(partial(_mask_uncovered_pixels, example, correction))
        images.append(
            LabelledImage(*size, objects.boxes * zoom, objects.labels, is_ignored, read_pixels)
        )
    return images


def export_frames(
    path: Path,
    detector: Detector,
    training_examples: Sequence[Example],
    validation_examples: Sequence[Example],
) -> None:
    """The model's image correction is applied, so a degraded view's frames look undegraded."""
    classes, scale = detector.model.spec.classes, detector.model.spec.scale
    images = to_labelled_images(
        [*training_examples, *validation_examples], classes, detector.model.image_correction, scale
    )
    tensors: dict[str, np.ndarray] = {}
    for index, image in enumerate(images):
        labels = np.where(image.labels < len(classes), image.labels, -1)
        image_tensors = {
            "pixels": image.read_pixels(),
            "boxes": image.boxes,
            "labels": labels,
            "unsure": image.crowd,
        }
        tensors |= {f"{index}.{name}": tensor for name, tensor in image_tensors.items()}
    sizes = [(image.width, image.height) for image in images]
    write_tensors(
        path,
        _FILE_KIND,
        {"classes": classes, "sizes": sizes, "learn": len(training_examples)},
        tensors,
    )


def import_frames(
    path: Path, classes: tuple[str, ...]
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return the training and the validation images, and delete the file."""
    try:
        metadata, tensors = read_tensors(path, _FILE_KIND)
    finally:
        path.unlink(missing_ok=True)
    if tuple(metadata["classes"]) != classes:
        raise InputError("its detector has other classes than the model that is pruned")
    images = []
    for index, size in enumerate(metadata["sizes"]):
        pixels, boxes, labels, is_ignored = (
            tensors[f"{index}.{name}"] for name in ("pixels", "boxes", "labels", "unsure")
        )
        images.append(LabelledImage(size[0], size[1], boxes, labels, is_ignored, pixels.view))
    return images[: metadata["learn"]], images[metadata["learn"] :]


def _mask_uncovered_pixels(example: Example, correction: Tensors) -> np.ndarray:
    """Blank the ground that too few other views cover, where objects would lack labels."""
    frame_features = example.frame_features
    pixels = apply_correction(frame_features.pixels, correction)
    row_count, column_count = (max(side // _MASK_CELL_PIXELS, 1) for side in pixels.shape[:2])
    frame_size = frame_features.width, frame_features.height
    points = create_unit_grid(column_count, row_count) * frame_size
    is_covered = example.labels.get_coverage_mask(np.tile(points, 2)).reshape(
        row_count, column_count
    )
    if is_covered.all():
        return pixels
    mask = cv2.resize(
        is_covered.astype(np.uint8), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST
    )
    return np.where(mask[..., None], pixels, np.uint8(PADDING_VALUE))

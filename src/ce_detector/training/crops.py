"""Augmented training crops. A batch depends only on the seed and the step, so a run can resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from ce_core.detections import Detections
from ce_core.errors import DecodeErrorTracker, InputError
from ce_core.formats.tensor_file import Tensors
from ce_core.geometry.boxes import clip_boxes, compute_areas, compute_centres, compute_sizes
from ce_core.images import read_image
from ce_data.datasets import Dataset, Sample
from ce_detector.correction import apply_correction
from ce_detector.detector import Detector
from ce_detector.tiling import PADDING_VALUE, resize_by_scale

IGNORED = -1
"""Label of a crowd or of an object mostly outside the crop: neither object nor background."""
NO_OBJECT = -2
"""Label of the entries that pad each crop's boxes to the same count."""

_OBJECT_CROP_PROBABILITY = 0.7  # the other crops are uniformly random, to sample the background
_MIN_VISIBLE_FRACTION = 0.6
_ASPECT_JITTER = 1 / 3  # the independent zoom of each axis, as a fraction of the zoom range
_MAX_LOG_GAIN = 0.15
_CACHE_BYTES = 512 << 20


@dataclass(frozen=True)
class Crop:
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class CropBatch(NamedTuple):
    images: torch.Tensor
    """(B, size, size, 3) uint8."""
    boxes: torch.Tensor
    """(B, M, 4) float32."""
    labels: torch.Tensor
    """(B, M) class indices, `IGNORED` or `NO_OBJECT`."""

    @classmethod
    def from_crops(cls, crops: list[Crop]) -> "CropBatch":
        shape = len(crops), max(1, *(len(crop.labels) for crop in crops))
        boxes = np.full((*shape, 4), (0, 0, 1, 1), np.float32)
        labels = np.full(shape, NO_OBJECT)
        for index, crop in enumerate(crops):
            box_count = len(crop.labels)
            boxes[index, :box_count], labels[index, :box_count] = crop.boxes, crop.labels
        return cls(
            stack_crop_images(crops, torch.device("cpu")), *map(torch.from_numpy, (boxes, labels))
        )

    def to(self, device: torch.device) -> "CropBatch":
        return CropBatch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """Like a `Sample`, but its pixels may be stored at a size other than `width` x `height`."""

    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    read_pixels: Callable[[], np.ndarray]

    def run_detector(self, detector: Detector) -> Detections:
        """No image correction is applied: the pixels must already have it."""
        pixels = self.read_pixels()
        pixels = resize_by_scale(pixels, detector.scale * self.width / pixels.shape[1])
        frame_features = detector.run_network(pixels, self.width, self.height, {})
        return frame_features.candidates.compute_detections(detector.model)


def create_lazy_images(
    samples: Sequence[Sample], scale: float, cache_bytes: int
) -> list[LabelledImage]:
    cache_scale = min(1.0, 1.5 * scale)
    mean_pixel_count = (
        np.mean([sample.width * sample.height for sample in samples]) * cache_scale**2
    )

    @lru_cache(max(1, int(cache_bytes / (3 * mean_pixel_count))))
    def read_resized_image(path: Path) -> np.ndarray:
        return resize_by_scale(read_image(path), cache_scale)

    return [
        LabelledImage(
            sample.width,
            sample.height,
            sample.boxes,
            sample.labels,
            sample.crowd,
            partial(read_resized_image, sample.path),
        )
        for sample in samples
    ]


def create_relabelled_images(
    dataset: Dataset, classes: tuple[str, ...], scale: float, correction: Tensors
) -> list[LabelledImage]:
    """Return images with `correction` applied, whose labels index `classes`.

    Objects of any other class are marked as crowd, so that training ignores them.
    """
    label_map = np.array(
        [classes.index(name) if name in classes else -1 for name in dataset.classes]
    )

    def read_corrected_pixels(read_pixels: Callable[[], np.ndarray]) -> np.ndarray:
        return apply_correction(read_pixels(), correction)

    return [
        replace(
            image,
            labels=label_map[image.labels],
            crowd=image.crowd | (label_map[image.labels] < 0),
            read_pixels=partial(read_corrected_pixels, image.read_pixels),
        )
        for image in create_lazy_images(dataset.samples, scale, _CACHE_BYTES)
    ]


def jitter_colour(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gains = np.exp(
        rng.uniform(-_MAX_LOG_GAIN, _MAX_LOG_GAIN) + rng.uniform(-0.3, 0.3, 3) * _MAX_LOG_GAIN
    )
    saturation = rng.uniform(0.7, 1.3)
    colour_matrix = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) / 3)
    return cv2.transform(
        image, np.column_stack([colour_matrix, np.full(3, rng.uniform(-60, 60) * _MAX_LOG_GAIN)])
    )


def stack_crop_images(crops: list[Crop], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.stack([crop.image for crop in crops])).to(device)


class CropSampler:
    """`sampler[step]` returns the batch for that training step."""

    def __init__(
        self,
        images: Sequence[LabelledImage],
        *,
        scale: float,
        zoom_range: float,
        crop_size: int,
        batch_size: int,
        seed: int,
        colour_transform: Callable[[np.ndarray, np.random.Generator], np.ndarray]
        | None = jitter_colour,
        class_weights: np.ndarray | None = None,
    ) -> None:
        """`class_weights` are the relative frequencies with which a crop is positioned on each
        class. The default is uniform."""
        self._images, self._colour_transform = images, colour_transform
        self._scale, self._zoom_range, self._crop_size = scale, zoom_range, crop_size
        self._batch_size, self._seed = batch_size, seed
        self._decode_errors = DecodeErrorTracker(len(images))

        objects = [
            (image_index, box_index, label)
            for image_index, sample in enumerate(self._images)
            for box_index, label in enumerate(sample.labels)
            if not sample.crowd[box_index]
        ]
        self._objects = np.array(objects, int).reshape(-1, 3)
        # Sampling is balanced across classes. Within a class, an object in a crowded image has a
        # lower weight, because its crop also contains its neighbours.
        _, group_indices, group_sizes = np.unique(
            self._objects[:, [0, 2]], axis=0, return_inverse=True, return_counts=True
        )
        weights = group_sizes[group_indices.ravel()] ** -0.5
        weights /= np.bincount(self._objects[:, 2], weights)[self._objects[:, 2]]
        weights *= 1 if class_weights is None else class_weights[self._objects[:, 2]]
        self._cumulative_weights = np.cumsum(weights / weights.sum())

    def __getitem__(self, step: int) -> list[Crop]:
        rng = np.random.default_rng([self._seed, step])
        crops: list[Crop] = []
        while len(crops) < self._batch_size:
            try:
                crops.append(self._sample_crop(rng))
            except InputError as error:  # corrupt data behind a valid image header
                self._decode_errors.record_error(error)
        return crops

    def _sample_crop(self, rng: np.random.Generator) -> Crop:
        transform = self._sample_linear_transform(rng)
        if rng.random() < _OBJECT_CROP_PROBABILITY and len(self._objects):
            image_index, box_index, _ = self._objects[
                np.searchsorted(self._cumulative_weights[:-1], rng.random())
            ]
            sample = self._images[image_index]
            box = sample.boxes[box_index]
            free_space = np.maximum(self._crop_size / self._scale - compute_sizes(box), 0)
            centre = compute_centres(box) + rng.uniform(-0.4, 0.4, 2) * free_space
        else:
            sample = self._images[int(rng.integers(len(self._images)))]
            centre = rng.uniform(0.05, 0.95, 2) * (sample.width, sample.height)
        offset = self._crop_size / 2 - transform @ centre

        pixels = sample.read_pixels()
        to_crop = transform * (sample.width / pixels.shape[1], sample.height / pixels.shape[0])
        # In OpenCV, integer coordinates are pixel centres, not pixel corners.
        matrix = np.column_stack([to_crop, offset + to_crop @ (0.5, 0.5) - 0.5])
        image = cv2.warpAffine(
            pixels, matrix, (self._crop_size,) * 2, borderValue=(PADDING_VALUE,) * 3
        )

        box_centres = compute_centres(sample.boxes) @ transform.T + offset
        half_sizes = compute_sizes(sample.boxes) / 2 @ np.abs(transform).T
        unclipped_boxes = np.concatenate(
            [box_centres - half_sizes, box_centres + half_sizes], 1
        ).astype(np.float32)
        boxes = clip_boxes(unclipped_boxes, self._crop_size, self._crop_size)
        visible_fractions = compute_areas(boxes) / compute_areas(unclipped_boxes)
        labels = np.where(
            (visible_fractions < _MIN_VISIBLE_FRACTION) | sample.crowd, IGNORED, sample.labels
        )
        image = self._colour_transform(image, rng) if self._colour_transform else image
        return Crop(image, boxes[visible_fractions > 0.2], labels[visible_fractions > 0.2])

    def _sample_linear_transform(self, rng: np.random.Generator) -> np.ndarray:
        """Random zoom, 90-degree rotation and flip. Overhead images have no preferred
        orientation."""
        zoom = (1 + self._zoom_range) ** (
            rng.uniform(-1, 1) + _ASPECT_JITTER * rng.uniform(-1, 1, 2)
        )
        transform = np.diag(self._scale * zoom * rng.choice([-1, 1], 2))
        return transform[::-1] if rng.random() < 0.5 else transform

"""Loads image batches at a classifier's input size. Augmentation depends only on the seed."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ce_core.errors import DecodeErrorTracker, InputError
from ce_data.datasets.classification import ClassificationDataset

_MIN_SIZE, _MAX_SIZE = 64, 224
_MAX_SHIFT_FRACTION, _MAX_LOG_ZOOM = 0.1, 0.1


def choose_input_size(dataset: ClassificationDataset) -> int:
    """Return the median short side, as a multiple of 32 from `_MIN_SIZE` to `_MAX_SIZE`.

    Tiny images are enlarged, because both architectures downsample by 4 in their first layers.
    """
    sides = []
    for read_image in dataset.image_readers[:: 1 + len(dataset) // 32]:
        with suppress(InputError):
            sides.append(min(read_image().shape[:2]))
    return int(np.clip(32 * round(np.median(sides or 0) / 32), _MIN_SIZE, _MAX_SIZE))


def resize_to_square(image: np.ndarray, size: int) -> np.ndarray:
    interpolation = cv2.INTER_AREA if min(image.shape[:2]) > size else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=interpolation)


@dataclass(frozen=True, eq=False)
class Batch:
    images: np.ndarray
    """(B, size, size, 3) RGB uint8."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index_range: slice) -> "Batch":
        return Batch(self.images[index_range], self.labels[index_range])


class BatchLoader:
    def __init__(self, dataset: ClassificationDataset, input_size: int, cache_bytes: int) -> None:
        self._labels, self._input_size = dataset.labels, input_size
        self._decode_errors = DecodeErrorTracker(len(dataset))

        @lru_cache(cache_bytes // (3 * input_size**2))
        def read_image(index: int) -> np.ndarray:
            return resize_to_square(dataset.image_readers[index](), input_size)

        self._read_image = read_image

    def load_batch(self, indices: np.ndarray) -> Batch:
        """An image that cannot be decoded is replaced by the next one in the dataset."""
        images, labels = [], []
        for index in indices.tolist():
            while True:
                try:
                    images.append(self._read_image(index))
                    break
                except InputError as error:
                    self._decode_errors.record_error(error)
                    index = (index + 1) % len(self._labels)
            labels.append(self._labels[index])
        return Batch(np.stack(images), np.array(labels))

    def load_augmented_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Load a batch with random horizontal flip, zoom and translation."""
        size, image_count = self._input_size, len(indices)
        zooms = np.exp(rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM, (image_count, 2)))
        zooms[:, 0] *= rng.choice([-1, 1], image_count)
        offsets = (size - 1) / 2 * (1 - zooms) + size * rng.uniform(
            -_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION, (image_count, 2)
        )
        matrices = np.concatenate([zooms[:, None] * np.eye(2), offsets[..., None]], 2)
        batch = self.load_batch(indices)
        for image, matrix in zip(batch.images, matrices, strict=True):
            image[:] = cv2.warpAffine(image, matrix, (size, size), borderMode=cv2.BORDER_REFLECT)
        return batch

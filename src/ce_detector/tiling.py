"""Resizes an image for the network, and splits it into overlapping tiles.

Each tile has a core region, and reports only the objects whose centres lie inside it.
"""

import math
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from ce_core.geometry.boxes import compute_centres

PADDING_VALUE = 128
"""The pixel value that the network normalises to zero."""
TILE_CORE_SIZE, _MAX_TILE_CORE_SIZE = 1536, 2304
"""Longest side of a tile's core, in network pixels."""

ALIGNMENT = 32  # the coarsest stride; tiles aligned to it have the same features as the whole image
MIN_SIDE = 256
# Bilinear interpolation is several times as fast as area interpolation, and skips no pixel down to
# this scale.
MIN_BILINEAR_SCALE = 0.5
_CONTEXT_PIXELS = 48
# Two tiles may locate one centre on opposite sides of their seam. With this tolerance, both report
# the object instead of neither.
_SEAM_TOLERANCE_PIXELS = 16


def resize_by_scale(image: np.ndarray, scale: float) -> np.ndarray:
    height, width = image.shape[:2]
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    if size == (width, height):
        return image
    interpolation = cv2.INTER_LINEAR if scale >= MIN_BILINEAR_SCALE else cv2.INTER_AREA
    return cv2.resize(image, size, interpolation=interpolation)


def resize_to_limits(image: np.ndarray, size_limits: tuple[int, ...]) -> np.ndarray:
    """Resize the short side to `size_limits[0]`, unless the long side would exceed
    `size_limits[1]`.

    This matches torchvision: float32, bilinear at any scale, and with sizes rounded down.
    """
    height, width = image.shape[:2]
    scale = min(size_limits[0] / min(height, width), size_limits[1] / max(height, width))
    size = max(int(width * scale), 1), max(int(height * scale), 1)
    return cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True)
class TileSpan:
    """The pixel range of a tile along one axis, and the range of its core."""

    start: int
    stop: int
    core_start: float
    core_stop: float


@dataclass(frozen=True)
class Tile:
    x: TileSpan
    y: TileSpan

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        return image[self.y.start : self.y.stop, self.x.start : self.x.stop]

    def crop_and_pad(self, image: np.ndarray) -> np.ndarray:
        """Crop this tile, and pad it at the right and the bottom to a valid network input size."""
        pixels = self.crop_image(image)
        bottom, right = (max(align_length(side), MIN_SIDE) - side for side in pixels.shape[:2])
        if not bottom and not right:
            return np.ascontiguousarray(pixels)
        border_colour = (PADDING_VALUE,) * 3
        return cv2.copyMakeBorder(
            pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=border_colour
        )

    def to_image_coordinates(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `boxes` in image coordinates, and a mask of those centred in the core."""
        boxes = boxes + np.array([self.x.start, self.y.start] * 2, np.float32)
        x, y = compute_centres(boxes).T
        is_in_core_x = (self.x.core_start <= x) & (x < self.x.core_stop)
        is_in_core_y = (self.y.core_start <= y) & (y < self.y.core_stop)
        return boxes, is_in_core_x & is_in_core_y


def plan_tiles(width: int, height: int, max_object_size: float, core_size: int = 0) -> list[Tile]:
    """Plan tiles so that the tile that reports an object contains all of it.

    This holds for objects up to `max_object_size` pixels long: if a tile's edge truncates one, the
    centre of the visible part is outside that tile's core. By default, `core_size` grows with the
    margin, so that the overlap takes a small fraction of the inference time.
    """
    margin = align_length(math.ceil(max_object_size / 2 + _CONTEXT_PIXELS))
    core_size = core_size or min(max(TILE_CORE_SIZE, 10 * margin), _MAX_TILE_CORE_SIZE)
    return [
        Tile(x, y)
        for y, x in product(*(_plan_spans(side, margin, core_size) for side in (height, width)))
    ]


def _plan_spans(length: int, margin: int, core_size: int) -> list[TileSpan]:
    span_count = max(math.ceil((length - 2 * margin) / core_size), 1)
    step = align_length(math.ceil(length / span_count))
    seams = list(range(0, length, step))
    return [
        TileSpan(
            max(seam - margin, 0),
            min(seam + step + margin, length),
            seam - _SEAM_TOLERANCE_PIXELS if seam else -math.inf,
            seam + step + _SEAM_TOLERANCE_PIXELS if seam != seams[-1] else math.inf,
        )
        for seam in seams
    ]


def align_length(length: int) -> int:
    """Round up to a multiple of `ALIGNMENT`. Also accepts a symbolic integer of `torch.export`."""
    return (length + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT

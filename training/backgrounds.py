"""Background images for training: mosaics of real frames, and procedural terrain."""

from collections.abc import Sequence

import cv2
import numpy as np
from coco_output import IGNORED, Scene
from PIL import Image
from sources import Frame

from ce_sim.canvas import choose_random

_MIN_VISIBLE_FRACTION = 0.45
_TERRAIN_COLOURS = (
    *((84, 110, 60), (52, 78, 44), (120, 132, 78), (146, 128, 98), (104, 84, 66)),
    *((188, 174, 144), (58, 84, 96), (214, 216, 220), (150, 150, 146)),
)


def read_image(frame: Frame) -> np.ndarray:
    with Image.open(frame.path) as image:
        return np.array(image.convert("RGB"))


def clip_boxes(
    boxes: np.ndarray, labels: np.ndarray, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Drop boxes outside the image, and label those that are mostly outside as `IGNORED`."""
    clipped = boxes.clip(0, (width, height, width, height))
    sizes = clipped[:, 2:] - clipped[:, :2]
    is_truncated = sizes.prod(1) < _MIN_VISIBLE_FRACTION * (boxes[:, 2:] - boxes[:, :2]).prod(1)
    mask = sizes.min(1) >= 2
    return clipped[mask], np.where(is_truncated, IGNORED, labels)[mask]


def build_mosaic(
    rng: np.random.Generator, frames: Sequence[Frame], gsd: float, width: int, height: int
) -> Scene:
    """Fill `width` by `height` pixels with random crops of `frames`, resampled to `gsd`."""
    image = np.empty((height, width, 3), np.uint8)
    boxes, labels = [], []
    regions = [(0, 0, width, height)]
    while regions:
        x, y, region_width, region_height = regions.pop()
        if region_width and region_height:
            tile = _crop_frame(rng, choose_random(rng, frames), gsd, region_width, region_height)
            tile_height, tile_width = tile.image.shape[:2]
            image[y : y + tile_height, x : x + tile_width] = tile.image
            boxes.append(tile.boxes + np.array([x, y, x, y]))
            labels.append(tile.labels)
            regions.append((x + tile_width, y, region_width - tile_width, tile_height))
            regions.append((x, y + tile_height, region_width, region_height - tile_height))
    return Scene(image, np.vstack(boxes), np.concatenate(labels))


def _crop_frame(
    rng: np.random.Generator, frame: Frame, gsd: float, max_width: int, max_height: int
) -> Scene:
    source = Image.fromarray(read_image(frame))
    scale = np.array(frame.gsd) / gsd
    width, height = np.minimum(scale * source.size, (max_width, max_height)).astype(int).tolist()
    extent = np.minimum((width, height) / scale, source.size)
    origin = rng.random(2) * (source.size - extent)
    image = source.resize((width, height), box=(*origin, *(origin + extent)))
    boxes = (frame.boxes - np.tile(origin, 2)) * np.tile(scale, 2)
    return Scene(np.asarray(image), *clip_boxes(boxes, frame.labels, width, height))


def colourise_thermal(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Invert half of the images, and map intensity to a random terrain tint."""
    if rng.random() < 0.5:
        image = 255 - image
    colours = np.array([choose_random(rng, _TERRAIN_COLOURS) for _ in range(4)], float)
    chroma = (colours - colours.mean(1, keepdims=True)) * rng.random()
    levels = np.linspace(rng.uniform(0, 40), rng.uniform(190, 255), 256)
    tints = [np.interp(levels, (0, 85, 170, 255), channel) for channel in chroma.T]
    table = (levels[:, None] + np.column_stack(tints)).clip(0, 255).astype(np.uint8)
    return table[image[..., 0]]


def generate_noise(rng: np.random.Generator, size: int, cell_sizes: Sequence[float]) -> np.ndarray:
    """Return (size, size) value noise of about unit variance, with one octave per cell size."""
    noise = np.zeros((size, size), np.float32)
    for cell_size in cell_sizes:
        grid = rng.standard_normal((int(size / cell_size) + 2,) * 2, np.float32)
        noise += cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)
    return noise / len(cell_sizes) ** 0.5


def generate_terrain(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return patches of grass, soil, foliage, water or snow as uint8 RGB."""
    image = np.zeros((size, size, 3), np.float32)
    for index in range(3):
        cell_size = rng.uniform(1.5, 6)
        texture = generate_noise(rng, size, (cell_size, 3 * cell_size, 12 * cell_size))
        colour = np.array(choose_random(rng, _TERRAIN_COLOURS), np.float32)
        layer = (1 + rng.uniform(0.02, 0.3) * texture[..., None]) * colour
        coverage = generate_noise(rng, size, (rng.uniform(30, 200), 200)) + 0.2 * texture
        alpha = (coverage * rng.uniform(2, 12) - 2).clip(0, 1)[..., None] if index else 1
        image += alpha * (layer - image)
    return image.clip(0, 255).astype(np.uint8)

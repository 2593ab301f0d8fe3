"""Write COCO directories with ignored regions, generating their images in a process pool."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from ce_data.datasets.coco import CocoImage, create_coco_document

IGNORED = -1
"""The label of a region that is neither an object nor background, written as `iscrowd`."""


class Scene(NamedTuple):
    image: np.ndarray
    """(height, width, 3) uint8 RGB."""
    boxes: np.ndarray
    """(N, 4): x1, y1, x2, y2 in pixels."""
    labels: np.ndarray
    """(N,) class index, or `IGNORED`."""


SceneGenerator = Callable[[int], Scene]
"""A picklable function of a random seed."""


def write_annotations(
    output_directory: Path, classes: Sequence[str], entries: Sequence[CocoImage]
) -> None:
    """Write annotations.json. COCO requires a category, so ignored regions get the first."""
    document = create_coco_document(classes, entries)
    for annotation in document["annotations"]:
        if annotation["category_id"] == IGNORED + 1:
            annotation.update(category_id=1, iscrowd=1)
    (output_directory / "annotations.json").write_text(json.dumps(document))
    print(f"{output_directory}: {len(entries)} images, {len(document['annotations'])} boxes")


def write_scenes(
    output_directory: Path, batches: dict[str, tuple[SceneGenerator, int]]
) -> list[CocoImage]:
    """Write JPEG files. `batches` maps a file name prefix to a generator and its scene count.

    Seeds count from 0 across all batches, so no two scenes share a seed.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    entries: list[CocoImage] = []
    with ProcessPoolExecutor(initializer=cv2.setNumThreads, initargs=(1,)) as pool:
        for prefix, (generate_scene, scene_count) in batches.items():
            seeds = range(len(entries), len(entries) + scene_count)
            write_scene = partial(_write_scene, output_directory, prefix, generate_scene)
            entries.extend(pool.map(write_scene, seeds, chunksize=8))
    return entries


def _write_scene(
    output_directory: Path, prefix: str, generate_scene: SceneGenerator, seed: int
) -> CocoImage:
    image, boxes, labels = generate_scene(seed)
    file_name = f"{prefix}_{seed:06}.jpg"
    Image.fromarray(image).save(output_directory / file_name, quality=92)
    return CocoImage(file_name, image.shape[1], image.shape[0], boxes, labels)

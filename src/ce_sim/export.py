"""Writes generated airports as a COCO data set."""

import json
from collections.abc import Iterable
from pathlib import Path

from ce_core.files import write_atomically
from ce_core.images import encode_image
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_sim.aircraft import CLASSES
from ce_sim.airport import Airport, generate_airport
from ce_sim.helicopter import CLASSES_WITH_HELICOPTER, add_helicopters


def write_airports(
    output_directory: Path, seeds: Iterable[int], size: int = 800, helicopter_count: int = 0
) -> None:
    """Write one scene per seed, with up to `helicopter_count` helicopters as an extra class."""
    scenes = (
        (seed, add_helicopters(generate_airport(seed, size), helicopter_count, seed))
        for seed in seeds
    )
    write_scenes(output_directory, scenes, CLASSES_WITH_HELICOPTER if helicopter_count else CLASSES)


def write_scenes(
    output_directory: Path,
    scenes: Iterable[tuple[int, Airport]],
    classes: tuple[str, ...] = CLASSES,
) -> None:
    """Write (file number, scene) pairs as JPEG files and annotations.json.

    After an interrupt or an error, the scenes written so far form a valid data set.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    entries: list[CocoImage] = []

    def write_annotations() -> None:
        document = create_coco_document(
            classes, [entry for entry in entries if (output_directory / entry.file_name).exists()]
        )
        if document["images"]:
            write_atomically(output_directory / "annotations.json", json.dumps(document).encode())

    try:
        for file_number, airport in scenes:
            file_name, size = f"{file_number:07}.jpg", len(airport.image)
            # Append the entry first, so that an interrupt cannot leave an image without labels.
            entries.append(CocoImage(file_name, size, size, airport.boxes, airport.labels))
            write_atomically(output_directory / file_name, encode_image(airport.image, ".jpg"))
        write_annotations()
    except BaseException:
        write_annotations()
        raise

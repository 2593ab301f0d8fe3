"""Read HIT-UAV, AVDC and KIT AIS in their published layouts."""

import argparse
import json
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from coco_output import IGNORED
from PIL import Image

THERMAL_CLASSES = ("Person", "Car", "Bicycle", "OtherVehicle")
CAR_LENGTH, CAR_WIDTH = 4.6, 2.0
"""Dimensions of the median car's label box, in metres."""

_KIT_PATTERNS = ("MOS*.png", "MunichStreet02-*.png")
"""The CC BY files of aerial-cars-dataset. Its other files must not be used for training."""
_KIT_GSD = 0.13
_KIT_CYCLIST_LABEL = 4
_HIT_UAV_RADIANS_PER_PIXEL = 17e-6 / 25e-3
_HIT_UAV_MIN_PITCH_DEGREES = 60
_MIN_VEHICLE_LENGTH = 2.0
"""Metres. Shorter HIT-UAV vehicle boxes are truncated vehicles or mislabelled people."""


class Frame(NamedTuple):
    path: Path
    boxes: np.ndarray
    """(N, 4): x1, y1, x2, y2 in pixels."""
    labels: np.ndarray
    """(N,) class index, or `IGNORED`."""
    gsd: tuple[float, float]
    """Ground sample distance in metres per pixel, along x and y."""


class SourceDirectories(NamedTuple):
    hit_uav: Path
    avdc: Path
    kit: Path


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hit-uav", type=Path, required=True, help="HIT-UAV's normal_json")
    parser.add_argument("--avdc", type=Path, required=True, help="AVDC's data_car")
    parser.add_argument("--kit", type=Path, required=True, help="aerial-cars-dataset")


def parse_source_directories(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> SourceDirectories:
    """Exit with a usage error if a directory contains no training frames."""
    directories = SourceDirectories(arguments.hit_uav, arguments.avdc, arguments.kit)
    for name, frames in read_vehicle_frames(directories).items():
        if not frames:
            parser.error(f"no {name} training frames in {getattr(directories, name)}")
        print(f"{name}: {len(frames)} frames")
    return directories


@cache
def read_hit_uav(directory: Path, split: str) -> list[Frame]:
    """Return the frames of `split` whose images exist, labelled with `THERMAL_CLASSES`."""
    annotation_path = directory / "annotations" / f"{split}.json"
    if not annotation_path.exists():
        return []
    document = json.loads(annotation_path.read_text())
    labels = {
        entry["id"]: IGNORED
        if entry["name"] == "DontCare"
        else THERMAL_CLASSES.index(entry["name"])
        for entry in document["categories"]
    }
    rows = defaultdict(list)
    for entry in document["annotation"]:
        x, y, width, height = entry["bbox"]
        if width > 0 and height > 0:
            label = labels[entry["category_id"]]
            rows[entry["image_id"]].append((x, y, x + width, y + height, label))
    frames = []
    for entry in document["images"]:
        path = directory / split / entry["filename"]
        if path.exists():
            table = np.array(rows[entry["id"]], float).reshape(-1, 5)
            altitude, pitch = _parse_altitude_and_pitch(path)
            gsd = altitude / np.sin(np.radians(pitch)) * _HIT_UAV_RADIANS_PER_PIXEL
            frames.append(Frame(path, table[:, :4], table[:, 4].astype(int), (gsd, gsd)))
    return frames


@cache
def read_vehicle_frames(directories: SourceDirectories) -> dict[str, list[Frame]]:
    """Return the near-nadir training frames of each source, with label 0 for every vehicle."""
    return {
        "hit_uav": _read_hit_uav_vehicles(directories.hit_uav),
        "avdc": _read_avdc(directories.avdc),
        "kit": _read_kit(directories.kit),
    }


def read_yolo_labels(image_path: Path, label_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes in pixels and class indices."""
    table = np.array(label_path.read_text().split(), float).reshape(-1, 5)
    with Image.open(image_path) as image:
        centres, sizes = table[:, 1:3] * image.size, table[:, 3:] * image.size
    return np.hstack([centres - sizes / 2, centres + sizes / 2]), table[:, 0].astype(int)


def _parse_altitude_and_pitch(path: Path) -> tuple[int, int]:
    _, altitude, pitch, *_ = path.name.split("_")
    return int(altitude), int(pitch)


def _read_hit_uav_vehicles(directory: Path) -> list[Frame]:
    frames = []
    for frame in read_hit_uav(directory, "train"):
        if _parse_altitude_and_pitch(frame.path)[1] >= _HIT_UAV_MIN_PITCH_DEGREES:
            excluded_labels = [THERMAL_CLASSES.index(name) for name in ("Person", "Bicycle")]
            mask = ~np.isin(frame.labels, excluded_labels)
            lengths = (frame.boxes[:, 2:] - frame.boxes[:, :2]).max(1) * frame.gsd[0]
            is_ignored = (frame.labels == IGNORED) | (lengths < _MIN_VEHICLE_LENGTH)
            labels = np.where(is_ignored, IGNORED, 0)[mask]
            frames.append(frame._replace(boxes=frame.boxes[mask], labels=labels))
    return frames


def _read_avdc(directory: Path) -> list[Frame]:
    """The images are stretched, so the median box gives a separate `gsd` for each axis."""
    frames = []
    for path in sorted(directory.glob("*/images/*.jpg")):
        boxes, labels = read_yolo_labels(path, path.parents[1] / "labels" / f"{path.stem}.txt")
        if len(boxes):
            width, height = np.median(boxes[:, 2:] - boxes[:, :2], axis=0)
            size_metres = (CAR_LENGTH, CAR_WIDTH) if width > height else (CAR_WIDTH, CAR_LENGTH)
            gsd = (size_metres[0] / width, size_metres[1] / height)
            frames.append(Frame(path, boxes, np.zeros_like(labels), gsd))
    return frames


def _read_kit(directory: Path) -> list[Frame]:
    frames = []
    for path in sorted(path for pattern in _KIT_PATTERNS for path in directory.glob(pattern)):
        boxes, labels = read_yolo_labels(path, path.with_suffix(".txt"))
        labels = np.where(labels == _KIT_CYCLIST_LABEL, IGNORED, 0)
        frames.append(Frame(path, boxes, labels, (_KIT_GSD, _KIT_GSD)))
    return frames

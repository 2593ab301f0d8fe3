"""Reading and writing COCO JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ce_core.errors import InputError
from ce_core.geometry.boxes import to_xywh
from ce_data.datasets.labels import (
    ImageLabels,
    LabelledObject,
    check_object_count,
    parse_class_name,
    parse_declared_size,
    parse_numbers,
    read_bytes,
    validate_box,
)

MAX_BYTES = 2 << 30


class CocoImage(NamedTuple):
    file_name: str
    width: int
    height: int
    boxes: np.ndarray
    """(N, 4): x1, y1, x2, y2 in pixels."""
    labels: np.ndarray
    """(N,) index into the classes."""
    scores: np.ndarray | None = None


def create_coco_document(
    classes: Sequence[str],
    images: Sequence[tuple[str, int, int, np.ndarray, np.ndarray, np.ndarray | None]],
) -> dict[str, Any]:
    """Build a JSON-serialisable COCO document from `CocoImage` tuples. IDs start at 1."""
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (file_name, width, height, boxes, labels, scores) in enumerate(images, 1):
        entries.append(
            {"id": image_id, "file_name": file_name, "width": int(width), "height": int(height)}
        )
        bboxes = to_xywh(np.asarray(boxes, np.float64).reshape(-1, 4)).round(3).tolist()
        for row, bbox in enumerate(bboxes):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": int(labels[row]) + 1,
                "bbox": bbox,
                "area": round(bbox[2] * bbox[3], 3),
                "iscrowd": 0,
            }
            if scores is not None:
                annotation["score"] = float(scores[row])
            annotations.append(annotation)
    return {
        "info": {},  # Some releases of pycocotools fail without it.
        "images": entries,
        "annotations": annotations,
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes, 1)],
    }


def read_coco(path: Path) -> list[ImageLabels]:
    """Return [] for JSON without box labels, such as settings, captions or an image list."""
    try:
        return _parse_document(json.loads(read_bytes(path, MAX_BYTES)), path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: not valid JSON at line {error.lineno}: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise InputError(f"{path}: contains a number with too many digits") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply") from error
    except MemoryError as error:
        raise InputError(f"{path}: is too large for this machine's memory") from error


def _parse_document(document: Any, path: Path) -> list[ImageLabels]:
    if not isinstance(document, dict) or "annotations" not in document:
        return []
    if not document.keys() & {"images", "categories"}:
        return []
    annotations = _get_entries(document, "annotations", path)
    first_annotation = annotations[0] if annotations else {}
    if "bbox" not in first_annotation and first_annotation.keys() & {"caption", "segments_info"}:
        return []
    names = {
        key: parse_class_name(category.get("name"), f"{path}: category {key}")
        for key, category in _index_by_id(document, "categories", path).items()
    }
    images = _index_by_id(document, "images", path)
    objects: dict[str, list[LabelledObject]] = {key: [] for key in images}
    for position, annotation in enumerate(annotations, 1):
        error_context = f"{path}: annotation {annotation.get('id', f'number {position}')}"
        image_id = _normalise_id(annotation.get("image_id"))
        if image_id not in images:
            raise InputError(f"{error_context}: image_id {image_id} is not among the images")
        error_context += f" of {images[image_id].get('file_name')}"
        objects[image_id].append(_parse_annotation(annotation, names, error_context))
        check_object_count(len(objects[image_id]), error_context)

    classes = tuple(dict.fromkeys(names.values()))
    is_derived = any("score" in entry or "keypoints" in entry for entry in annotations)
    labels = []
    for key, image in images.items():
        name = image.get("file_name")
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{path}: image {key}: no file_name")
        size = parse_declared_size(image.get("width"), image.get("height"))
        image_objects = tuple(objects[key])
        labels.append(
            ImageLabels(path, "coco", (name,), image_objects, size, classes, is_derived=is_derived)
        )
    return labels


def _parse_annotation(
    annotation: dict[str, Any], class_names: dict[str, str], error_context: str
) -> LabelledObject:
    category = _normalise_id(annotation.get("category_id"))
    if category not in class_names:
        raise InputError(f"{error_context}: category_id {category} is not among the categories")
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(f"{error_context}: bbox must be [x, y, width, height], found {bbox!r:.60}")
    x, y, width, height = parse_numbers(bbox, f"{error_context}: bbox")
    (crowd,) = parse_numbers([annotation.get("iscrowd") or 0], f"{error_context}: iscrowd")
    box = validate_box(x, y, x + width, y + height, error_context)
    return LabelledObject(class_names[category], box, bool(crowd))


def _get_entries(document: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    entries = document.get(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: '{key}' must be a list of JSON objects")
    return entries


def _index_by_id(document: dict[str, Any], key: str, path: Path) -> dict[str, dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for position, entry in enumerate(_get_entries(document, key, path), 1):
        if entry.get("id") is None:
            raise InputError(f"{path}: entry {position} of '{key}' has no id")
        if by_id.setdefault(_normalise_id(entry["id"]), entry) != entry:
            raise InputError(f"{path}: '{key}' has two entries with id {entry['id']}")
    return by_id


def _normalise_id(value: Any) -> str:
    """Exporters write the same ID as 7, 7.0 or "7", even within one file."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)

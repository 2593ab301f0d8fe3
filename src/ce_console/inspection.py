"""Descriptions of bags, data sets, models and patches, as JSON-compatible dictionaries."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ce_core.errors import InputError
from ce_core.formats.classifier_file import ClassifierModel
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import Patch
from ce_core.formats.tensor_file import (
    FORMAT_VERSION,
    Tensors,
    is_tensor_file,
    read_kind,
    read_tensors,
)
from ce_data.datasets import load_dataset
from ce_data.datasets.classification import find_classification_splits
from ce_sources.bags.reader import Bag, is_bag


def describe_path(path: Path, on_error: Callable[[InputError], None]) -> dict[str, Any]:
    """`on_error` receives the error for each unreadable image of a data set."""
    if is_bag(path):
        return _describe_bag(path)
    if is_tensor_file(path):
        return _describe_tensor_file(path)
    return _describe_dataset(path, on_error)


def _describe_bag(path: Path) -> dict[str, Any]:
    # Imported here, so that other files can be inspected without ROS.
    from ce_sources.bags.discovery import discover_views

    bag = Bag(path)
    try:
        views, notes = discover_views(bag)
    except InputError as error:
        views, notes = {}, [str(error)]
    return {
        "kind": "bag",
        "seconds": round((bag.end_time_ns - bag.start_time_ns) / 1e9, 3),
        "messages": sum(topic.count for topic in bag.topics.values()),
        "images": sum(bag.topics[view["topic"]].count for view in views.values()),
        "topics": {name: asdict(topic) for name, topic in sorted(bag.topics.items())},
        "views": views,
        "notes": notes,
    }


def _describe_dataset(path: Path, on_error: Callable[[InputError], None]) -> dict[str, Any]:
    if splits := find_classification_splits(path):
        counts: Counter[str] = sum(
            (Counter(split.count_images_by_class()) for split in splits.values()), Counter()
        )
        description = {"kind": "data set", "format": "classes", "images": counts.total()}
        return description | {"objects": dict(counts)}
    dataset = load_dataset(path, on_error=on_error)
    return {
        "kind": "data set",
        "format": dataset.format,
        "images": len(dataset.samples),
        "objects": {
            name: count for name, count in dataset.count_objects_by_class().items() if count
        },
        "clipped": dataset.clipped_box_count,
        "dropped": dataset.dropped_box_count,
        "notes": dataset.notes,
    }


def _describe_tensor_file(path: Path) -> dict[str, Any]:
    kind = read_kind(path)
    description = {"kind": kind, "format_version": FORMAT_VERSION, "bytes": path.stat().st_size}
    if kind == "patch":
        patch = Patch.load(path)
        return description | {"id": patch.id, **patch.get_description()}
    if kind == "classifier":
        classifier_model = ClassifierModel.load(path)
        return description | {
            "identity": classifier_model.identity,
            **asdict(classifier_model.spec),
            **_count_parameters_and_filters(classifier_model.tensors),
        }
    if kind != "detector":
        read_tensors(path, kind)  # verifies the checksum
        return description
    model = Model.load(path)
    return description | {
        "identity": model.identity,
        "trunk": model.backbone_id,
        **asdict(model.spec),
        "classes": model.classes,
        **_count_parameters_and_filters(model.tensors),
        "patches": [patch.class_name or patch.patch_type for patch in model.patches],
    }


def _count_parameters_and_filters(tensors: Tensors) -> dict[str, int]:
    return {
        "parameters": sum(tensor.size for tensor in tensors.values()),
        "filters": sum(
            len(tensor) for name, tensor in tensors.items() if name.endswith(".conv.weight")
        ),
    }

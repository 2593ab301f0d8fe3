"""Reads every label file of a layout and selects one set of labels for each image."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ce_core.errors import InputError
from ce_core.files import make_absolute
from ce_data.datasets.coco import read_coco
from ce_data.datasets.image_lookup import ImageMatch
from ce_data.datasets.labels import ImageLabels, contains_marker
from ce_data.datasets.layout import DatasetLayout
from ce_data.datasets.split_names import parse_split_name
from ce_data.datasets.text_labels import is_text_label_file, read_text_labels
from ce_data.datasets.xml_labels import read_xml

_FORMAT_PRIORITY = ("coco", "voc", "fair1m", "dota", "yolo", "")
"""Formats with class names and pixel coordinates come first. "" is an empty text file."""


class DatasetEntry(NamedTuple):
    labels: ImageLabels
    image_path: Path | None
    splits: set[str]
    unused_label_files: tuple[Path, ...] = ()
    """Other files that label the same image."""


def discover_entries(layout: DatasetLayout) -> list[DatasetEntry]:
    by_image: dict[Path, list[tuple[ImageMatch, ImageLabels]]] = defaultdict(list)
    missing: list[ImageLabels] = []
    image_splits = {layout.get_directory_split(image) for image in layout.image_paths}
    for labels in _read_label_files(layout):
        split = layout.get_label_split(labels.label_file)
        if labels.format == "coco" and split not in image_splits:
            split = None  # COCO splits are often re-partitioned from the train images.
        if match := _find_image(labels, split, layout):
            by_image[match.image_path].append((match, labels))
        else:
            missing.append(labels)

    entries = []
    for image, matches in sorted(by_image.items()):
        matches.sort(key=lambda candidate: candidate[0].path_similarity, reverse=True)
        best_match, selected = min(matches, key=lambda candidate: _get_priority(candidate[1]))
        applicable = []
        for match, labels in matches:
            has_same_priority = _get_priority(labels) == _get_priority(selected)
            is_other_coco_file = (
                labels.format == "coco" and labels.label_file != selected.label_file
            )
            if (
                has_same_priority
                and match.path_similarity < best_match.path_similarity
                and not is_other_coco_file
            ):
                missing.append(labels)  # They belong to a missing image with the same name.
                continue
            if has_same_priority:
                _check_labels_match(selected, labels, image)
            applicable.append(labels)
        splits = {
            split for labels in applicable for split in layout.get_splits(image, labels.label_file)
        }
        unused = tuple(labels.label_file for labels in applicable if labels is not selected)
        entries.append(DatasetEntry(selected, image, splits, unused))
    return entries + _create_missing_image_entries(missing, layout)


def _find_image(labels: ImageLabels, split: str | None, layout: DatasetLayout) -> ImageMatch | None:
    for name in labels.image_names:
        if match := layout.image_index.find_image(name, labels.label_file, split):
            return match
    if labels.format == "coco":
        external_path = make_absolute(labels.label_file.parent / labels.image_names[0])
        with suppress(OSError):  # A path from another machine may be inaccessible here.
            if external_path.is_file():
                return ImageMatch(external_path, (0, 0))
    return None


def _read_label_files(layout: DatasetLayout) -> Iterator[ImageLabels]:
    """Skip READMEs, logs and settings. Only files that look like labels may raise an error."""
    text_files = [file for file in layout.label_files if file.suffix.lower() == ".txt"]
    recognised = {file for file in text_files if is_text_label_file(file)}
    label_directories = {file.parent for file in recognised}
    has_other_formats = False
    for file in layout.label_files:
        if file.suffix.lower() != ".txt":
            file_labels = _read_json_or_xml(file, layout)
            has_other_formats = has_other_formats or bool(file_labels)
            yield from file_labels
    for file in text_files:
        is_in_label_directory = file.parent in label_directories
        has_matching_image = layout.image_index.has_image(file.name) and (
            is_in_label_directory or not has_other_formats
        )
        if (
            file in recognised
            or has_matching_image
            or (is_in_label_directory and _is_empty_file(file))
            or layout.is_single_file
        ):
            yield read_text_labels(file, layout.get_class_names)


def _read_json_or_xml(file: Path, layout: DatasetLayout) -> list[ImageLabels]:
    is_json = file.suffix.lower() == ".json"
    try:
        return read_coco(file) if is_json else read_xml(file)
    except InputError:
        if layout.is_single_file or (not is_json and layout.image_index.has_image(file.name)):
            raise
        has_label_name = any(
            word in file.name.lower() for word in ("annotation", "instances", "coco")
        )
        markers = (b'"images"', b'"annotations"') if is_json else (b"<annotation",)
        if has_label_name or parse_split_name(file.name) or contains_marker(file, *markers):
            raise
        return []


def _is_empty_file(file: Path) -> bool:
    return file.is_file() and file.stat().st_size == 0


def _get_priority(labels: ImageLabels) -> tuple[bool, bool, int]:
    return not labels.format, labels.is_derived, _FORMAT_PRIORITY.index(labels.format)


def _select_preferred_labels(candidates: list[ImageLabels]) -> list[ImageLabels]:
    best = min(map(_get_priority, candidates))
    return [labels for labels in candidates if _get_priority(labels) == best]


def _check_labels_match(first: ImageLabels, other: ImageLabels, image_path: Path) -> None:
    if other is first or sorted(other.objects) == sorted(first.objects):
        return
    if other.label_file == first.label_file:
        raise InputError(
            f"{first.label_file}: lists {image_path.name} twice, with different objects"
        )
    raise InputError(
        f"{image_path}: {first.label_file} and {other.label_file} label it differently;"
        " pass one COCO file, or remove one set of labels"
    )


def _create_missing_image_entries(
    unmatched_labels: list[ImageLabels], layout: DatasetLayout
) -> list[DatasetEntry]:
    """Count a missing image once, even if it has both horizontal and oriented labels."""
    groups = defaultdict(list)
    for labels in unmatched_labels:
        split = layout.get_label_split(labels.label_file)
        groups[split, Path(labels.image_names[0]).stem].append(labels)
    return [
        DatasetEntry(labels, None, layout.get_splits(None, labels.label_file))
        for group in groups.values()
        for labels in _select_preferred_labels(group)
    ]

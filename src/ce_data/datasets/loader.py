"""Loads a `Dataset` from a path: selects the split and reports what was skipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ce_core.errors import InputError
from ce_core.images import read_header
from ce_data.datasets.box_normalisation import create_sample
from ce_data.datasets.dataset import Dataset, MissingImage
from ce_data.datasets.duplicates import describe_duplicate_labels
from ce_data.datasets.label_discovery import DatasetEntry, discover_entries
from ce_data.datasets.labels import ImageLabels
from ce_data.datasets.layout import DatasetLayout
from ce_data.datasets.split_names import parse_split_name


def list_splits(path: Path) -> set[str]:
    """Return those of train, val and test that have labels under `path`."""
    return {split for entry in _load_entries(DatasetLayout(path)) for split in entry.splits}


def select_evaluation_split(path: Path) -> str | None:
    """Return "val" if it exists, else "test", else None (which loads the entire data set)."""
    labelled = list_splits(path)
    return next((split for split in ("val", "test") if split in labelled), None)


def has_boxes(path: Path) -> bool:
    return bool(_load_entries(DatasetLayout(path)))


def load_dataset(
    path: Path, split: str | None = None, on_error: Callable[[InputError], None] | None = None
) -> Dataset:
    """Load a directory, a label file or a data.yaml. `split` is ignored if there are no splits.

    If `on_error` is set, unreadable images are skipped and their errors are passed to it.
    """
    layout = DatasetLayout(path)
    entries = _load_entries(layout)
    if not entries:
        raise InputError(f"{path}: found no COCO, Pascal VOC, FAIR1M, DOTA or YOLO labels")
    labelled = {entry.image_path for entry in entries}
    unlabelled = [image for image in layout.image_paths if image not in labelled]
    notes: list[str] = []

    if split and (present := {name for entry in entries for name in entry.splits}):
        requested_split = parse_split_name(split)
        if requested_split not in present:
            available = ", ".join(sorted(present))
            raise InputError(f"{path}: no labelled '{split}' split; it has {available}")
        unassigned = [
            entry.image_path or entry.labels.label_file for entry in entries if not entry.splits
        ]
        entries = [entry for entry in entries if requested_split in entry.splits]
        unlabelled = [image for image in unlabelled if requested_split in layout.get_splits(image)]
        in_multiple_splits = [
            entry.image_path for entry in entries if entry.image_path and len(entry.splits) > 1
        ]
        notes += _format_note("labelled images in no split, skipped", unassigned)
        notes += _format_note(
            f"'{requested_split}' images that are also in another split", in_multiple_splits
        )
    if not layout.is_single_file:
        notes += _format_note("images with no labels, skipped", unlabelled)
    dataset = _build_dataset(entries, notes, on_error)
    return replace(dataset, notes=(*dataset.notes, *describe_duplicate_labels(dataset)))


def _load_entries(layout: DatasetLayout) -> list[DatasetEntry]:
    entries = discover_entries(layout)
    # Test splits are often published without annotations. Do not treat their images as empty.
    if not any(entry.labels.objects for entry in entries if "test" in entry.splits):
        entries = [entry for entry in entries if entry.splits != {"test"}]
    return entries + ([] if layout.is_single_file else _create_background_entries(entries, layout))


def _create_background_entries(
    entries: list[DatasetEntry], layout: DatasetLayout
) -> list[DatasetEntry]:
    """In YOLO, an image without a label file has no objects, provided that its directory and split
    also contain labelled images."""
    if not any(entry.labels.format == "yolo" for entry in entries):
        return []
    labelled = {entry.image_path for entry in entries}
    labelled_locations = {
        (entry.image_path.parent, frozenset(entry.splits))
        for entry in entries
        if entry.image_path and entry.labels.format in ("yolo", "")
    }
    background_entries = []
    for image in layout.image_paths:
        image_splits = layout.get_splits(image)
        directories = image.parents[:2] if image_splits else image.parents[:1]
        if image not in labelled and any(
            (directory, frozenset(image_splits)) in labelled_locations for directory in directories
        ):
            background_entries.append(
                DatasetEntry(ImageLabels(image, "yolo", (image.name,), ()), image, image_splits)
            )
    return background_entries


def _build_dataset(
    entries: list[DatasetEntry], notes: list[str], on_error: Callable[[InputError], None] | None
) -> Dataset:
    classes = _collect_classes([entry.labels for entry in entries])
    index = {name: label for label, name in enumerate(classes)}
    results = []
    for labels, image in (
        (entry.labels, entry.image_path) for entry in entries if entry.image_path
    ):
        try:
            header = read_header(image)
        except InputError as error:
            if not on_error:
                raise
            on_error(error)
        else:
            results.append(create_sample(labels, image, header, index))
    results.sort(key=lambda result: result.sample.path)
    missing = [_create_missing_image(entry.labels) for entry in entries if not entry.image_path]

    paths_by_note = {
        "images with no label file, treated as background": [
            entry.labels.label_file
            for entry in entries
            if entry.labels.label_file == entry.image_path
        ],
        "redundant label files for an already labelled image, ignored": sorted(
            {file for entry in entries for file in entry.unused_label_files}
        ),
        "YOLO files with no data.yaml or classes.txt, whose classes are named by number": [
            entry.labels.label_file
            for entry in entries
            if entry.labels.is_normalised and not entry.labels.classes
        ],
        "images whose size differs from the declared size, boxes used unchanged": [
            result.sample.path for result in results if result.has_size_mismatch
        ],
        "images with boxes clipped at the edge": [
            result.sample.path for result in results if result.clipped_box_count
        ],
        "images with boxes dropped as empty or outside": [
            result.sample.path for result in results if result.dropped_box_count
        ],
    }
    if missing:
        object_count = sum(len(image.object_classes) for image in missing)
        notes = notes + _format_note(
            f"labelled images not found, whose {object_count} objects are counted but unusable",
            [f"'{image.image_name}' of {image.label_file}" for image in missing],
        )
    return Dataset(
        classes,
        tuple(result.sample for result in results),
        "+".join(sorted({entry.labels.format for entry in entries} - {""})) or "yolo",
        tuple(
            notes
            + [
                line
                for description, paths in paths_by_note.items()
                for line in _format_note(description, paths)
            ]
        ),
        clipped_box_count=sum(result.clipped_box_count for result in results),
        dropped_box_count=sum(result.dropped_box_count for result in results),
        missing_images=tuple(missing),
    )


def _collect_classes(all_labels: list[ImageLabels]) -> tuple[str, ...]:
    """Return the declared classes in order, then the others sorted (numeric names by value)."""
    class_lists = dict.fromkeys(labels.classes for labels in all_labels)
    declared = dict.fromkeys(name for names in class_lists for name in names)
    others = {entry.class_name for labels in all_labels for entry in labels.objects} - set(declared)
    return (*declared, *sorted(others, key=lambda name: (len(name) * name.isdecimal(), name)))


def _create_missing_image(labels: ImageLabels) -> MissingImage:
    name = labels.image_names[0] if labels.format == "coco" else f"{labels.label_file.stem}.*"
    return MissingImage(
        labels.label_file, name, tuple(entry.class_name for entry in labels.objects)
    )


def _format_note(description: str, examples: Sequence[Path | str]) -> list[str]:
    return [f"{description}: {len(examples)} (first: {examples[0]})"] if examples else []

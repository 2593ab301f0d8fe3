"""Determines which files make up a data set, and which split each belongs to."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import make_absolute
from ce_core.images import IMAGE_SUFFIXES, list_files
from ce_data.datasets.image_lookup import ImageIndex
from ce_data.datasets.labels import read_text
from ce_data.datasets.split_names import find_path_split, parse_split_name
from ce_data.datasets.yolo_config import YAML_SUFFIXES, YoloConfig, find_config, read_config

_LABEL_SUFFIXES = (".json", ".xml", ".txt")
_SPLIT_LIST_STEMS = ("train", "val", "valid", "validation", "test", "trainval")


class DatasetLayout:
    """The files under a directory, or those associated with one label file or data.yaml."""

    def __init__(self, dataset_path: Path) -> None:
        path = make_absolute(dataset_path)
        if not path.exists():
            raise InputError(f"{dataset_path}: no such file or directory")
        self.root = path if path.is_dir() else path.parent
        self.is_single_file = path.is_file() and path.suffix.lower() not in YAML_SUFFIXES
        self._configs: dict[Path, YoloConfig | None] = {}
        self._explicit_config: YoloConfig | None = None
        self._split_by_directory: dict[Path, str | None] = {}

        files = self._collect_files(path)
        self.image_paths = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        self.image_index = ImageIndex(self.image_paths, self.get_directory_split)
        split_lists = [file for file in files if self._is_split_list(file)]
        candidates = [path] if self.is_single_file else sorted(set(files) - set(split_lists))
        self.label_files = [file for file in candidates if file.suffix.lower() in _LABEL_SUFFIXES]
        self._splits_by_listed_image = (
            {} if self.is_single_file else self._read_split_lists(split_lists)
        )

    def get_class_names(self, directory: Path) -> dict[int, str]:
        """Return the YOLO class names for `directory`, from the nearest config at or above it."""
        if self._explicit_config:
            return self._explicit_config.class_names
        for candidate in (directory, *directory.parents):
            if config := self._get_config(candidate):
                return config.class_names
            # The root may be a subdirectory of a data set, such as images/val. Stop at the first
            # ancestor that is not such a subdirectory.
            is_part = parse_split_name(candidate.name) or candidate.name.lower() in (
                "images",
                "labels",
            )
            if self.root.is_relative_to(candidate) and not is_part:
                break
        return {}

    def get_directory_split(self, file: Path) -> str | None:
        directory = file.parent
        if directory not in self._split_by_directory:
            # Ignore split names in the path of the root and of its YOLO label directory.
            roots = [self.root, _find_yolo_label_directory(self.root) or self.root]
            prefix_length = max(
                len(Path(os.path.commonpath([directory, root])).parts) for root in roots
            )
            self._split_by_directory[directory] = find_path_split(directory.parts[prefix_length:])
        return self._split_by_directory[directory]

    def get_label_split(self, label_file: Path) -> str | None:
        """Only COCO file names can contain a split. In other formats they are image names."""
        name_split = (
            parse_split_name(label_file.name) if label_file.suffix.lower() == ".json" else None
        )
        return name_split or self.get_directory_split(label_file)

    def get_splits(self, image: Path | None, label_file: Path | None = None) -> set[str]:
        """Use split lists first, then the label file's path, then the image's directory."""
        if self.is_single_file:
            return set()
        if image in self._splits_by_listed_image:
            return self._splits_by_listed_image[image]
        split = self.get_label_split(label_file) if label_file else None
        split = split or (self.get_directory_split(image) if image else None)
        return {split} if split else set()

    def _collect_files(self, path: Path) -> list[Path]:
        directories = [self.root]
        if self.is_single_file:
            if self.root.name.lower().startswith(("annotation", "label")):
                self.root = directories[0] = self.root.parent
        elif path.is_file():
            self._explicit_config = read_config(path)
            if not self._explicit_config:
                raise InputError(f"{path}: no 'names', so it does not describe a data set")
            split_paths = [
                candidate
                for paths in self._explicit_config.split_paths.values()
                for candidate in paths
            ]
            external_paths = [
                candidate for candidate in split_paths if not candidate.is_relative_to(self.root)
            ]
            directories += [
                candidate if candidate.is_dir() else candidate.parent
                for candidate in external_paths
            ]
        directories += [
            labels for directory in directories if (labels := _find_yolo_label_directory(directory))
        ]
        return sorted({file for directory in directories for file in list_files(directory)})

    def _get_config(self, directory: Path) -> YoloConfig | None:
        if directory not in self._configs:
            files = [file for file in sorted(directory.glob("[!.]*")) if file.is_file()]
            self._configs[directory] = find_config(files)
        return self._configs[directory]

    def _is_split_list(self, file: Path) -> bool:
        if file.suffix.lower() != ".txt" or file.stem.lower() not in _SPLIT_LIST_STEMS:
            return False
        return not self.image_index.has_image(file.name)

    def _read_split_lists(self, split_list_paths: list[Path]) -> dict[Path, set[str]]:
        """Read the splits assigned by data.yaml, VOC's ImageSets or Darknet's train.txt."""
        config = self._explicit_config or self._get_config(self.root)
        split_paths = (
            {split: list(paths) for split, paths in config.split_paths.items()} if config else {}
        )
        if not any(split_paths.values()):
            for file in split_list_paths:
                if file.parent.name.lower() not in ("segmentation", "layout", "action"):
                    split_paths.setdefault(parse_split_name(file.stem) or "trainval", []).append(
                        file
                    )
        images_by_split = {
            split: {image for candidate in paths for image in self._list_split_images(candidate)}
            for split, paths in split_paths.items()
        }
        trainval_images = images_by_split.pop("trainval", set())
        if not images_by_split.get("train"):
            images_by_split["train"] = trainval_images - images_by_split.get("val", set())
        splits_by_image = defaultdict(set)
        for split, images in images_by_split.items():
            for image in images:
                splits_by_image[image].add(split)
        return dict(splits_by_image)

    def _list_split_images(self, split_path: Path) -> list[Path]:
        if split_path.is_dir():
            return [image for image in self.image_paths if image.is_relative_to(split_path)]
        names = filter(None, map(str.strip, read_text(split_path).splitlines()))
        matches = (self.image_index.find_image(name, split_path, None) for name in names)
        return [match.image_path for match in matches if match]


def _find_yolo_label_directory(image_directory: Path) -> Path | None:
    """YOLO stores the labels of images/train in labels/train."""
    for images in (image_directory, image_directory.parent):
        if images.name == "images":
            labels = images.with_name("labels") / image_directory.relative_to(images)
            return labels if labels.is_dir() else None
    return None

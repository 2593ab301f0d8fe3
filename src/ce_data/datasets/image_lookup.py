"""Resolves the image that a label file refers to, regardless of extension and directory."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ce_core.errors import InputError
from ce_core.images import IMAGE_SUFFIXES

_PathParts = tuple[str, ...]
_EXTENSIONS = IMAGE_SUFFIXES | {".xml", ".txt"}
_MAX_DECLARED_DIRECTORIES = 64  # Of a declared path. Bounds the number of suffix lookups.


class ImageMatch(NamedTuple):
    image_path: Path
    path_similarity: tuple[int, int]
    """Ranks labels that match the same image. More matching path components rank higher."""


class ImageIndex:
    """An index whose lookup cost is independent of the number of images and of duplicate names."""

    def __init__(
        self, image_paths: Iterable[Path], get_split: Callable[[Path], str | None]
    ) -> None:
        self._get_split = get_split
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._directory_indices: dict[str, dict[tuple[_PathParts, _PathParts], list[Path]]] = {}
        for image in image_paths:
            self._images_by_stem[_normalise_stem(image.name)].append(image)

    def has_image(self, name: str) -> bool:
        return _normalise_stem(name) in self._images_by_stem

    def find_image(self, name: str, label_file: Path, split: str | None) -> ImageMatch | None:
        """Find the image `name` closest to `label_file` in the tree, excluding other splits."""
        *directories, file_name = name.strip().replace("\\", "/").split("/")
        stem = _normalise_stem(file_name)
        if stem not in self._images_by_stem:
            return None
        label_parts = label_file.parent.parts
        declared_parts = tuple(
            directory for directory in directories if directory not in ("", ".", "..")
        )
        declared_parts = declared_parts[-_MAX_DECLARED_DIRECTORIES:]
        directory_index = self._get_directory_index(stem)
        prefix_lengths = range(len(label_parts), -1, -1)
        # Directories declared in the label take priority over the label file's location.
        keys = [
            (label_parts[:head], declared_parts[start:])
            for start in range(len(declared_parts))
            for head in prefix_lengths
        ]
        for head, tail in keys:
            if candidates := self._filter_by_split(directory_index.get((head, tail)), split):
                return ImageMatch(
                    _select_unique_image(candidates, file_name, label_file),
                    (len(label_parts) + len(tail), len(head)),
                )
        for depth in prefix_lengths:
            if (label_parts[:depth], ()) not in directory_index:
                continue
            for length in range(len(label_parts) - depth, -1, -1):
                key = label_parts[:depth], label_parts[len(label_parts) - length :]
                if candidates := self._filter_by_split(directory_index.get(key), split):
                    siblings = [image for image in candidates if image.parent == label_file.parent]
                    return ImageMatch(
                        _select_unique_image(siblings or candidates, file_name, label_file),
                        (depth, length),
                    )
        return None

    def _filter_by_split(self, images: list[Path] | None, split: str | None) -> list[Path]:
        """Exclude images of other splits, since splits often reuse the same file names."""
        if not images or split is None:
            return images or []
        same_split = [image for image in images if self._get_split(image) == split]
        return same_split or [image for image in images if self._get_split(image) is None]

    def _get_directory_index(self, stem: str) -> dict[tuple[_PathParts, _PathParts], list[Path]]:
        """Index the images with this stem by every (prefix, suffix) pair of their directory
        path."""
        if stem in self._directory_indices:
            return self._directory_indices[stem]
        directory_index = defaultdict(list)
        for image in self._images_by_stem[stem]:
            parts = image.parent.parts
            for head in range(len(parts) + 1):
                for tail in range(head, len(parts) + 1):
                    directory_index[parts[:head], parts[tail:]].append(image)
        if len(self._images_by_stem[stem]) > 1:  # Unique names are usually looked up only once.
            self._directory_indices[stem] = directory_index
        return directory_index


def _normalise_stem(name: str) -> str:
    # macOS stores names in decomposed Unicode (NFD), and Windows is case-insensitive.
    name = unicodedata.normalize("NFC", name).casefold()
    stem, dot, extension = name.rpartition(".")
    return stem if dot + extension in _EXTENSIONS else name


def _select_unique_image(images: list[Path], file_name: str, label_file: Path) -> Path:
    """Break ties by exact name, then by exact stem, then by a conventional image directory."""
    predicates: list[Callable[[Path], bool]] = [
        lambda image: image.name == file_name,
        lambda image: image.stem == Path(file_name).stem,
        lambda image: image.parent.name.lower() in ("images", "jpegimages"),
    ]
    for predicate in predicates:
        if len(images) > 1:
            images = list(filter(predicate, images)) or images
    if len(images) > 1:
        raise InputError(
            f"{label_file}: matches both {images[0]} and {images[1]}; move or rename one"
        )
    return images[0]

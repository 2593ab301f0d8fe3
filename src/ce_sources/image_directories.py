"""Listing and reading directories of images."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ce_core.errors import InputError
from ce_core.files import make_absolute
from ce_core.images import list_images, read_image


def list_scenes(image_directories: Mapping[str, Path]) -> dict[str, dict[str, Path]]:
    """Map each scene name, in sorted order, to each view's image of that scene.

    `image_directories` is keyed by view. A scene's name is the image's relative path without its
    extension, so equal file names in different directories show the same scene.
    """
    scenes: dict[str, dict[str, Path]] = {}
    for view, directory in image_directories.items():
        images = list_images(directory)
        if not images:
            raise InputError(f"{directory}: holds no images")
        for path in images:
            scene = scenes.setdefault(str(path.relative_to(directory).with_suffix("")), {})
            if scene.setdefault(view, path) != path:
                raise InputError(f"{path}: has the same scene name as {scene[view].name}")
    return dict(sorted(scenes.items()))


def list_images_by_name(input_paths: Iterable[Path]) -> dict[str, Path]:
    """Expand files and directories to images, keyed by path relative to their common ancestor."""
    image_paths, directories = [], []
    for input_path in input_paths:
        path = make_absolute(input_path)
        if not path.exists():
            raise InputError(f"{input_path}: no such file or directory")
        images = list_images(path) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{input_path}: holds no images")
        image_paths += images
        directories.append(path if path.is_dir() else path.parent)
    root = os.path.commonpath(directories)
    return {str(path.relative_to(root)): path for path in image_paths}


def read_valid_images(
    directory: Path, paths: Iterable[Path], on_error: Callable[[InputError], None]
) -> Iterator[np.ndarray]:
    """Skip unreadable images. If none is readable, raise an error that names `directory`."""
    image_count = 0
    for path in paths:
        try:
            yield read_image(path)
            image_count += 1
        except InputError as error:
            on_error(error)
    if not image_count:
        raise InputError(f"{directory}: holds no readable image")

"""Classification data sets: class directories or CIFAR-10 batches, optionally in a tar archive."""

from __future__ import annotations

import gzip
import tarfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from ce_core.errors import InputError
from ce_core.images import IMAGE_SUFFIXES, decode_image, list_files
from ce_data.datasets import cifar
from ce_data.datasets.labels import read_bytes
from ce_data.datasets.loader import has_boxes
from ce_data.datasets.split_names import parse_split_name

MAX_ARCHIVE_BYTES = 1 << 30
"""The limit on the unpacked size, since archives are read into memory. Larger data sets must be
directories."""
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_FileReaders = dict[Path, Callable[[], bytes]]
_LabelledReader = tuple[str, Callable[[], np.ndarray]]


@dataclass(frozen=True, eq=False)
class ClassificationDataset:
    classes: tuple[str, ...]
    labels: np.ndarray
    """(N,) index into the classes."""
    image_readers: Sequence[Callable[[], np.ndarray]]
    """Each callable returns an (H, W, 3) RGB uint8 image."""

    def __len__(self) -> int:
        return len(self.labels)

    def select_subset(self, indices: np.ndarray) -> ClassificationDataset:
        return ClassificationDataset(
            self.classes, self.labels[indices], [self.image_readers[i] for i in indices]
        )

    def count_images_by_class(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def with_classes(self, classes: tuple[str, ...], dataset_path: Path) -> ClassificationDataset:
        """Remap the labels to a model's `classes`, matching names case-insensitively if needed."""
        index = {name.casefold(): label for label, name in enumerate(classes)}
        index |= {name: label for label, name in enumerate(classes)}
        labels = [index.get(name, index.get(name.casefold())) for name in self.classes]
        if None in labels:
            unknown = self.classes[labels.index(None)]
            raise InputError(
                f"{dataset_path}: the model has no class {unknown!r}, only {', '.join(classes)}"
            )
        return replace(self, classes=classes, labels=np.array(labels)[self.labels])


def load_classification_splits(path: Path) -> dict[str, ClassificationDataset]:
    """Return data sets by split name ('' if there are no splits), or {} if `path` has none."""
    files = _create_file_readers(path)
    batches = {file: split for file in files if (split := cifar.get_batch_split(file))}
    by_split = _read_cifar_batches(files, batches) if batches else _read_class_directories(files)
    datasets = {}
    for split, entries in by_split.items():
        names = [name for name, _ in entries]
        classes, labels = np.unique(np.array(names, object), return_inverse=True)
        datasets[split] = ClassificationDataset(
            tuple(classes), labels, [reader for _, reader in entries]
        )
    return datasets


def find_classification_splits(path: Path) -> dict[str, ClassificationDataset]:
    """Like `load_classification_splits`, but return {} if the images have box labels."""
    is_archive_or_batch = path.name.lower().endswith(_ARCHIVE_SUFFIXES) or cifar.get_batch_split(
        path
    )
    return load_classification_splits(path) if is_archive_or_batch or not has_boxes(path) else {}


def select_split(
    splits: dict[str, ClassificationDataset], path: Path, *, for_evaluation: bool = True
) -> ClassificationDataset:
    """Select train for training. For evaluation, prefer val, then test, unsplit data and train."""
    for name in ("val", "test", "", "train") if for_evaluation else ("train", ""):
        if name in splits:
            return splits[name]
    if splits:
        raise InputError(f"{path}: no 'train' split; it has {', '.join(splits)}")
    raise InputError(f"{path}: found no class directories and no CIFAR-10 batches")


def _create_file_readers(path: Path) -> _FileReaders:
    if path.is_dir():
        return {file: partial(read_bytes, file, MAX_ARCHIVE_BYTES) for file in list_files(path)}
    path.stat()
    if not path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        return {path: partial(read_bytes, path, MAX_ARCHIVE_BYTES)}
    files: _FileReaders = {}
    try:
        with tarfile.open(path) as archive:
            total_bytes = 0  # A sparse file unpacks to more bytes than it occupies.
            for member in archive:
                total_bytes += member.size
                if max(total_bytes, member.offset_data + member.size) > MAX_ARCHIVE_BYTES:
                    raise InputError(
                        f"{path}: contains over {MAX_ARCHIVE_BYTES:,} bytes; unpack it first"
                    )
                name = Path(member.name.lstrip("/"))
                is_hidden = any(part[0] == "." or part == "__MACOSX" for part in name.parts)
                if member.isfile() and not is_hidden and (stream := archive.extractfile(member)):
                    files[path / name] = partial(bytes, stream.read())
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: not a complete tar archive") from error
    return dict(sorted(files.items()))


def _read_cifar_batches(
    files: _FileReaders, batches: dict[Path, str]
) -> dict[str, list[_LabelledReader]]:
    by_split: dict[str, list[_LabelledReader]] = {}
    # If both the binary and the Python version are present, read each batch once.
    for file in {file.stem.lower(): file for file in batches}.values():
        images, labels = cifar.read_batch(files[file](), file)
        entries = zip(labels, images, strict=True)
        by_split.setdefault(batches[file], []).extend(
            (cifar.CLASSES[label], image.copy) for label, image in entries
        )
    return by_split


def _read_class_directories(files: _FileReaders) -> dict[str, list[_LabelledReader]]:
    """Use the first directory level at which the paths differ, below any split, as the class."""
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    directories = {file.parts[:-1] for file in images}
    depth = len(
        list(takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False)))
    )
    if len(directories) == 1 and not parse_split_name(images[0].parent.name):
        depth -= 1  # There is only one class.
    split_by_directory = {
        parts[depth]: parse_split_name(parts[depth]) for parts in directories if parts[depth:]
    }
    # A split contains class directories, which distinguishes it from a class named "train".
    has_splits = any(
        split_by_directory[parts[depth]] for parts in directories if parts[depth + 1 :]
    )
    if (
        not has_splits
        and all(split_by_directory.values())
        and len(set(split_by_directory.values())) == len(split_by_directory)
    ):
        return {}  # Split directories that contain images but no class directories.
    by_split: dict[str, list[_LabelledReader]] = {}
    for file in images:
        parts = file.parts[depth:-1]
        split = split_by_directory[parts[0]] if has_splits and parts else ""
        if split is not None and len(parts) > has_splits:
            entry = parts[has_splits], partial(_read_and_decode, files[file], file)
            by_split.setdefault(split, []).append(entry)
    return by_split


def _read_and_decode(read_file: Callable[[], bytes], path: Path) -> np.ndarray:
    return decode_image(read_file(), str(path))

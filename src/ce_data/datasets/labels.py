"""The label types that every format's reader returns, and shared validation."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ce_core.errors import InputError
from ce_core.files import check_file_size

Box = tuple[float, float, float, float]

MAX_BYTES = 64 << 20
"""The size limit of one image's label file, or of a list of images or classes."""
MAX_OBJECTS = 100_000
"""The limit on the number of objects in one image."""


class LabelledObject(NamedTuple):
    class_name: str
    box: Box
    is_crowd: bool = False


@dataclass(frozen=True)
class ImageLabels:
    """One file's labels for one image, before the image path is resolved."""

    label_file: Path
    format: str
    image_names: tuple[str, ...]
    """Candidate names or paths, in order. Each has an extension, which may be incorrect."""
    objects: tuple[LabelledObject, ...]
    declared_size: tuple[float, float] | None = None
    """The width and height declared in the file."""
    classes: tuple[str, ...] = ()
    """The classes that the format declares, used or not."""
    is_normalised: bool = False
    """Boxes are fractions of the image's size instead of pixels."""
    is_derived: bool = False
    """True if the boxes enclose oriented boxes or are detector output. Other labels are then
    preferred."""


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        check_file_size(path, max_bytes)
        if not path.is_file():  # Reading a pipe or a device may block forever.
            raise InputError(f"{path}: is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def contains_marker(path: Path, *markers: bytes) -> bool:
    """Search for `markers`, to distinguish corrupt labels from an unrelated unparsable file."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES)
    return any(marker in content for marker in markers)


def check_object_count(object_count: int, error_context: object) -> None:
    if object_count > MAX_OBJECTS:
        raise InputError(
            f"{error_context}: is over the limit of {MAX_OBJECTS:,} objects in an image"
        )


def parse_numbers(values: Iterable[Any], error_context: str) -> list[float]:
    """Parse finite numbers. `error_context` names the file and object in error messages."""
    parsed = []
    for value in values:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            description = "nothing" if value is None else f"{value!r:.40}"
            raise InputError(f"{error_context}: expected a number, found {description}")
        parsed.append(number)
    return parsed


def parse_class_name(value: Any, error_context: str) -> str:
    name = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise InputError(f"{error_context}: no class name")
    if any(unicodedata.category(character) == "Cs" for character in name):
        raise InputError(f"{error_context}: the class name is not valid Unicode")
    return unicodedata.normalize("NFC", name)  # macOS uses decomposed Unicode (NFD).


def validate_box(x1: float, y1: float, x2: float, y2: float, error_context: str) -> Box:
    if x2 < x1 or y2 < y1:
        raise InputError(
            f"{error_context}: the box has a negative size, {x2 - x1:g} by {y2 - y1:g}"
        )
    return x1, y1, x2, y2


def compute_enclosing_box(points: Sequence[float]) -> Box:
    """`points` is a flat sequence: x1, y1, x2, y2 and so on."""
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def parse_declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return None if the size is missing or 0, as some labelling tools write it."""
    try:
        size = float(width), float(height)
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(0 < side < math.inf for side in size) else None

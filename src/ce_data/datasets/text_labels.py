"""Reading DOTA and YOLO, which both have a text file per image and a line per object."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ce_core.errors import InputError
from ce_data.datasets.labels import (
    MAX_OBJECTS,
    ImageLabels,
    LabelledObject,
    check_object_count,
    compute_enclosing_box,
    parse_class_name,
    parse_numbers,
    read_text,
    validate_box,
)

_METADATA_LINE_PATTERN = re.compile(r"#|(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_FIVE_NUMBERS_PATTERN = re.compile(r"\s*([-+]?\.?\d[\d.eE+-]*(\s+|$)){5}")
_MAX_NORMALISED_COORDINATE = 2
"""A box may extend past the border, but a larger value means that the file is in pixels."""


def is_text_label_file(path: Path) -> bool:
    """Distinguish label files from READMEs and image lists by their first data line."""
    try:
        _, first_line = next(_read_object_lines(path), (0, ""))
    except InputError:
        return False
    return bool(_FIVE_NUMBERS_PATTERN.match(first_line))


def read_text_labels(path: Path, get_class_names: Callable[[Path], dict[int, str]]) -> ImageLabels:
    """`get_class_names` returns a directory's YOLO class names. An empty file gets format ''."""
    lines = list(islice(_read_object_lines(path), MAX_OBJECTS + 1))
    check_object_count(len(lines), path)
    rows = [(f"{path}: line {number}", line.split()) for number, line in lines]
    if not rows:
        return ImageLabels(path, "", (path.name,), ())
    if _is_dota(rows[0][1]):
        objects = tuple(_parse_dota_object(*row) for row in rows)
        is_oriented = any(len(set(fields[:8:2])) > 2 for _, fields in rows)
        return ImageLabels(path, "dota", (path.name,), objects, is_derived=is_oriented)
    names = get_class_names(path.parent)
    return ImageLabels(
        path,
        "yolo",
        (path.name,),
        tuple(_parse_yolo_object(*row, names) for row in rows),
        classes=tuple(names.values()),
        is_normalised=True,
        is_derived=any(len(fields) > 5 for _, fields in rows),
    )


def _read_object_lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if line.strip() and not _METADATA_LINE_PATTERN.match(line.lstrip()):
            yield number, line


def _is_dota(fields: list[str]) -> bool:
    """A class name follows DOTA's four corners. YOLO has only numbers."""
    for field in fields[8:10]:
        try:
            float(field)
        except ValueError:
            return True
    return False


def _parse_dota_object(error_context: str, fields: list[str]) -> LabelledObject:
    words = fields[8:]
    if len(words) > 1 and words[-1] in ("0", "1", "2"):
        words.pop()  # DOTA's difficulty flag.
    if not _is_dota(fields):
        raise InputError(
            f"{error_context}: expected DOTA's 'x1 y1 x2 y2 x3 y3 x4 y4 class difficulty'"
        )
    name = parse_class_name(" ".join(words), error_context)
    return LabelledObject(name, compute_enclosing_box(parse_numbers(fields[:8], error_context)))


def _parse_yolo_object(
    error_context: str, fields: list[str], class_names: dict[int, str]
) -> LabelledObject:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise InputError(
            f"{error_context}: expected YOLO's 'class x y width height' or "
            f"'class x1 y1 x2 y2 x3 y3 ...', found {len(fields)} value(s)"
        )
    label, *values = parse_numbers(fields, error_context)
    if label < 0 or not label.is_integer():
        raise InputError(
            f"{error_context}: the class must be a non-negative integer, found {fields[0]}"
        )
    if class_names and int(label) not in class_names:
        raise InputError(
            f"{error_context}: class {label:g} is not among the {len(class_names)} class names"
        )
    if abs(largest := max(values, key=abs)) > _MAX_NORMALISED_COORDINATE:
        raise InputError(
            f"{error_context}: YOLO coordinates must be from 0 to 1, found {largest:g}"
        )
    if len(values) == 4:
        x, y, width, height = values
        box = validate_box(
            x - width / 2, y - height / 2, x + width / 2, y + height / 2, error_context
        )
    else:
        box = compute_enclosing_box(values)
    return LabelledObject(class_names.get(int(label), str(int(label))), box)

"""Reading Pascal VOC and FAIR1M XML, which share the <annotation> root and differ per object."""

from __future__ import annotations

import io
import math
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ce_core.errors import InputError
from ce_data.datasets.labels import (
    Box,
    ImageLabels,
    LabelledObject,
    check_object_count,
    compute_enclosing_box,
    parse_class_name,
    parse_declared_size,
    parse_numbers,
    read_bytes,
    validate_box,
)

MAX_DEPTH = 32
MAX_ELEMENTS = 2_000_000
_MAR20_CORNER_TAGS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]


def read_xml(path: Path) -> list[ImageLabels]:
    """Return [] for XML that is not an annotation, such as a GIS tool's sidecar file."""
    root = _parse_xml(path)
    if root.tag != "annotation":
        return []
    elements = list(root.iter("object"))
    check_object_count(len(elements), path)
    objects = []
    for position, element in enumerate(elements, 1):
        error_context = f"{path}: object {position}"
        name = parse_class_name(
            element.findtext("name") or element.findtext("possibleresult/name"), error_context
        )
        objects.append(LabelledObject(name, _parse_box(element, f"{error_context} ({name})")))
    is_fair1m = root.find("objects") is not None and root.find(".//bndbox") is None
    # Try the label file's own name first: <filename> becomes stale when files are renamed.
    declared_name = (root.findtext("filename") or root.findtext("source/filename") or "").strip()
    labels = ImageLabels(
        path,
        "fair1m" if is_fair1m else "voc",
        (path.name, declared_name) if declared_name else (path.name,),
        tuple(objects),
        parse_declared_size(root.findtext("size/width"), root.findtext("size/height")),
        is_derived=any(element.find("bndbox") is None for element in elements),
    )
    return [labels]


def _parse_xml(path: Path) -> Element:
    """Parse XML, converting tags to lower case and stripping their namespaces."""
    events = ElementTree.iterparse(io.BytesIO(read_bytes(path).lstrip()), ("start", "end"))
    depth = element_count = 0
    try:
        for event, element in events:
            if event == "end":
                depth -= 1
                element.tag = element.tag.rpartition("}")[2].lower()
                continue
            depth, element_count = depth + 1, element_count + 1
            if depth > MAX_DEPTH or element_count > MAX_ELEMENTS:
                limit = f"{MAX_DEPTH} levels or {MAX_ELEMENTS:,} elements"
                raise InputError(f"{path}: is over the limit of {limit}")
    except (ParseError, DefusedXmlException) as error:
        raise InputError(f"{path}: not valid XML in its encoding: {error}") from error
    except (ValueError, LookupError) as error:
        raise InputError(f"{path}: {error}; save it as UTF-8") from error
    root: Element = events.root
    return root


def _parse_box(element: Element, error_context: str) -> Box:
    if (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = _parse_numeric_tags(box, ["xmin", "ymin", "xmax", "ymax"], error_context)
        return validate_box(x1, y1, x2, y2, error_context)
    if (box := element.find("robndbox")) is not None:
        if box.find("cx") is None:
            return compute_enclosing_box(
                _parse_numeric_tags(box, _MAR20_CORNER_TAGS, error_context)
            )
        x, y, width, height, radians = _parse_numeric_tags(
            box, ["cx", "cy", "w", "h", "angle"], error_context
        )
        validate_box(0, 0, width, height, error_context)
        cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
        dx, dy = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
        return x - dx, y - dy, x + dx, y + dy
    points = [(point.text or "").split(",") for point in element.findall("points/point")]
    if not points:
        raise InputError(f"{error_context}: no <bndbox>, <robndbox> or <points>")
    if len(points) < 3 or any(len(point) != 2 for point in points):
        raise InputError(f"{error_context}: <points> must contain three or more <point>x,y</point>")
    if (unit := element.findtext("coordinate", "pixel").strip().lower()) not in ("pixel", ""):
        raise InputError(
            f"{error_context}: coordinates are in {unit!r}, and only 'pixel' is supported"
        )
    return compute_enclosing_box(
        parse_numbers((value for point in points for value in point), error_context)
    )


def _parse_numeric_tags(element: Element, tags: list[str], error_context: str) -> list[float]:
    return [parse_numbers([element.findtext(tag)], f"{error_context}: <{tag}>")[0] for tag in tags]

"""The kinds of file that commands write, and how each is recognised by its content."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ce_core.drawing import DRAWING_COMMENT
from ce_core.errors import InputError
from ce_core.formats.model_file import IMPORTED_ARCHITECTURE, Model
from ce_core.formats.patch_file import TAUGHT_PATCH_TYPE
from ce_core.formats.tensor_file import read_header

_HEAD_BYTES = 256
_COCO_PREFIX = b'{"info": {}, "images": [{"id": 1, "file_name": '
_COCO_KEYS = ["id", "image_id", "category_id", "bbox", "area", "iscrowd", "score"]
_GEOJSON_PREFIX = b'{"type": "FeatureCollection", "format_version": 1, "features": [\n'
_GEOJSON_KEYS = ["class", "score", "image", "pixels"]


@dataclass(frozen=True)
class OutputKind:
    description: str
    """A noun phrase with its article, for error messages."""
    suffixes: tuple[str, ...]
    """The supported extensions, in lower case."""
    predicate: Callable[[Path], bool]
    """Parses a file. It may raise on content of another kind."""

    def matches_file(self, path: Path) -> bool:
        try:
            return self.predicate(path)
        except (InputError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False


def _read_head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def _is_detections(path: Path) -> bool:
    """Require the exact layout that `ce detect` writes.

    Labels, another detector's results, a fused map and a file that an editor has rewritten all
    differ from it.
    """
    head = _read_head(path)
    if head.startswith(_COCO_PREFIX):
        annotations = json.loads(path.read_bytes())["annotations"]
        return all(list(annotation) == _COCO_KEYS for annotation in annotations)
    if head.startswith(_GEOJSON_PREFIX):
        features = json.loads(path.read_bytes())["features"]
        return all(list(feature["properties"]) == _GEOJSON_KEYS for feature in features)
    return False


def _is_onnx_export(path: Path) -> bool:
    import onnx  # An optional dependency, which only `ce export` needs.
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return False
    return {entry.key for entry in graph.metadata_props} >= {"classes", "identity"}


def _classify_header(header: dict[str, Any]) -> str:
    """Return the header's `kind`, with models and patches subdivided by what produced them."""
    kind, description = str(header["kind"]), header["description"]
    if description.get("pruned"):
        return "pruned"
    if description.get("patches"):
        return "patched"
    if kind == "detector" and description["spec"]["architecture"] == IMPORTED_ARCHITECTURE:
        return "imported"
    if kind == "patch" and description["remedy"] == TAUGHT_PATCH_TYPE:
        return "taught"
    return kind


def _create_tensor_kind(description: str, *categories: str) -> OutputKind:
    return OutputKind(
        description,
        (".safetensors",),
        lambda path: _classify_header(read_header(path)) in categories,
    )


def create_patched_model_kind(model: Model) -> OutputKind:
    """Return the kind under which `ce patch apply` and `ce patch revert` write `model`.

    It matches patched models with the same base, and an unpatched model only if that is identical
    to `model`.
    """

    def is_variant(path: Path) -> bool:
        existing = Model.load(path)
        return existing.base_id == model.base_id and bool(existing.patches or not model.patches)

    return OutputKind(f"a patched copy of model {model.base_id}", (".safetensors",), is_variant)


TRAINED_DETECTOR = _create_tensor_kind("a detector from `ce train`", "detector")
TRAINED_CLASSIFIER = _create_tensor_kind("a classifier from `ce train`", "classifier")
IMPORTED_MODEL = _create_tensor_kind("a model from `ce import`", "imported")
PRUNED_MODEL = _create_tensor_kind("a model from `ce prune`", "pruned")
TAUGHT_PATCH = _create_tensor_kind("a patch from `ce teach`", "taught")
PATCH = _create_tensor_kind("a patch", "patch", "taught")
POLICY = _create_tensor_kind("a policy", "policy")
ONNX_EXPORT = OutputKind("an ONNX model from `ce export`", (".onnx",), _is_onnx_export)
DETECTIONS = OutputKind("a result of `ce detect`", (".json", ".geojson"), _is_detections)
DRAWING = OutputKind(
    "a drawing from `ce detect`",
    (".jpg", ".jpeg"),
    lambda path: DRAWING_COMMENT in _read_head(path),
)
NODE_PARAMETERS = OutputKind(
    "a generated parameter file",
    (".yaml",),
    # `NodeSpec.write_parameters` quotes every key, and wraps long ones as explicit keys.
    lambda path: _read_head(path).startswith((b"'/**", b"? '/**")),
)
TRANSPORT_PROFILE = OutputKind(
    "a generated Fast DDS profile",
    (".xml",),
    lambda path: b'<participant profile_name="cloud_edge"' in path.read_bytes(),
)

"""Classifier files."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ce_core.formats.tensor_file import (
    Tensors,
    compute_digest,
    is_name_tuple,
    read_tensors,
    require_valid,
    translate_format_errors,
    write_tensors,
)

MAX_INPUT_SIZE = 4096


@dataclass(frozen=True)
class ClassifierSpec:
    architecture: str
    classes: tuple[str, ...]
    size: int
    """The side length in pixels to which every input image is resized."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ClassifierSpec:
        return cls(fields["architecture"], tuple(fields["classes"]), fields["size"])


@dataclass(frozen=True, eq=False)
class ClassifierModel:
    spec: ClassifierSpec
    tensors: Tensors
    """Float weights and int8 calibration. The tensor shapes determine the layer widths."""

    @cached_property
    def identity(self) -> str:
        return compute_digest(self.tensors, asdict(self.spec))

    @classmethod
    def load(cls, path: Path) -> ClassifierModel:
        description, tensors = read_tensors(path, "classifier")
        with translate_format_errors(path, "classifier"):
            spec = ClassifierSpec.from_json(description["spec"])
            require_valid(isinstance(spec.architecture, str), "architecture")
            require_valid(type(spec.size) is int and 0 < spec.size <= MAX_INPUT_SIZE, "size")
            output_shape = tensors["output.bias"].shape
            require_valid(
                is_name_tuple(spec.classes) and output_shape == (len(spec.classes),), "classes"
            )
        return cls(spec, tensors)

    def save(self, path: Path, *, pruned: bool = False) -> None:
        """`pruned` marks the file as a result of `ce prune`. It does not affect the identity."""
        description = {"spec": asdict(self.spec), **({"pruned": True} if pruned else {})}
        write_tensors(path, "classifier", description, self.tensors)

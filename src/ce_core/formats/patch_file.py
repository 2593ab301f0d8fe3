"""Patch files: a few tensors that modify one model, which is identified by its hash."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_core.formats.tensor_file import (
    Tensors,
    compute_digest,
    encode_tensors,
    is_name_tuple,
    read_tensors,
    require_valid,
    translate_format_errors,
)

TAUGHT_PATCH_TYPE = "taught"
STATISTICS_PATCH_TYPE = "statistics"
SENSOR_PATCH_TYPE = "sensor"
CLASS_PATCH_TYPE = "class"
AUTOMATIC_PATCH_TYPES = (STATISTICS_PATCH_TYPE, SENSOR_PATCH_TYPE, CLASS_PATCH_TYPE)
"""The patch types that the policy can request, in the order in which it tries them."""

CLASS_ROW_KEY = "row"
"""The name of a class patch's only tensor: the class's weights, followed by its bias."""
CLASS_SUPPRESSION_KEY = "rivals"
"""The name of a taught patch's tensor of suppression factors (0 to 1), one per base class."""
CORRECTION_KEYS = KERNEL_KEY, TONE_CURVE_KEY, COLOUR_MATRIX_KEY = (
    "correction.kernel",
    "correction.curve",
    "correction.levels",
)
"""The corrections that a statistics or sensor patch applies to the scaled image, in order: a square
convolution kernel, a tone curve of 256 values, and a 3x4 colour matrix."""

MAX_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Patch:
    patch_type: str
    base_id: str
    backbone_id: str
    """Hash of the layers that it was trained on top of."""
    tensors: Tensors
    """Except for the keys defined above, these replace the model's tensors of the same names."""
    class_name: str = ""
    """Set for class patches and taught patches only."""

    @cached_property
    def id(self) -> str:
        return compute_digest(self.tensors, self.get_description())

    @property
    def display_name(self) -> str:
        return f"{self.patch_type} {self.class_name}".strip()

    @property
    def weights(self) -> Tensors:
        """The tensors that go into the compiled network."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if name not in (CLASS_ROW_KEY, CLASS_SUPPRESSION_KEY, *CORRECTION_KEYS)
        }

    def get_description(self) -> dict[str, str]:
        return {
            "remedy": self.patch_type,
            "base": self.base_id,
            "trunk": self.backbone_id,
            "class": self.class_name,
        }

    @classmethod
    def from_parts(cls, description: dict[str, str], tensors: Tensors) -> Patch:
        patch_type, base_id, backbone_id, name = (
            description[key] for key in ("remedy", "base", "trunk", "class")
        )
        require_valid(is_name_tuple((patch_type, base_id, backbone_id, name)), "patch description")
        return cls(patch_type, base_id, backbone_id, tensors, name)

    @classmethod
    def load(cls, path: Path) -> Patch:
        parts = read_tensors(path, "patch")
        with translate_format_errors(path, "patch"):
            return cls.from_parts(*parts)

    @classmethod
    def decode(cls, data: bytes) -> Patch:
        if len(data) > MAX_BYTES:
            raise InputError(f"patch size {len(data):,} is over the limit of {MAX_BYTES:,} bytes")
        with tempfile.NamedTemporaryFile() as file:  # safetensors reads metadata from files only
            file.write(data)
            file.flush()
            try:
                return cls.load(Path(file.name))
            except InputError as error:
                raise InputError(str(error).removeprefix(f"{file.name}: ")) from error

    def encode(self) -> bytes:
        return encode_tensors("patch", self.get_description(), self.tensors)

    def save(self, path: Path) -> None:
        write_atomically(path, self.encode())

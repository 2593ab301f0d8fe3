"""Model files. A model's identity is its base hash plus its ordered patches."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.errors import InputError
from ce_core.formats.patch_file import (
    CLASS_PATCH_TYPE,
    CLASS_ROW_KEY,
    CLASS_SUPPRESSION_KEY,
    CORRECTION_KEYS,
    KERNEL_KEY,
    SENSOR_PATCH_TYPE,
    STATISTICS_PATCH_TYPE,
    TAUGHT_PATCH_TYPE,
    Patch,
)
from ce_core.formats.tensor_file import (
    Tensors,
    compute_digest,
    is_name_tuple,
    read_tensors,
    require_valid,
    translate_format_errors,
    write_tensors,
)

CLASS_WEIGHTS_KEY = "rows"
"""Tensor name of the (1 + classes, features + 1) classifier: background first, biases last."""
IMPORTED_ARCHITECTURE = "torchvision"
"""The architecture of a model from `ce import`."""
BOX_WEIGHTS_KEY = "box_rows"
"""Tensor name of an imported model's (classes, 4, features + 1) per-class box regressors."""
_PATCH_LEVELS = {
    TAUGHT_PATCH_TYPE: 0,
    STATISTICS_PATCH_TYPE: 1,
    SENSOR_PATCH_TYPE: 1,
    CLASS_PATCH_TYPE: 2,
}
_MAX_KERNEL_SIZE = 31
_MAX_SPEC_VALUE = 10**7  # Far above any real size in pixels, scale or count.


@dataclass(frozen=True)
class ModelSpec:
    """The hyperparameters needed, besides the tensors, to rebuild and run a detector."""

    architecture: str
    stages: int
    """How many of the backbone's four stages the network uses."""
    classes: tuple[str, ...]
    scale: float
    """Network pixels per image pixel."""
    anchors: tuple[float, ...]
    """Sides of the square anchors, in network pixels."""
    largest: float
    """Longest side of an object that must fit in one tile, in network pixels."""
    gsd: float = 0.0
    """The ground sample distance in metres per pixel at which `scale` applies; 0 if unknown."""
    sides: tuple[int, ...] = ()
    """Imported models only: the target length of an image's short side, and the maximum length of
    its long side."""
    most: int = 0
    """Imported models only: the maximum number of detections per tile."""
    stride: int = 0
    """The feature map's stride in network pixels; 0 selects the architecture's default."""

    def compute_scale(self, gsd: float) -> float:
        """Return the input scale that gives objects their training size at `gsd`; 0 if unknown."""
        return self.scale * gsd / self.gsd if self.gsd else 0.0

    @property
    def is_imported(self) -> bool:
        return self.architecture == IMPORTED_ARCHITECTURE

    def require_trainable(self) -> None:
        if self.is_imported:
            raise InputError("an imported model supports class patches, and no other training")

    def to_json(self) -> dict[str, Any]:
        """Omit unset fields, so that adding a field does not change existing models' identities."""
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ModelSpec:
        sequences: dict[str, Any] = {
            name: tuple(value) for name, value in fields.items() if isinstance(value, list)
        }
        return cls(**(fields | sequences))

    def check_tensors(self, tensors: Tensors) -> None:
        """Validate the spec and `tensors` without coercion, since the identity hashes raw
        values."""

        def are_in_range(*numbers: float, integer: bool = False) -> bool:
            allowed_types = (int,) if integer else (int, float)
            return all(
                type(number) in allowed_types and 0 <= number <= _MAX_SPEC_VALUE
                for number in numbers
            )

        require_valid(isinstance(self.architecture, str), "architecture")
        require_valid(are_in_range(self.stages, integer=True) and 2 <= self.stages <= 4, "stages")
        require_valid(
            are_in_range(self.stride, integer=True) and self.stride in (0, 4, 8), "stride"
        )
        require_valid(is_name_tuple(self.classes), "classes")
        require_valid(
            are_in_range(self.scale, self.largest, self.gsd) and self.scale, "scale or size"
        )
        require_valid(self.anchors and are_in_range(*self.anchors), "anchors")
        require_valid(
            isinstance(self.sides, tuple) and len(self.sides) == 2 * self.is_imported, "sides"
        )
        require_valid(
            are_in_range(*self.sides, self.most, integer=True) and all(self.sides), "sides or count"
        )
        class_weights, count = tensors[CLASS_WEIGHTS_KEY], len(self.classes)
        require_valid(
            class_weights.ndim == 2
            and len(class_weights) == 1 + count
            and class_weights.dtype.kind == "f",
            CLASS_WEIGHTS_KEY,
        )
        if self.is_imported:
            require_valid(
                tensors[BOX_WEIGHTS_KEY].shape == (count, 4, class_weights.shape[1]),
                BOX_WEIGHTS_KEY,
            )


@dataclass(frozen=True, eq=False)
class Model:
    """A base model and the patches on top of it. Patching returns a new `Model`.

    Patches are ordered in three levels: taught classes, then one statistics or sensor patch, then
    the class patches that were fitted to the resulting features.
    """

    spec: ModelSpec
    tensors: Tensors
    """Float weights and int8 calibration of the base model. Patches never modify them."""
    base_id: str
    base_backbone_id: str
    """Hash of the base model, excluding its classifier weights."""
    patches: tuple[Patch, ...] = ()

    @classmethod
    def create(cls, spec: ModelSpec, tensors: Tensors) -> Model:
        layers = {name: tensor for name, tensor in tensors.items() if name != CLASS_WEIGHTS_KEY}
        backbone_id = compute_digest(layers, [spec.architecture, spec.stages, spec.anchors])
        class_weights = {CLASS_WEIGHTS_KEY: tensors[CLASS_WEIGHTS_KEY]}
        base_id = compute_digest(class_weights, [backbone_id, spec.to_json()])
        return cls(spec, tensors, base_id, backbone_id)

    @classmethod
    def load(cls, path: Path) -> Model:
        description, tensors = read_tensors(path, "detector")
        with translate_format_errors(path, "detector"):
            patches = []
            for index, patch_description in enumerate(description["patches"]):
                prefix = f"patches.{index}."
                names = [name for name in tensors if name.startswith(prefix)]
                patch_tensors = {name.removeprefix(prefix): tensors.pop(name) for name in names}
                patches.append(Patch.from_parts(patch_description, patch_tensors))
            spec = ModelSpec.from_json(description["spec"])
            spec.check_tensors(tensors)
            base = cls.create(spec, tensors)
            base.with_patches(patches)  # Raises if a patch is incompatible.
        return replace(base, patches=tuple(patches))

    def save(self, path: Path, *, pruned: bool = False) -> None:
        """`pruned` marks the file as a result of `ce prune`. It does not affect the identity."""
        tensors = dict(self.tensors)
        for index, patch in enumerate(self.patches):
            tensors |= {f"patches.{index}.{name}": tensor for name, tensor in patch.tensors.items()}
        description = {
            "spec": self.spec.to_json(),
            "patches": [patch.get_description() for patch in self.patches],
        }
        write_tensors(path, "detector", description | ({"pruned": True} if pruned else {}), tensors)

    def get_patches(self, *patch_types: str) -> list[Patch]:
        return [patch for patch in self.patches if patch.patch_type in patch_types]

    @cached_property
    def identity(self) -> str:
        if not self.patches:
            return self.base_id
        return f"{self.base_id}+{compute_digest({}, [patch.id for patch in self.patches])}"

    @cached_property
    def backbone_id(self) -> str:
        """Hash of everything that determines the RoI features. Class patches refer to it."""
        ids = [patch.id for patch in self.get_patches(STATISTICS_PATCH_TYPE, SENSOR_PATCH_TYPE)]
        return compute_digest({}, [self.base_backbone_id, ids]) if ids else self.base_backbone_id

    @cached_property
    def graph_id(self) -> str:
        """Hash of the weights that are compiled. It is the cache key of compiled networks."""
        weight_digests = [compute_digest(patch.weights) for patch in self.patches if patch.weights]
        return (
            compute_digest({}, [self.base_backbone_id, weight_digests])
            if weight_digests
            else self.base_backbone_id
        )

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The base model's classes, followed by the taught classes."""
        taught = (patch.class_name for patch in self.get_patches(TAUGHT_PATCH_TYPE))
        return tuple(dict.fromkeys([*self.spec.classes, *taught]))

    @cached_property
    def image_correction(self) -> Tensors:
        """The preprocessing tensors that are applied to an image before the network."""
        return {
            name: tensor
            for patch in self.patches
            for name, tensor in patch.tensors.items()
            if name in CORRECTION_KEYS
        }

    @cached_property
    def weights(self) -> Tensors:
        """The base model's tensors, with any statistics or sensor patch applied."""
        backbone_patches = self.get_patches(STATISTICS_PATCH_TYPE, SENSOR_PATCH_TYPE)
        return {**self.tensors, **backbone_patches[0].weights} if backbone_patches else self.tensors

    @cached_property
    def class_weights(self) -> np.ndarray:
        """The classifier matrix, with the class patches applied."""
        class_weights = self.tensors[CLASS_WEIGHTS_KEY].copy()
        for patch in self.get_patches(CLASS_PATCH_TYPE):
            class_weights[1 + self.spec.classes.index(patch.class_name)] = patch.tensors[
                CLASS_ROW_KEY
            ]
        return class_weights

    def with_patch(self, patch: Patch) -> Model:
        """Apply `patch`, replacing any of the same level and class, and drop stale class
        patches."""
        self._check_patch(patch)
        slot = _PATCH_LEVELS[patch.patch_type], patch.class_name
        retained = [
            other
            for other in self.patches
            if (_PATCH_LEVELS[other.patch_type], other.class_name) != slot
        ]
        return self._stack_patches([*retained, patch])

    def with_patches(self, patches: Iterable[Patch]) -> Model:
        return reduce(Model.with_patch, patches, self)

    def without_patches(self, patch_ids: Collection[str]) -> Model:
        """Remove these patches, and any class patches that were fitted on top of them."""
        return self._stack_patches([patch for patch in self.patches if patch.id not in patch_ids])

    def keep_taught_patches(self) -> Model:
        """Remove all patches except the taught classes."""
        return replace(self, patches=tuple(self.get_patches(TAUGHT_PATCH_TYPE)))

    def _stack_patches(self, patches: list[Patch]) -> Model:
        patches.sort(key=lambda patch: _PATCH_LEVELS[patch.patch_type])
        backbone_id = replace(self, patches=tuple(patches)).backbone_id
        compatible = (
            patch
            for patch in patches
            if patch.patch_type != CLASS_PATCH_TYPE or patch.backbone_id == backbone_id
        )
        return replace(self, patches=tuple(compatible))

    def _check_patch(self, patch: Patch) -> None:
        if patch.base_id != self.base_id:
            raise InputError(f"the patch fits model {patch.base_id}, not model {self.base_id}")
        if patch.patch_type not in _PATCH_LEVELS:
            raise InputError(f"patch type {patch.patch_type!r} needs a newer cloud_edge")
        if patch.backbone_id != (
            self.backbone_id if patch.patch_type == CLASS_PATCH_TYPE else self.base_backbone_id
        ):
            raise InputError(
                f"the patch fits backbone {patch.backbone_id}, not backbone {self.backbone_id}: a "
                "class patch requires the statistics or sensor patch that it was trained on"
            )
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        row_count, width = shapes.pop(CLASS_WEIGHTS_KEY)
        if patch.patch_type == CLASS_PATCH_TYPE:
            shapes = {CLASS_ROW_KEY: (width,)}
            is_complete = CLASS_ROW_KEY in patch.tensors and patch.class_name in self.spec.classes
        elif patch.patch_type == TAUGHT_PATCH_TYPE:
            shapes[CLASS_WEIGHTS_KEY] = (
                row_count + (patch.class_name not in self.spec.classes),
                width,
            )
            shapes[CLASS_SUPPRESSION_KEY] = (row_count - 1,)
            required_keys = {CLASS_WEIGHTS_KEY, CLASS_SUPPRESSION_KEY}
            is_complete = required_keys <= patch.tensors.keys() and bool(patch.class_name)
        else:
            kernel_size = (
                min(len(np.atleast_1d(patch.tensors.get(KERNEL_KEY, ()))), _MAX_KERNEL_SIZE) | 1
            )
            shapes |= zip(
                CORRECTION_KEYS, [(kernel_size, kernel_size), (256,), (3, 4)], strict=True
            )
            is_complete = not patch.class_name
        for name, tensor in patch.tensors.items():
            if shapes.get(name) != tensor.shape or tensor.dtype.kind != "f":
                raise InputError(f"the patch's tensor {name!r} does not fit the model")
            if not np.isfinite(tensor).all():
                raise InputError(f"the patch's tensor {name!r} is not finite")
        if not is_complete:
            raise InputError(
                f"incomplete {patch.patch_type} patch: a tensor is missing, or "
                f"class={patch.class_name!r} is invalid for this model"
            )

"""Converts a torchvision Faster R-CNN checkpoint to a `Model`."""

import argparse
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ce_core.errors import InputError
from ce_core.formats.model_file import (
    BOX_WEIGHTS_KEY,
    CLASS_WEIGHTS_KEY,
    IMPORTED_ARCHITECTURE,
    Model,
    ModelSpec,
)
from ce_core.formats.tensor_file import is_tensor_file
from ce_detector.network.torchvision_rcnn import (
    IMAGENET_STD,
    PIXEL_GAIN,
    PYRAMID_LEVEL_COUNT,
    PyramidRCNN,
)
from ce_detector.tiling import resize_to_limits
from ce_models.training.calibration import measure_activation_limits

_STEM_WEIGHT_NAME = "backbone.body.conv1.weight"
_BOX_CODER_WEIGHTS = (10, 10, 5, 5)
_UNUSED_TENSOR_PATTERN = re.compile(r"num_batches_tracked$|^roi_heads\.(mask|keypoint)_")
_NATIVE_BATCH_NORM_EPS = 1e-5
_MAX_NESTING_DEPTH = 3
_SUPPORTED_ARCHITECTURE = "a torchvision Faster R-CNN on a ResNet with an FPN"

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class ImportSettings:
    """Constructor arguments of the torchvision network, which a checkpoint does not store."""

    classes: tuple[str, ...] = ()
    """The names of labels 1, 2 and so on. If empty, the label numbers are used as names."""
    size_limits: tuple[int, int] = (800, 1333)
    anchor_sizes: tuple[float, ...] = (32, 64, 128, 256, 512)
    aspect_ratios: tuple[float, ...] = (0.5, 1, 2)
    max_detections: int = 100
    batch_norm_eps: float = 1e-5


def import_model(
    path: Path, settings: ImportSettings, calibration_images: Iterable[np.ndarray]
) -> Model:
    """Convert the checkpoint at `path`. `calibration_images` determine the int8 ranges."""
    state = read_state_dict(path)
    shape_error = InputError(f"{path}: its tensor shapes do not match {_SUPPORTED_ARCHITECTURE}")
    try:
        tensors = _StateDictConverter(state, settings.batch_norm_eps).tensors
    except KeyError as error:
        raise InputError(
            f"{path}: lacks {error.args[0]}, so it is not {_SUPPORTED_ARCHITECTURE}"
        ) from error
    except RuntimeError as error:
        raise shape_error from error
    if unexpected_names := [name for name in state if not _UNUSED_TENSOR_PATTERN.search(name)]:
        raise InputError(
            f"{path}: has the unexpected tensor {unexpected_names[0]}, "
            f"so it is not {_SUPPORTED_ARCHITECTURE}"
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path}: some of its weights are not finite")
    class_count, anchor_count = len(tensors[CLASS_WEIGHTS_KEY]) - 1, len(tensors["objectness.bias"])
    classes = settings.classes or tuple(map(str, range(1, class_count + 1)))
    if len(classes) != class_count:
        raise InputError(
            f"{path}: has {class_count} classes besides the background, not {len(classes)}"
        )
    name_counts = Counter(classes)  # the COCO class list contains "N/A" ten times
    classes = tuple(
        f"{name} {label}" if name_counts[name] > 1 else name
        for label, name in enumerate(classes, 1)
    )
    if (
        len(settings.anchor_sizes) != PYRAMID_LEVEL_COUNT
        or len(settings.aspect_ratios) != anchor_count
    ):
        raise InputError(
            f"{path}: needs {PYRAMID_LEVEL_COUNT} anchor sizes and {anchor_count} aspect ratios, "
            f"not {len(settings.anchor_sizes)} and {len(settings.aspect_ratios)}"
        )
    unit_anchors = torch.tensor(settings.aspect_ratios, dtype=torch.float32)[
        :, None
    ] ** torch.tensor([-0.5, 0.5])
    tensors["anchors"] = (
        2 * (torch.tensor(settings.anchor_sizes)[:, None, None] * unit_anchors / 2).round()
    )

    arrays = {name: tensor.float().contiguous().numpy() for name, tensor in tensors.items()}
    network = PyramidRCNN.from_tensors(arrays)
    try:
        measure_activation_limits(
            network,
            network,
            (
                torch.tensor(resize_to_limits(image, settings.size_limits)[None])
                for image in calibration_images
            ),
        )
    except RuntimeError as error:
        raise shape_error from error
    arrays |= {
        name: tensor.numpy()
        for name, tensor in network.state_dict().items()
        if name.endswith(".limit")
    }
    size_limits, max_object_size = settings.size_limits, float(settings.anchor_sizes[-1])
    spec = ModelSpec(
        IMPORTED_ARCHITECTURE,
        4,
        classes,
        1.0,
        settings.anchor_sizes,
        max_object_size,
        0.0,
        size_limits,
        settings.max_detections,
    )
    return Model.create(spec, arrays)


def read_state_dict(path: Path) -> StateDict:
    """Read the network's tensors, which a training script may have nested or prefixed."""
    path.stat()
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            is_safetensors = is_tensor_file(path)
            checkpoint = (
                load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            )
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path}: is not a complete PyTorch checkpoint of tensors") from error
        raise InputError(
            f"{path}: contains pickled objects, and loading them could run code; "
            "save `model.state_dict()` instead"
        ) from error
    except (SafetensorError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"{path}: is not a complete PyTorch checkpoint") from error
    tensors, entries = StateDict(), {"": checkpoint}
    for _ in range(_MAX_NESTING_DEPTH):
        mappings = {
            prefix: entry for prefix, entry in entries.items() if isinstance(entry, Mapping)
        }
        entries = {
            f"{prefix}{key}.": value
            for prefix, entry in mappings.items()
            for key, value in entry.items()
        }
        tensors |= {
            name[:-1]: entry for name, entry in entries.items() if isinstance(entry, Tensor)
        }
    prefixes = [
        name.removesuffix(_STEM_WEIGHT_NAME) for name in tensors if name.endswith(_STEM_WEIGHT_NAME)
    ]
    if len(prefixes) > 1:
        names = " and ".join(prefix.rstrip(".") for prefix in prefixes)
        raise InputError(f"{path}: contains several networks ({names}); save the one to import")
    if not prefixes:
        raise InputError(f"{path}: is not {_SUPPORTED_ARCHITECTURE}")
    network_names = (name for name in tensors if name.startswith(prefixes[0]))
    return {
        name.removeprefix(prefixes[0]): tensors[name].detach().double() for name in network_names
    }


class _StateDictConverter:
    """Moves tensors from `state_dict` to `self.tensors`, under the names of `PyramidRCNN`.

    Each BatchNorm is folded into its convolution.
    """

    def __init__(self, state_dict: StateDict, eps: float) -> None:
        self._state_dict, self._eps, self.tensors = state_dict, eps, StateDict()
        self._convert_conv_unit("resnet.stem", "backbone.body.conv1", "backbone.body.bn1")
        gains = 1 / (255 * PIXEL_GAIN * torch.tensor(IMAGENET_STD))
        self.tensors["resnet.stem.conv.weight"] *= gains[:, None, None]
        for stage in range(4):
            for source_name in self._find_layer_names(rf"backbone\.body\.layer{stage + 1}\.\d+"):
                self._convert_block(
                    f"resnet.stages.{stage}.{source_name.rpartition('.')[2]}", source_name
                )
            self._convert_conv_unit(f"laterals.{stage}", f"backbone.fpn.inner_blocks.{stage}")
            self._convert_conv_unit(f"blends.{stage}", f"backbone.fpn.layer_blocks.{stage}")
        for index, source_name in enumerate(self._find_layer_names(r"rpn\.head\.conv(\.\d+)?")):
            self._convert_conv_unit(f"hidden.{index}", source_name)
        self._move_layer("objectness", "rpn.head.cls_logits")
        self._move_layer("deltas", "rpn.head.bbox_pred")
        self._convert_roi_head()

    def _convert_roi_head(self) -> None:
        layer_names = self._find_layer_names(r"roi_heads\.box_head\.\w+")
        dense_names = [name for name in layer_names if f"{name}.weight" in self._state_dict]
        for index, source_name in enumerate(
            name for name in layer_names if name not in dense_names
        ):
            self._convert_conv_unit(f"convolutions.{index}", source_name)
        for index, source_name in enumerate(dense_names):
            self._move_layer(f"dense.{index}.linear", source_name)
            self.tensors[f"dense.{index}.limit"] = torch.zeros(())
        self.tensors["samples.limit"] = torch.zeros(())
        class_weights, box_weights = (
            torch.column_stack(
                self._pop_tensors(f"roi_heads.box_predictor.{name}", "weight", "bias")
            )
            for name in ("cls_score", "bbox_pred")
        )
        self.tensors[CLASS_WEIGHTS_KEY] = class_weights
        self.tensors[BOX_WEIGHTS_KEY] = (
            box_weights.unflatten(0, (-1, 4))[1:] / torch.tensor(_BOX_CODER_WEIGHTS)[:, None]
        )

    def _convert_block(self, target_name: str, source_name: str) -> None:
        depth = len(self._find_layer_names(rf"{re.escape(source_name)}\.conv\d"))
        for number, unit in enumerate(
            [*(f"body.{index}" for index in range(depth - 1)), "last"], 1
        ):
            self._convert_conv_unit(
                f"{target_name}.{unit}", f"{source_name}.conv{number}", f"{source_name}.bn{number}"
            )
        if f"{source_name}.downsample.0.weight" in self._state_dict:
            self._convert_conv_unit(f"{target_name}.shortcut", f"{source_name}.downsample")

    def _convert_conv_unit(self, target_name: str, conv_name: str, norm_name: str = "") -> None:
        if f"{conv_name}.0.weight" in self._state_dict:
            conv_name, norm_name = (
                f"{conv_name}.0",
                f"{conv_name}.1" * (f"{conv_name}.1.weight" in self._state_dict),
            )
        weight = self._state_dict.pop(f"{conv_name}.weight")
        bias = self._state_dict.pop(f"{conv_name}.bias", torch.zeros(len(weight)))
        if norm_name:
            gain, offset, mean, variance = self._pop_tensors(
                norm_name, "weight", "bias", "running_mean", "running_var"
            )
            gain = gain / (variance + self._eps).sqrt()
            weight, bias = weight * gain[:, None, None, None], offset + gain * (bias - mean)
        ones = torch.ones(len(weight))
        unit_tensors = {"conv.weight": weight, "limit": torch.zeros(()), "norm.bias": bias}
        unit_tensors |= {"norm.weight": ones, "norm.running_var": ones - _NATIVE_BATCH_NORM_EPS}
        unit_tensors |= {"norm.running_mean": 0 * ones, "norm.num_batches_tracked": torch.zeros(())}
        self.tensors |= {f"{target_name}.{name}": tensor for name, tensor in unit_tensors.items()}

    def _move_layer(self, target_name: str, source_name: str) -> None:
        for name in ("weight", "bias"):
            self.tensors[f"{target_name}.{name}"] = self._state_dict.pop(f"{source_name}.{name}")

    def _pop_tensors(self, layer_name: str, *names: str) -> list[Tensor]:
        return [self._state_dict.pop(f"{layer_name}.{name}") for name in names]

    def _find_layer_names(self, pattern: str) -> list[str]:
        names = {match[0] for name in self._state_dict if (match := re.match(pattern, name))}
        return sorted(names, key=lambda name: (len(name), name))

"""Exports a `Detector`, with its pre-processing and post-processing, as one ONNX graph.

The graph runs without this package.
"""

import json
import logging
import warnings
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import (
    COLOUR_MATRIX_KEY,
    KERNEL_KEY,
    TAUGHT_PATCH_TYPE,
    TONE_CURVE_KEY,
)
from ce_detector import tiling
from ce_detector.backends import create_backend
from ce_detector.box_coding import to_centres_and_sizes
from ce_detector.detector import DEFAULT_MIN_SCORE
from ce_detector.network.proposals import clip_box_tensor

_OPSET = 18
_OUTPUT_NAMES = ["boxes", "scores", "labels"]
_EXAMPLE_SHAPE = (600, 800, 3)


def export_onnx(model: Model, scale: float | None) -> bytes:
    """Return the serialised ONNX model. `scale` overrides the model's input scale."""
    for patch in model.get_patches(TAUGHT_PATCH_TYPE):
        raise InputError(f"ONNX export does not support the taught class {patch.class_name}")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # deprecations inside torch and torchvision
        exported = torch.onnx.export(
            _StandaloneDetector(model, scale).eval(),
            (torch.zeros(_EXAMPLE_SHAPE, dtype=torch.uint8),),
            input_names=["image"],
            output_names=_OUTPUT_NAMES,
            dynamic_shapes=({0: "height", 1: "width"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert exported is not None
    graph = exported.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local file paths
    for output in graph.outputs:
        assert output.shape is not None
        output.shape = type(output.shape)(["objects", *output.shape[1:]])
    exported.model.metadata_props.update(classes=json.dumps(model.classes), identity=model.identity)
    return bytes(exported.model_proto.SerializeToString())


class _StandaloneDetector(nn.Module):
    """Runs only under `torch.export`, where the image sides are symbolic integers."""

    def __init__(self, model: Model, scale: float | None) -> None:
        super().__init__()
        self._model, self._backend = model, create_backend(model)
        self.network = self._backend.build_network()
        self._scale = scale or model.spec.scale
        self._size_limits = () if scale else model.spec.sides

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels = self._resize_and_correct(image)
        image_size, input_size = _get_image_size(image), _get_image_size(pixels[0, 0])
        boxes, features = self.network(
            self._backend.prepare_input_tensor(pixels).permute(0, 2, 3, 1)
        )
        boxes = _clip_to_image(boxes, input_size)
        is_valid = to_centres_and_sizes(boxes)[1].amin(1) > self._backend.degenerate_box_side
        indices = is_valid.nonzero()[:, 0]
        to_image_scale = (image_size / input_size).float().repeat(2)
        boxes = _clip_to_image(boxes[indices] * to_image_scale, image_size)
        boxes, scores, labels = self._backend.decode_output_tensors(
            boxes, features[indices], image_size.float()
        )
        indices = (scores >= DEFAULT_MIN_SCORE).nonzero()[:, 0]
        return boxes[indices], scores[indices], labels[indices]

    def _resize_and_correct(self, image: Tensor) -> Tensor:
        """Convert an (H, W, 3) uint8 image to (1, 3, H', W') float32 at the network's scale."""
        pixels, sides = image.permute(2, 0, 1)[None].float(), image.shape[:2]
        if self._size_limits:
            short_limit, long_limit = self._size_limits
            short_side, long_side = torch.sym_min(*sides), torch.sym_max(*sides)
            limited_sides = (
                torch.sym_min(side * short_limit // short_side, side * long_limit // long_side)
                for side in sides
            )
            shape = [torch.sym_max(side, 1) for side in limited_sides]
            return _resize_bilinear(self._apply_correction(pixels), shape)
        resize = _resize_bilinear if self._scale >= tiling.MIN_BILINEAR_SCALE else _resize_by_area
        shape = [torch.sym_max(_scale_side(side, self._scale), 1) for side in sides]
        return self._apply_correction(resize(pixels, shape).round())

    def _apply_correction(self, pixels: Tensor) -> Tensor:
        correction = {
            name: torch.tensor(array).float()
            for name, array in self._model.image_correction.items()
        }
        if KERNEL_KEY in correction:
            padded = functional.pad(
                pixels, [len(self._model.image_correction[KERNEL_KEY]) // 2] * 4, "reflect"
            )
            pixels = _round_to_uint8_range(
                functional.conv2d(padded, correction[KERNEL_KEY].repeat(3, 1, 1, 1), groups=3)
            )
        if TONE_CURVE_KEY in correction:
            pixels = _round_to_uint8_range(correction[TONE_CURVE_KEY])[pixels.long()]
        if COLOUR_MATRIX_KEY in correction:
            colour_matrix = correction[COLOUR_MATRIX_KEY]
            pixels = _round_to_uint8_range(
                functional.conv2d(pixels, colour_matrix[:, :3, None, None], colour_matrix[:, 3])
            )
        return pixels


def _get_image_size(image: Tensor) -> Tensor:
    """Return the width and height of an (H, W, ...) tensor, as float64."""
    return torch.stack([torch.full((), image.shape[axis]) for axis in (1, 0)]).double()


def _scale_side(side: int, scale: float) -> int:
    """`round(side * scale)` with ties to even. ONNX export has no rounding of symbolic floats."""
    numerator, denominator = Fraction(scale).limit_denominator(10_000).as_integer_ratio()
    doubled, divisor = 2 * side * numerator, 4 * denominator
    return (doubled + denominator) // divisor + (doubled + 3 * denominator - 1) // divisor


def _clip_to_image(boxes: Tensor, image_size: Tensor) -> Tensor:
    return clip_box_tensor(boxes, *image_size.float().unbind())


def _round_to_uint8_range(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255)


def _resize_bilinear(pixels: Tensor, shape: list[Any]) -> Tensor:
    return functional.interpolate(pixels, shape, mode="bilinear")


def _resize_by_area(pixels: Tensor, shape: list[Any]) -> Tensor:
    """Area interpolation: for each axis, differences of the cumulative sum at the output pixel
    edges."""
    for length in shape[::-1]:
        step = torch.full((), pixels.shape[3]).double() / length
        edges = torch.arange(length + 1) * step
        indices = edges.floor().long().clamp(max=pixels.shape[3] - 1)
        fractions = (edges - indices - 1).float()
        sums = pixels.cumsum(3).index_select(3, indices) + fractions * pixels.index_select(
            3, indices
        )
        pixels = ((sums[..., 1:] - sums[..., :-1]) / step.float()).transpose(2, 3)
    return pixels

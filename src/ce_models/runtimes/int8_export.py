"""Converts the torch network and its stored calibration to an int8 OpenVINO graph.

A custom torch operator marks each tensor that is quantised. `torch.export` keeps it as one node,
and a conversion extension turns that node into OpenVINO's FakeQuantize.
"""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ce_core.files import write_atomically
from ce_models.layers import ConvUnit, DenseUnit, list_calibrated_layers, list_conv_units
from ce_models.runtimes import Program
from ce_models.runtimes.engine import openvino

# Seven bits: x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights overflow.
_MAX_WEIGHT_LEVEL = 63
_LEVEL_COUNT = 256
_EXAMPLE_SIZE = {1: 256, 2: 320}
"""The example input size for each dynamic axis. The sizes differ, so that `torch.export` does not
assume that they are equal."""


@torch.library.custom_op("cloud_edge::fake_quantize", mutates_args=())
def _fake_quantize(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Round `values` to 256 equidistant levels from `low` to `high`, which broadcast."""
    step = (high - low) / (_LEVEL_COUNT - 1)
    return ((values.clamp(low, high) - low) / step).round() * step + low


_fake_quantize.register_fake(lambda values, low, high: torch.empty_like(values))


def _convert_fake_quantize(node: Any) -> Any:
    values, low, high = map(node.get_input, range(3))
    return openvino.opset13.fake_quantize(values, low, high, low, high, _LEVEL_COUNT).outputs()


class _Quantizer(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, step: Tensor, *, signed: bool) -> None:
        super().__init__()
        self.register_buffer("low", step * (-128 if signed else 0))
        self.register_buffer("high", step * (127 if signed else 255))

    def forward(self, values: Tensor) -> Tensor:
        return _fake_quantize(values, self.low, self.high)


def _insert_quantizers(network: nn.Module) -> None:
    """Activations are quantised per tensor, and weights per output channel."""
    for layer in list_calibrated_layers(network):
        step = layer.limit.clamp(min=1e-6) / (255 if layer.has_relu else 127)
        layer.quantizer = _Quantizer(step, signed=not layer.has_relu)
        if isinstance(layer, ConvUnit | DenseUnit):
            weight_layer = layer.conv if isinstance(layer, ConvUnit) else layer.linear
            max_magnitudes = weight_layer.weight.abs().amax(
                tuple(range(1, weight_layer.weight.dim())), keepdim=True
            )
            quantizer = _Quantizer(max_magnitudes.clamp(min=1e-12) / _MAX_WEIGHT_LEVEL, signed=True)
            parametrize.register_parametrization(weight_layer, "weight", quantizer)
    stem = list_conv_units(network)[0]
    stem.conv = nn.Sequential(_Quantizer(torch.ones(()), signed=True), stem.conv)  # type: ignore[assignment]


def export_int8(program: Program, graph_path: Path) -> None:
    """Write the weights (.bin), and then the graph (.xml) to `graph_path`."""
    network = program.build_network()
    _insert_quantizers(network)
    dynamic_axes = [axis for axis, size in enumerate(program.input_shape) if size < 0]
    shape = [
        _EXAMPLE_SIZE[axis] if size < 0 else size for axis, size in enumerate(program.input_shape)
    ]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torchvision's NMS
        exported = torch.export.export(
            network,
            (torch.from_numpy(np.zeros(shape, program.input_dtype)),),
            dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO),),
        )
    extension = openvino.frontend.ConversionExtension(
        "cloud_edge.fake_quantize.default", _convert_fake_quantize
    )
    converted = openvino.convert_model(
        exported, input=list(program.input_shape), extension=extension
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, graph_path.name)
        try:
            openvino.save_model(converted, temporary_path, compress_to_fp16=False)
        except RuntimeError as error:  # OpenVINO reports a full disk only as a generic RuntimeError
            raise OSError(
                f"{temporary_directory}: cannot write the compiled model; is the disk full?"
            ) from error
        for suffix in (".bin", ".xml"):
            write_atomically(
                graph_path.with_suffix(suffix), temporary_path.with_suffix(suffix).read_bytes()
            )

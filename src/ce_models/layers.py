"""Convolution units and residual blocks that store their int8 calibration."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

BATCH_NORM_TYPES = nn.BatchNorm1d | nn.BatchNorm2d


class BackboneHeadNetwork(nn.Module, ABC):
    """A network whose backbone processes a batch, and whose heads process one image at a time."""

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return self.forward_heads(self.forward_backbone(image), image)

    @abstractmethod
    def forward_backbone(self, images: Tensor) -> list[Tensor]:
        """Map (B, H, W, 3) RGB images to feature maps."""

    @abstractmethod
    def forward_heads(self, levels: list[Tensor], image: Tensor) -> tuple[Tensor, ...]: ...


class CalibratedLayer(nn.Module):
    """An optional ReLU, after which a compiled network quantises to int8.

    `limit` is the calibrated maximum magnitude of the output. It is a buffer, so it is saved with
    the weights.
    """

    limit: Tensor

    def __init__(self, *, relu: bool) -> None:
        super().__init__()
        self.quantizer: nn.Module = nn.Identity()
        self.has_relu = relu
        self.register_buffer("limit", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.quantizer(x.relu_() if self.has_relu else x)


class DenseUnit(CalibratedLayer):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(relu=True)
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.linear(x))


class ConvUnit(CalibratedLayer):
    """Convolution, BatchNorm, an optional residual addition and an optional ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        relu: bool = True,
        groups: int = 1,
    ) -> None:
        super().__init__(relu=relu)
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, 1, groups, bias=False
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(self.conv(x))
        if residual is not None:
            x += residual
        return super().forward(x)

    def fold_batch_norm(self) -> None:
        """Merge BatchNorm into the convolution. The unit must be in evaluation mode."""
        assert isinstance(self.norm, nn.BatchNorm2d)
        self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class SeparableConvUnit(ConvUnit):
    """A depthwise convolution, and then a 1x1 unit."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, 1)
        self.depthwise = ConvUnit(
            in_channels, in_channels, kernel_size, relu=False, groups=in_channels
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().forward(self.depthwise(x), residual)


class ResidualBlock(nn.Module):
    """A ResNet block: two 3x3 units, or the three units of a bottleneck."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, *, is_bottleneck: bool
    ) -> None:
        super().__init__()
        if is_bottleneck:
            width = out_channels // 4
            self.body = nn.Sequential(
                ConvUnit(in_channels, width, 1), ConvUnit(width, width, 3, stride)
            )
            self.last = ConvUnit(width, out_channels, 1)
        else:
            self.body = nn.Sequential(ConvUnit(in_channels, out_channels, 3, stride))
            self.last = ConvUnit(out_channels, out_channels, 3)
        needs_projection = stride != 1 or in_channels != out_channels
        self.shortcut = (
            ConvUnit(in_channels, out_channels, 1, stride, relu=False)
            if needs_projection
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.body(x), self.shortcut(x))


def list_conv_units(module: nn.Module) -> list[ConvUnit]:
    return [unit for unit in module.modules() if isinstance(unit, ConvUnit)]


def list_calibrated_layers(module: nn.Module) -> list[CalibratedLayer]:
    return [layer for layer in module.modules() if isinstance(layer, CalibratedLayer)]


def fold_batch_norms[M: nn.Module](module: M) -> M:
    for unit in list_conv_units(module):
        unit.fold_batch_norm()
    return module

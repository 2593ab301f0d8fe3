"""MobileNetV4-Conv-Small (arXiv:2404.10518), without its final 960-channel convolution."""

from torch import Tensor, nn

from ce_models.backbone import Backbone
from ce_models.layers import ConvUnit

# For each block of a stage: the kernel size of the depthwise convolution before the expansion, that
# of the one after it (0 where there is none), and the expansion ratio.
_STRIDE_16_BLOCKS = ((5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4))
_STRIDE_32_BLOCKS = ((3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4))


class InvertedBottleneck(nn.Module):
    """The universal inverted bottleneck block. Its units have the same names as in timm."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, block_config: tuple[int, int, int]
    ) -> None:
        super().__init__()
        start_kernel, middle_kernel, expansion = block_config
        width = in_channels * expansion
        self.body = nn.Sequential()
        if start_kernel:
            self.body.dw_start = ConvUnit(
                in_channels, in_channels, start_kernel, relu=False, groups=in_channels
            )
        self.body.pw_exp = ConvUnit(in_channels, width, 1)
        if middle_kernel:
            self.body.dw_mid = ConvUnit(width, width, middle_kernel, stride, groups=width)
        self.pw_proj = ConvUnit(width, out_channels, 1, relu=False)
        self.is_residual = stride == 1

    def forward(self, x: Tensor) -> Tensor:
        return self.pw_proj(self.body(x), x if self.is_residual else None)


def _build_stage(
    in_channels: int, out_channels: int, block_configs: tuple[tuple[int, int, int], ...]
) -> nn.Module:
    return nn.Sequential(
        InvertedBottleneck(in_channels, out_channels, 2, block_configs[0]),
        *(
            InvertedBottleneck(out_channels, out_channels, 1, config)
            for config in block_configs[1:]
        ),
    )


class MobileNetV4(Backbone):
    hub_name = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
    channel_counts = (32, 64, 96, 128)

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvUnit(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(ConvUnit(32, 32, 3, 2), ConvUnit(32, 32, 1)),
                nn.Sequential(ConvUnit(32, 96, 3, 2), ConvUnit(96, 64, 1)),
                _build_stage(64, 96, _STRIDE_16_BLOCKS),
                _build_stage(96, 128, _STRIDE_32_BLOCKS),
            ]
        )

    def list_pretrained_units(self) -> list[tuple[ConvUnit, str, str]]:
        units = [(self.stem, "conv_stem", "bn1")]
        for name, unit in self.stages.named_modules(prefix="blocks"):
            if isinstance(unit, ConvUnit):
                prefix = name.replace(".body", "")
                is_in_bottleneck = name.rpartition(".")[2].startswith(("dw_", "pw_"))
                norm_name = "bn" if is_in_bottleneck else "bn1"
                units.append((unit, f"{prefix}.conv", f"{prefix}.{norm_name}"))
        return units

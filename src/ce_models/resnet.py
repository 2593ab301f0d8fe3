"""ResNet-18 and ResNet-50."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from ce_models.backbone import Backbone
from ce_models.layers import ConvUnit, ResidualBlock


@dataclass(frozen=True)
class ResNetConfig:
    hub_name: str
    block_counts: tuple[int, ...]
    channel_counts: tuple[int, ...]
    is_bottleneck: bool


RESNET18 = ResNetConfig("timm/resnet18.tv_in1k", (2, 2, 2, 2), (64, 128, 256, 512), False)
RESNET50 = ResNetConfig("timm/resnet50.tv_in1k", (3, 4, 6, 3), (256, 512, 1024, 2048), True)


class ResNet(Backbone):
    def __init__(self, config: ResNetConfig, stage_count: int) -> None:
        super().__init__()
        self.hub_name, self.channel_counts = config.hub_name, config.channel_counts[:stage_count]
        self.stem = ConvUnit(3, 64, 7, 2)
        self.stages = nn.ModuleList()
        in_channels = 64
        for stage_index in range(stage_count):
            blocks = []
            for block_index in range(config.block_counts[stage_index]):
                stride = 2 if stage_index and not block_index else 1
                out_channels = config.channel_counts[stage_index]
                blocks.append(
                    ResidualBlock(
                        in_channels, out_channels, stride, is_bottleneck=config.is_bottleneck
                    )
                )
                in_channels = out_channels
            self.stages.append(nn.Sequential(*blocks))

    def forward_stem(self, pixels: Tensor) -> Tensor:
        return self.stages[0](functional.max_pool2d(self.stem(pixels), 3, 2, 1))

    def list_pretrained_units(self) -> list[tuple[ConvUnit, str, str]]:
        units = [(self.stem, "conv1", "bn1")]
        for stage_index, stage in enumerate(self.stages, 1):
            for block_index, block in enumerate(stage.children()):
                assert isinstance(block, ResidualBlock)
                prefix = f"layer{stage_index}.{block_index}"
                for number, unit in enumerate([*block.body, block.last], 1):
                    assert isinstance(unit, ConvUnit)
                    units.append((unit, f"{prefix}.conv{number}", f"{prefix}.bn{number}"))
                if isinstance(block.shortcut, ConvUnit):
                    prefix += ".downsample"
                    units.append((block.shortcut, f"{prefix}.0", f"{prefix}.1"))
        return units

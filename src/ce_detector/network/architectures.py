"""The detector architectures. Each maps pixels to one feature map, and RoIs to feature vectors."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from ce_core.errors import InputError
from ce_core.formats.model_file import ModelSpec
from ce_models.backbone import Backbone
from ce_models.layers import ConvUnit, SeparableConvUnit
from ce_models.mobilenet import MobileNetV4
from ce_models.resnet import RESNET18, RESNET50, ResNet


class Architecture(nn.Module, ABC):
    backbone_name = "resnet"
    """The attribute that holds the backbone. It is part of the tensor names in model files."""
    unit_type: type[ConvUnit] = ConvUnit
    """The layer type of the 3x3 convolutions in the neck and the proposal network."""
    stride: int
    channel_count: int
    """Channels of the feature map."""
    rpn_channel_count: int
    roi_grid_size: int
    """Samples along each side of a RoI."""
    roi_context_scale: float
    """The side of a RoI divided by the side of its proposal."""
    feature_count: int
    """Features of each RoI: the input size of the final classification layer."""

    @property
    def backbone(self) -> Backbone:
        backbone = self.get_submodule(self.backbone_name)
        assert isinstance(backbone, Backbone)
        return backbone

    def forward_stem(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 images to the first stage's output. These layers are frozen."""
        return self.backbone.forward_stem((images.float() - 128).permute(0, 3, 1, 2))

    def compute_feature_map(self, stem_features: Tensor) -> Tensor:
        """Map the first stage's output to a (B, channels, H / stride, W / stride) feature map."""
        return self.forward_neck(self.extract_levels(stem_features))

    @abstractmethod
    def extract_levels(self, stem_features: Tensor) -> list[Tensor]:
        """Run the remaining backbone stages, and return the neck's input feature maps."""

    @abstractmethod
    def forward_neck(self, levels: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def embed_rois(self, rois: Tensor, sizes: Tensor) -> Tensor:
        """Map (N, channels, grid, grid) RoIs and their (N, 2) sizes in pixels to (N, features)."""


class FeaturePyramid(Architecture):
    """A feature pyramid summed into its finest level, and a two-layer RoI head."""

    roi_context_scale, feature_count = 1.25, 256

    def __init__(self, backbone: Backbone, stride: int) -> None:
        super().__init__()
        self.add_module(self.backbone_name, backbone)
        self.stride, self._first_stage_index = stride, (4, 8).index(stride)
        channel_counts = backbone.channel_counts[self._first_stage_index :]
        self.laterals = nn.ModuleList(
            ConvUnit(channel_count, self.channel_count, 1, relu=False)
            for channel_count in channel_counts
        )
        self.blend = self.unit_type(self.channel_count, self.channel_count, 3)
        self.appearance = nn.Linear(
            self.channel_count * self.roi_grid_size**2, self.feature_count, bias=False
        )
        # Object size separates classes with a similar appearance.
        self.size = nn.Linear(2, self.feature_count, bias=False)
        # BatchNorm centres each feature over the RoIs. With LayerNorm, classification converges
        # much more slowly.
        self.hidden = nn.Sequential(
            nn.BatchNorm1d(self.feature_count),
            nn.ReLU(),
            nn.Linear(self.feature_count, self.feature_count, bias=False),
            nn.BatchNorm1d(self.feature_count),
            nn.ReLU(),
        )

    def extract_levels(self, stem_features: Tensor) -> list[Tensor]:
        return self.backbone.extract_feature_maps(stem_features)[self._first_stage_index :]

    def forward_neck(self, levels: list[Tensor]) -> Tensor:
        x = self.laterals[-1](levels[-1])
        for lateral, level in list(zip(self.laterals, levels, strict=True))[-2::-1]:
            x = lateral(level, functional.interpolate(x, scale_factor=2.0))
        return self.blend(x)

    def embed_rois(self, rois: Tensor, sizes: Tensor) -> Tensor:
        return self.hidden(self.appearance(rois.flatten(1)) + self.size(torch.log(sizes / 48)))


class MobileArchitecture(FeaturePyramid):
    """MobileNetV4, with depthwise separable convolutions in the neck."""

    backbone_name, unit_type = "mobilenet", SeparableConvUnit
    channel_count, rpn_channel_count, roi_grid_size = 64, 32, 5


class FastArchitecture(FeaturePyramid):
    """ResNet-18."""

    channel_count, rpn_channel_count, roi_grid_size = 96, 64, 7


class PaperArchitecture(Architecture):
    """ResNet-50, whose last stage is the RoI head."""

    stride, channel_count, rpn_channel_count = 16, 1024, 512
    roi_grid_size, roi_context_scale, feature_count = 14, 1.0, 2048

    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNet(RESNET50, 4)

    def extract_levels(self, stem_features: Tensor) -> list[Tensor]:
        return [self.resnet.stages[2](self.resnet.stages[1](stem_features))]

    def forward_neck(self, levels: list[Tensor]) -> Tensor:
        return levels[0]

    def embed_rois(self, rois: Tensor, sizes: Tensor) -> Tensor:
        return self.resnet.stages[3](rois).mean((2, 3))


def build_architecture(spec: ModelSpec) -> Architecture:
    match spec.architecture:
        case "mobile":
            return MobileArchitecture(MobileNetV4(), spec.stride or 8)
        case "fast":
            return FastArchitecture(ResNet(RESNET18, spec.stages), 8)
        case "paper":
            return PaperArchitecture()
    raise InputError(f"architecture={spec.architecture!r} is not one of mobile, fast, paper")

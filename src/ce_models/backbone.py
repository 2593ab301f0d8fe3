"""The interface of a convolutional backbone that starts from ImageNet weights."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from ce_models.layers import ConvUnit

_IMAGENET_PIXEL_STD = 57.6  # on the scale from 0 to 255


class Backbone(nn.Module, ABC):
    """A stem, and up to four stages with output strides 4, 8, 16 and 32.

    The stem takes pixel values minus 128, which fit int8.
    """

    hub_name: str
    """The Hugging Face repository of the ImageNet weights."""
    stem: ConvUnit
    stages: nn.ModuleList
    channel_counts: tuple[int, ...]
    """Output channels of each stage, before pruning."""

    def forward_stem(self, pixels: Tensor) -> Tensor:
        """Map (B, 3, H, W) pixels to the output of the first stage, at stride 4."""
        return self.stages[0](self.stem(pixels))

    def get_frozen_layers(self) -> nn.ModuleList:
        """The layers of `forward_stem`, which detector training does not update."""
        return nn.ModuleList([self.stem, self.stages[0]])

    def extract_feature_maps(self, features: Tensor) -> list[Tensor]:
        """Return the output of every stage. `features` is the output of the first."""
        feature_maps = [features]
        for stage in list(self.stages)[1:]:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps

    @torch.no_grad()
    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        """The BatchNorm statistics must be estimated afterwards, since the input scale differs.

        Raises `ValueError` if `weights` belong to another network.
        """
        for unit, conv_name, norm_name in self.list_pretrained_units():
            names = {"conv.weight": f"{conv_name}.weight"}
            for key in ("weight", "bias", "running_mean", "running_var"):
                names[f"norm.{key}"] = f"{norm_name}.{key}"
            state = unit.state_dict()
            for key, name in names.items():
                if name not in weights or weights[name].shape != state[key].shape:
                    raise ValueError(f"no tensor {name!r} of shape {tuple(state[key].shape)}")
                state[key].copy_(weights[name])
        self.stem.conv.weight /= _IMAGENET_PIXEL_STD

    @abstractmethod
    def list_pretrained_units(self) -> list[tuple[ConvUnit, str, str]]:
        """List each unit with the names of its convolution and BatchNorm in the ImageNet file."""

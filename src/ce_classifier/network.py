"""The two classifier architectures."""

from torch import Tensor, nn

from ce_core.errors import InputError
from ce_core.formats.classifier_file import ClassifierSpec
from ce_models.layers import ConvUnit
from ce_models.resnet import RESNET18, ResNet

ARCHITECTURES = ("resnet18", "alexnet")


class ClassifierNetwork(nn.Module):
    """Maps (B, size, size, 3) RGB uint8 to (B, classes) logits, in a 1-tuple as runtimes expect."""

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.compute_logits((images.float() - 128).permute(0, 3, 1, 2)).float(),)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError


class ResNet18(ClassifierNetwork):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.resnet = ResNet(RESNET18, 4)
        self.output = nn.Linear(RESNET18.channel_counts[-1], class_count)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        feature_maps = self.resnet.extract_feature_maps(self.resnet.forward_stem(pixels))
        return self.output(feature_maps[-1].mean((2, 3)))


class AlexNet(ClassifierNetwork):
    """AlexNet's 1,152 filters, with BatchNorm, global pooling and a narrower head, so that it
    trains from scratch in minutes and at any input size."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(ConvUnit(3, 64, 11, 4), nn.MaxPool2d(3, 2, 1)),
            *(ConvUnit(64, 192, 5), nn.MaxPool2d(3, 2, 1)),
            *(ConvUnit(192, 384, 3), ConvUnit(384, 256, 3), ConvUnit(256, 256, 3)),
        )
        self.hidden = nn.Sequential(
            *(nn.Linear(256, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU()),
            *(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU()),
        )
        self.output = nn.Linear(512, class_count)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        return self.output(self.hidden(self.convolutions(pixels).mean((2, 3))))


def build_classifier_network(spec: ClassifierSpec) -> ClassifierNetwork:
    if spec.architecture not in ARCHITECTURES:
        raise InputError(
            f"a classifier's architecture must be {' or '.join(ARCHITECTURES)}, "
            f"not {spec.architecture!r}"
        )
    return (ResNet18 if spec.architecture == "resnet18" else AlexNet)(len(spec.classes))

"""Small torchvision Faster R-CNNs with random weights, and helpers to compare detections."""

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

RESIZE_LIMITS = (160, 224)


def make_small_network(image, *, is_v2=False, aspect_ratio_count=3, **options):
    """The network has three classes. `is_v2` selects the layers of `fasterrcnn_resnet50_fpn_v2`."""
    torch.manual_seed(0)
    block, norm = (Bottleneck, nn.BatchNorm2d) if is_v2 else (BasicBlock, None)
    layers = {f"layer{index + 1}": str(index) for index in range(4)}
    channel_counts = [64 * block.expansion * 2**index for index in range(4)]
    backbone = BackboneWithFPN(
        ResNet(block, [1, 2, 1, 1]), layers, channel_counts, 16, norm_layer=norm
    )
    head = FastRCNNConvFCHead((16, 7, 7), [16, 16], [32], norm) if is_v2 else TwoMLPHead(784, 32)
    network = FasterRCNN(
        backbone,
        rpn_head=RPNHead(16, aspect_ratio_count, conv_depth=1 + is_v2),
        box_head=head,
        box_predictor=FastRCNNPredictor(32, 4),
        min_size=RESIZE_LIMITS[0],
        max_size=RESIZE_LIMITS[1],
        **options,
    ).eval()
    for parameter in network.rpn.parameters():
        nn.init.normal_(parameter, std=0.05)
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1.0
        nn.init.uniform_(layer.weight, 0.5, 1.5)
        nn.init.normal_(layer.bias, std=0.2)
    run_torchvision_network(network, image)
    return network.eval()


@torch.no_grad()
def run_torchvision_network(network, image):
    """Return boxes, scores and zero-based labels."""
    outputs = network([torch.tensor(image).permute(2, 0, 1) / 255])[0]
    return outputs["boxes"].numpy(), outputs["scores"].numpy(), outputs["labels"].numpy() - 1


def assert_same_detections(
    detections, boxes, scores, labels, *, box_tolerance=0.02, score_tolerance=1e-4
):
    """Ignores the order, because detections with nearly equal scores may be swapped."""
    assert len(detections) == len(boxes) > 0
    distances = np.abs(detections.boxes[:, None] - boxes).max(2) + 1e6 * (
        detections.labels[:, None] != labels
    )
    assert distances.min(1).max() < box_tolerance
    assert np.abs(detections.scores - scores[distances.argmin(1)]).max() < score_tolerance

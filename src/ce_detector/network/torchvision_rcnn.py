"""torchvision's ResNet-FPN Faster R-CNN, up to the RoI features, on layers that compile to int8.

Every constant here is torchvision's default, since the two must give the same detections.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import nms, roi_align

from ce_core.formats.tensor_file import Tensors
from ce_detector.box_coding import (
    TORCHVISION_LOG_SCALE_BOUNDS,
    apply_box_deltas,
    to_centres_and_sizes,
)
from ce_detector.network.proposals import clip_box_tensor, unravel_cells
from ce_models.layers import BackboneHeadNetwork, CalibratedLayer, ConvUnit, DenseUnit
from ce_models.resnet import ResNet, ResNetConfig
from ce_models.weights import load_frozen_weights

PYRAMID_LEVEL_COUNT = 5
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXEL_GAIN = 127 / (255 * (1 - min(IMAGENET_MEAN)))
"""Scales a mean-subtracted pixel value into the int8 range."""
_MAX_PROPOSALS, _MAX_IOU, _MIN_SIDE = 1000, 0.7, 1e-3
_ROI_GRID_SIZE, _ROI_SAMPLING_RATIO = 7, 2
# A RoI with at least this side is sampled from the next coarser pyramid level.
_LEVEL_SIZE_THRESHOLDS = (112.0, 224.0, 448.0)


class PyramidRCNN(BackboneHeadNetwork):
    anchors: Tensor
    """(levels, anchors, 2) widths and heights."""
    mean: Tensor

    def __init__(self, tensors: Tensors) -> None:
        """Infer the layer counts from the names in `tensors`.

        Channel counts are placeholders until `load_frozen_weights` sets them.
        """
        super().__init__()

        def count_layers(prefix: str) -> int:
            return len(
                {match[1] for name in tensors if (match := re.match(rf"{prefix}\.(\d+)", name))}
            )

        is_bottleneck = count_layers("resnet.stages.0.0.body") == 2
        block_counts = tuple(count_layers(f"resnet.stages.{stage}") for stage in range(4))
        # The first stage of a bottleneck ResNet widens its input, and so has a shortcut.
        self.resnet = ResNet(
            ResNetConfig("", block_counts, (64 - 60 * is_bottleneck, 4, 4, 4), is_bottleneck), 4
        )
        self.laterals = nn.ModuleList(ConvUnit(1, 1, 1, relu=False) for _ in block_counts)
        self.blends = nn.ModuleList(ConvUnit(1, 1, 3, relu=False) for _ in block_counts)
        self.hidden = nn.Sequential(*(ConvUnit(1, 1, 3) for _ in range(count_layers("hidden"))))
        self.objectness, self.deltas = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)
        self.samples = CalibratedLayer(relu=False)
        self.convolutions = nn.Sequential(
            *(ConvUnit(1, 1, 3) for _ in range(count_layers("convolutions")))
        )
        self.dense = nn.Sequential(*(DenseUnit(1, 1) for _ in range(count_layers("dense"))))
        self.register_buffer("anchors", torch.zeros(0))
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> PyramidRCNN:
        return load_frozen_weights(cls(tensors), tensors)

    def forward_backbone(self, images: Tensor) -> list[Tensor]:
        """`images` are float32, of any size."""
        height, width = images.shape[1:3]
        pixels = ((images - self.mean) * PIXEL_GAIN).permute(0, 3, 1, 2)
        padding = (0, (width + 31) // 32 * 32 - width, 0, (height + 31) // 32 * 32 - height)
        return self._compute_pyramid(functional.pad(pixels, padding))

    def forward_heads(self, levels: list[Tensor], image: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4) proposals and (N, features)."""
        coarsest = levels[-1][:, :, ::2, ::2]
        level_proposals = [
            self._compute_proposals(index, level, levels[0], image)
            for index, level in enumerate([*levels, coarsest])
        ]
        boxes, scores = (torch.cat(tensors) for tensors in zip(*level_proposals, strict=True))
        proposals, samples = self._sample_rois(levels, boxes[_select_top_indices(scores)])
        return proposals, self.dense(self.convolutions(samples).flatten(1))

    def _compute_pyramid(self, pixels: Tensor) -> list[Tensor]:
        stages = self.resnet.extract_feature_maps(self.resnet.forward_stem(pixels))
        levels, upsampled = [], None
        for lateral, blend, stage_output in list(
            zip(self.laterals, self.blends, stages, strict=True)
        )[::-1]:
            merged = lateral(stage_output, upsampled)
            levels.append(blend(merged))
            upsampled = functional.interpolate(merged, scale_factor=2.0)
        return levels[::-1]

    def _compute_proposals(
        self, level_index: int, features: Tensor, finest_level: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden, anchor_count = self.hidden(features), self.anchors.shape[1]
        logits = self.objectness(hidden).float().permute(0, 2, 3, 1).flatten()
        deltas = self.deltas(hidden).float().permute(0, 2, 3, 1).reshape(-1, 4)
        indices = _select_top_indices(logits)
        height, width = features.shape[2:]
        x, y = unravel_cells(indices // anchor_count, width)
        x, y = x * (4 * finest_level.shape[3] // width), y * (4 * finest_level.shape[2] // height)
        anchors = torch.stack([x, y], 1).float(), self.anchors[level_index][indices % anchor_count]
        boxes = clip_box_tensor(
            apply_box_deltas(*anchors, deltas[indices], TORCHVISION_LOG_SCALE_BOUNDS),
            image.shape[2],
            image.shape[1],
        )
        is_valid = to_centres_and_sizes(boxes)[1].amin(1) >= _MIN_SIDE
        boxes, scores = boxes[is_valid], logits[indices[is_valid]]
        nms_indices = nms(boxes, scores.sigmoid(), _MAX_IOU)
        return boxes[nms_indices], scores[nms_indices]

    def _sample_rois(self, levels: list[Tensor], proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proposals sorted by pyramid level, and their (N, channels, 7, 7) samples."""
        sizes = to_centres_and_sizes(proposals)[1]
        sides = (sizes[:, 0] * sizes[:, 1]).sqrt()
        level_indices = torch.stack([(sides >= side).int() for side in _LEVEL_SIZE_THRESHOLDS]).sum(
            0
        )
        groups = [proposals[level_indices == index] for index in range(len(levels))]
        samples = [
            roi_align(
                level,
                functional.pad(boxes, (1, 0)),
                _ROI_GRID_SIZE,
                0.25 / 2**index,
                _ROI_SAMPLING_RATIO,
            )
            for index, (level, boxes) in enumerate(zip(levels, groups, strict=True))
        ]
        return torch.cat(groups), self.samples(torch.cat(samples))


def _select_top_indices(scores: Tensor) -> Tensor:
    """Return the indices of the `_MAX_PROPOSALS` highest `scores`.

    `scores` are padded, because `topk` in a compiled graph needs that many even on a tiny image.
    """
    top_scores = functional.pad(scores, (0, _MAX_PROPOSALS), value=-torch.inf).topk(_MAX_PROPOSALS)
    return top_scores.indices[top_scores.values > -torch.inf]

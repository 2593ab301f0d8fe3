"""The region proposal network (RPN)."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from ce_detector.box_coding import apply_box_deltas
from ce_models.layers import ConvUnit

MIN_OBJECTNESS = 0.05
"""Proposals are selected by score, not by count, so that a crowded image loses none."""
# A degraded view scores everything low, and patch training needs its top proposals.
_MIN_CANDIDATES = 320
MAX_IOU = 0.6


def clip_box_tensor(boxes: Tensor, width: Any, height: Any) -> Tensor:
    """`width` and `height` are numbers or, under `torch.export`, tensors."""
    boxes = boxes.clamp(min=0)
    xs, ys = boxes[:, ::2].clamp(max=width), boxes[:, 1::2].clamp(max=height)
    return torch.stack([xs, ys], 2).flatten(1)


def unravel_cells(cells: Tensor, column_count: int) -> tuple[Tensor, Tensor]:
    """Convert row-major cell indices to column and row indices."""
    rows = cells // column_count
    # ONNX export does not support `%` by a symbolic integer.
    return cells - rows * column_count, rows


class ProposalNetwork(nn.Module):
    anchors: Tensor

    def __init__(self, hidden: ConvUnit, stride: int, anchors: tuple[float, ...]) -> None:
        super().__init__()
        self.stride = stride
        self.hidden = hidden
        self.output = nn.Conv2d(hidden.conv.out_channels, 5 * len(anchors), 1)
        self.register_buffer("anchors", torch.tensor(anchors), persistent=False)
        with torch.no_grad():
            self.output.weight.normal_(std=0.01)
            assert self.output.bias is not None
            self.output.bias.zero_()[::5] = -4.0  # nearly every cell is background

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(B, cells, anchors) objectness logits, and (B, cells, anchors, 4) box deltas."""
        output = self.output(self.hidden(features)).float().permute(0, 2, 3, 1)
        output = output.reshape(features.shape[0], -1, len(self.anchors), 5)
        return output[..., 0], output[..., 1:]

    def decode_boxes(self, deltas: Tensor, index: Tensor, column_count: int) -> Tensor:
        """Decode (..., 4) boxes. `index` locates `deltas` in a flattened (rows, columns, anchors)
        grid."""
        cells = torch.stack(unravel_cells(index // len(self.anchors), column_count), -1)
        centres = (cells.float() + 0.5) * self.stride
        return apply_box_deltas(centres, self.anchors[index % len(self.anchors)][..., None], deltas)

    def select_proposals(
        self, logits: Tensor, deltas: Tensor, column_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return one image's (N, 4) proposals and (N,) objectness scores.

        Only the anchors above the score threshold are decoded.
        """
        scores = logits.flatten().sigmoid()
        threshold = scores.topk(_MIN_CANDIDATES).values[-1].clamp(max=MIN_OBJECTNESS)
        # On a blank frame all cells have the same score. The factor 1.001 excludes them all.
        passing_indices = (scores > threshold * 1.001).nonzero()[:, 0]
        indices = torch.cat([scores.argmax()[None], passing_indices])
        boxes = self.decode_boxes(deltas.reshape(-1, 4)[indices], indices, column_count)
        nms_indices = nms(boxes, scores[indices], MAX_IOU)
        return boxes[nms_indices], scores[indices][nms_indices]

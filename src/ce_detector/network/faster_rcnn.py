"""Composes the backbone, the RPN and the RoI head, and converts them to and from a model file."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from ce_core.formats.model_file import Model, ModelSpec
from ce_core.formats.tensor_file import Tensors
from ce_detector.box_coding import apply_box_deltas, to_centres_and_sizes
from ce_detector.network.architectures import build_architecture
from ce_detector.network.proposals import ProposalNetwork
from ce_models.weights import export_weights, load_frozen_weights

_DELTA_SCALE = 0.2  # box deltas are small; this keeps the raw outputs near unit magnitude


class FasterRCNN(nn.Module):
    """`rows` holds the final classification layer: one weight row for each class.

    It is trained here but applied outside `forward`, so that a class patch can replace a row
    without recompiling the network.
    """

    roi_sample_offsets: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        spec.require_trainable()
        self.spec = spec
        self.body = body = build_architecture(spec)
        hidden = body.unit_type(body.channel_count, body.rpn_channel_count, 3)
        self.rpn = ProposalNetwork(hidden, body.stride, spec.anchors)
        self.refine = nn.Linear(body.feature_count, 4)
        nn.init.normal_(self.refine.weight, std=0.001)
        nn.init.zeros_(self.refine.bias)
        self.rows = nn.Parameter(torch.randn(1 + len(spec.classes), body.feature_count + 1) * 0.02)
        bin_centres = (
            (torch.arange(body.roi_grid_size) + 0.5) / body.roi_grid_size - 0.5
        ) * body.roi_context_scale
        offsets = torch.stack(torch.meshgrid(bin_centres, bin_centres, indexing="xy"), -1).flatten(
            0, 1
        )
        self.register_buffer("roi_sample_offsets", offsets, persistent=False)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Map one image's `body.extract_levels` to (N, 4) boxes, (N, features), (N,) objectness."""
        feature_map = self.body.forward_neck(levels)
        logits, deltas = self.rpn(feature_map)
        proposals, objectness = self.rpn.select_proposals(logits, deltas, feature_map.shape[3])
        rois = self.sample_rois(feature_map, proposals[None])[0]
        return *self.forward_roi_head(rois, proposals), objectness

    def sample_rois(self, feature_maps: Tensor, proposals: Tensor) -> Tensor:
        """RoIAlign with one sample per bin: (B, N, 4) proposals to (B, N, channels, grid, grid)."""
        centres, sizes = to_centres_and_sizes(proposals[:, :, None])
        points = (centres + self.roi_sample_offsets * sizes) * (2 / self.body.stride)
        height, width = feature_maps.shape[2:]
        grid = torch.stack([points[..., 0] / width, points[..., 1] / height], -1) - 1
        samples = functional.grid_sample(feature_maps.float(), grid, align_corners=False)
        return samples.transpose(1, 2).unflatten(
            3, (self.body.roi_grid_size, self.body.roi_grid_size)
        )

    def forward_roi_head(self, rois: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        centres, sizes = to_centres_and_sizes(proposals)
        features = self.body.embed_rois(rois, sizes)
        boxes = apply_box_deltas(centres, sizes, self.refine(features).float() * _DELTA_SCALE)
        return boxes, features.float()

    def compute_logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.rows[:, :-1], self.rows[:, -1])

    def is_in_backbone(self, tensor_name: str) -> bool:
        return tensor_name.startswith(f"body.{self.body.backbone_name}.")

    @classmethod
    def from_tensors(cls, spec: ModelSpec, tensors: Tensors) -> FasterRCNN:
        return load_frozen_weights(cls(spec), tensors)

    def to_model(self) -> Model:
        return Model.create(self.spec, export_weights(self))

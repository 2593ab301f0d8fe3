"""The backend for models from `ce import`: as in torchvision, a box for each class of each RoI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ce_core.detections import Detections
from ce_core.formats.model_file import BOX_WEIGHTS_KEY
from ce_core.formats.patch_file import CLASS_PATCH_TYPE
from ce_core.geometry.boxes import clip_boxes, compute_nms_indices, compute_sizes
from ce_detector.backends.base import (
    DUPLICATE_IOU,
    Backend,
    NetworkOutputs,
    apply_linear_layer,
    apply_linear_layer_tensor,
    apply_nms,
    compute_class_scores,
    compute_class_scores_tensor,
)
from ce_detector.box_coding import (
    TORCHVISION_LOG_SCALE_BOUNDS,
    apply_box_deltas,
    to_centres_and_sizes,
)
from ce_detector.tiling import TILE_CORE_SIZE, Tile, plan_tiles

if TYPE_CHECKING:
    from torch import Tensor, nn

_MIN_SCORE, _MAX_IOU, _MIN_SIDE = 0.05, 0.5, 1e-2  # torchvision's defaults


class TorchvisionBackend(Backend):
    supported_patch_types = frozenset({CLASS_PATCH_TYPE})
    input_dtype = "float32"
    degenerate_box_side = 0

    def build_network(self) -> nn.Module:
        from ce_detector.network.torchvision_rcnn import PyramidRCNN
        from ce_models.layers import fold_batch_norms

        return fold_batch_norms(PyramidRCNN.from_tensors(self.model.weights))

    def plan_tiles(self, width: int, height: int, size_limits: tuple[int, ...]) -> list[Tile]:
        """The tile size is fixed, because the feature pyramid uses much memory for each pixel."""
        core_size = max(size_limits, default=TILE_CORE_SIZE)
        return plan_tiles(width, height, self.model.spec.largest, core_size)

    def prepare_input(self, tile: Tile, image: np.ndarray) -> np.ndarray:
        """The network pads its own input, because it clips proposals to the unpadded size."""
        return tile.crop_image(image).astype(np.float32)

    def prepare_input_tensor(self, pixels: Tensor) -> Tensor:
        return pixels

    def decode_outputs(self, outputs: NetworkOutputs, class_weights: np.ndarray) -> Detections:
        """Each detection has a non-zero score for exactly one class."""
        scores = compute_class_scores(outputs.features, class_weights)
        roi_indices, labels = np.nonzero(scores > _MIN_SCORE)
        deltas = np.empty((len(roi_indices), 4), np.float32)
        for label in np.unique(labels):
            has_label = labels == label
            deltas[has_label] = apply_linear_layer(
                outputs.features[roi_indices[has_label]], self.model.tensors[BOX_WEIGHTS_KEY][label]
            )
        boxes = clip_boxes(_regress_boxes(outputs.boxes[roi_indices], deltas), *outputs.image_size)
        one_hot_labels = np.arange(scores.shape[1]) == labels[:, None]
        detections = Detections(
            boxes, scores[roi_indices] * one_hot_labels, self.model.spec.classes
        )
        detections = detections[compute_sizes(boxes).min(1) >= _MIN_SIDE]
        offset_boxes = _offset_by_class(
            detections.boxes, detections.labels, max(outputs.image_size)
        )
        indices = compute_nms_indices(offset_boxes, detections.scores, _MAX_IOU)
        return detections[indices[: outputs.max_detections]]

    def decode_output_tensors(
        self, boxes: Tensor, features: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from torchvision.ops import nms

        from ce_detector.network.proposals import clip_box_tensor

        class_count, box_weights = len(self.model.classes), self.model.tensors[BOX_WEIGHTS_KEY]
        scores = compute_class_scores_tensor(features, self.model.class_weights).flatten()
        deltas = apply_linear_layer_tensor(features, np.concatenate(box_weights)).reshape(-1, 4)
        indices = (scores > _MIN_SCORE).nonzero()[:, 0]
        boxes = _regress_boxes(boxes[indices // class_count], deltas[indices])
        boxes = clip_box_tensor(boxes, *image_size.unbind())
        is_valid = to_centres_and_sizes(boxes)[1].amin(1) >= _MIN_SIDE
        boxes, indices = boxes[is_valid], indices[is_valid]
        scores, labels = scores[indices], indices % class_count
        offset_boxes = _offset_by_class(boxes, labels, image_size.max())
        order = nms(offset_boxes, scores, _MAX_IOU)[: self.model.spec.most]
        return boxes[order], scores[order], labels[order]

    def suppress_duplicates(self, detections: Detections) -> Detections:
        """Per-class NMS can leave one object under several classes."""
        return apply_nms(detections, DUPLICATE_IOU)


def _regress_boxes[Array: Any](proposals: Array, deltas: Array) -> Array:
    return apply_box_deltas(*to_centres_and_sizes(proposals), deltas, TORCHVISION_LOG_SCALE_BOUNDS)


def _offset_by_class(boxes: Any, labels: Any, max_image_side: Any) -> Any:
    """Translate each class to a disjoint region, so that a single NMS pass works per class."""
    return boxes + labels[:, None] * 2.0 * max_image_side

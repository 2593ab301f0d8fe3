"""The backend for models from `ce train`: one box for each RoI, with a score for every class."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ce_core.detections import CLASS_SHARE_EXPONENT, Detections
from ce_core.formats.patch_file import (
    AUTOMATIC_PATCH_TYPES,
    CLASS_SUPPRESSION_KEY,
    TAUGHT_PATCH_TYPE,
)
from ce_core.geometry.matching import find_best_overlaps
from ce_detector import tiling
from ce_detector.backends.base import (
    DUPLICATE_IOU,
    Backend,
    NetworkOutputs,
    apply_nms,
    compute_class_scores,
    compute_class_scores_tensor,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

_MIN_SCORE = 0.02  # lower scores contribute nothing to average precision or to fusion
_MAX_SPECIALIST_IOU = 0.3  # a specialist's boxes are less precise, so its duplicates overlap less
_MIN_SPECIALIST_SCORE = 0.05


class NativeBackend(Backend):
    supported_patch_types = frozenset({*AUTOMATIC_PATCH_TYPES, TAUGHT_PATCH_TYPE})
    input_dtype = "uint8"
    degenerate_box_side = 1

    def build_network(self) -> nn.Module:
        from ce_detector.network.ensemble import Ensemble

        return Ensemble(self.model)

    def plan_tiles(
        self, width: int, height: int, size_limits: tuple[int, ...]
    ) -> list[tiling.Tile]:
        return tiling.plan_tiles(width, height, self.model.spec.largest)

    def prepare_input(self, tile: tiling.Tile, image: np.ndarray) -> np.ndarray:
        return tile.crop_and_pad(image)

    def prepare_input_tensor(self, pixels: Tensor) -> Tensor:
        import torch

        bottom, right = (
            torch.sym_max(tiling.align_length(side), tiling.MIN_SIDE) - side
            for side in pixels.shape[2:]
        )
        padding: Any = (0, right, 0, bottom)  # the type stubs of `pad` reject symbolic integers
        return torch.nn.functional.pad(pixels, padding, value=tiling.PADDING_VALUE)

    def decode_outputs(self, outputs: NetworkOutputs, class_weights: np.ndarray) -> Detections:
        scores = compute_class_scores(outputs.features, class_weights)
        detections = Detections(outputs.boxes, scores, self.model.spec.classes)
        detections = apply_nms(detections.filter_by_score(_MIN_SCORE), DUPLICATE_IOU)
        detections = detections.with_classes(self.model.classes)
        taught_patches = self.model.get_patches(TAUGHT_PATCH_TYPE)
        for patch, arrays in zip(taught_patches, outputs.specialist_outputs, strict=True):
            taught = Detections(*arrays, (patch.class_name,)).filter_by_score(_MIN_SPECIALIST_SCORE)
            detections = _merge_specialist_detections(
                detections,
                apply_nms(taught, _MAX_SPECIALIST_IOU),
                patch.tensors[CLASS_SUPPRESSION_KEY],
            )
        return detections

    def decode_output_tensors(
        self, boxes: Tensor, features: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from torchvision.ops import nms

        scores = compute_class_scores_tensor(features, self.model.class_weights)
        best_scores, labels = scores.max(1)
        indices = (best_scores >= _MIN_SCORE).nonzero()[:, 0]
        indices = indices[nms(boxes[indices], best_scores[indices], DUPLICATE_IOU)]
        totals = scores[indices].sum(1)
        reported_scores = totals * (best_scores[indices] / totals) ** CLASS_SHARE_EXPONENT
        reported_scores, order = reported_scores.sort(descending=True)
        return boxes[indices[order]], reported_scores, labels[indices[order]]

    def suppress_duplicates(self, detections: Detections) -> Detections:
        """`decode_outputs` has already applied class-agnostic NMS."""
        return detections


def _merge_specialist_detections(
    detections: Detections, specialist_detections: Detections, confusion_weights: np.ndarray
) -> Detections:
    """Merge the detections of a taught class into those of the model.

    A specialist is trained on few examples, so it gives false positives on unfamiliar objects. It
    therefore takes score only from the base classes that the model confused with those examples,
    in proportion to `confusion_weights`. The score of any other class reduces the specialist's.

    If the taught class is also a base class, the model and the specialist each have weight 0.5.
    """
    class_count = len(detections.classes)
    class_index = detections.classes.index(specialist_detections.classes[0])
    is_new_class = class_index >= len(confusion_weights)
    weight = 1.0 if is_new_class else 0.5
    match_indices, ious = find_best_overlaps(specialist_detections.boxes, detections.boxes)
    is_matched = ious > DUPLICATE_IOU
    specialist_scores = np.zeros(len(detections), np.float32)
    np.maximum.at(
        specialist_scores, match_indices[is_matched], specialist_detections.scores[is_matched]
    )

    other_scores = detections.class_scores * (np.arange(class_count) != class_index)
    transferable_scores = other_scores * np.pad(
        confusion_weights.clip(0, 1), (0, class_count - len(confusion_weights))
    )
    # Squared, so that only a confident specialist changes an object's class.
    transferred_scores = transferable_scores * specialist_scores[:, None] ** 2
    scores = detections.class_scores - transferred_scores
    competing_scores = (other_scores - transferred_scores).sum(1)
    model_scores = scores[:, class_index] + transferred_scores.sum(1)
    scores[:, class_index] = (
        weight * specialist_scores * (1 - competing_scores) + (1 - weight) * model_scores
    )

    # The base model never learnt to regress boxes of a new class, so use the specialist's box.
    boxes = detections.boxes.copy()
    replaces_box = is_matched & is_new_class
    replaces_box[replaces_box] = scores[match_indices[replaces_box]].argmax(1) == class_index
    boxes[match_indices[replaces_box][::-1]] = specialist_detections.boxes[replaces_box][::-1]
    unmatched = specialist_detections[~is_matched].with_classes(detections.classes)
    merged = Detections.concatenate(
        [
            replace(detections, boxes=boxes, class_scores=scores),
            replace(unmatched, class_scores=weight * unmatched.class_scores),
        ]
    ).filter_by_score(_MIN_SCORE)
    return merged[np.argsort(-merged.scores, kind="stable")]

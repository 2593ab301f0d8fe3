"""The network of a patched model: the base detector, and a specialist for each taught class."""

from dataclasses import replace

from torch import Tensor, nn

from ce_core.formats.model_file import Model, ModelSpec
from ce_core.formats.patch_file import TAUGHT_PATCH_TYPE
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_models.layers import BackboneHeadNetwork, fold_batch_norms


def create_specialist_spec(spec: ModelSpec, class_name: str) -> ModelSpec:
    """A specialist keeps the base model's classes, which compete with `class_name` in softmax."""
    return replace(spec, classes=tuple(dict.fromkeys([*spec.classes, class_name])))


class Ensemble(BackboneHeadNetwork):
    """Each specialist shares the backbone, and has a separate neck, RPN and RoI head."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.main = FasterRCNN.from_tensors(model.spec, model.weights)
        self.specialists = nn.ModuleList()
        self._specialist_row_indices = []
        for patch in model.get_patches(TAUGHT_PATCH_TYPE):
            spec = create_specialist_spec(model.spec, patch.class_name)
            specialist = FasterRCNN.from_tensors(spec, {**model.weights, **patch.weights})
            specialist.body.add_module(specialist.body.backbone_name, self.main.body.backbone)
            self.specialists.append(specialist)
            self._specialist_row_indices.append(1 + spec.classes.index(patch.class_name))
        fold_batch_norms(self)

    def forward_backbone(self, images: Tensor) -> list[Tensor]:
        """`images` are uint8. Their sides are multiples of 32 and at least 256."""
        return self.main.body.extract_levels(self.main.body.forward_stem(images))

    def forward_heads(self, levels: list[Tensor], image: Tensor) -> tuple[Tensor, ...]:
        """Return (N, 4) boxes and (N, features), then each specialist's (M, 4) boxes and (M, 1)
        scores."""
        outputs = list(self.main(levels)[:2])
        for specialist, row_index in zip(
            self.specialists, self._specialist_row_indices, strict=True
        ):
            assert isinstance(specialist, FasterRCNN)
            boxes, features, objectness = specialist(levels)
            # A head trained on few boxes is overconfident, so the score is the geometric mean of
            # its probability and the objectness.
            probability = specialist.compute_logits(features).softmax(1)[:, row_index]
            outputs += [boxes, (probability * objectness).sqrt()[:, None]]
        return tuple(outputs)

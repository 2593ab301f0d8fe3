"""Pruning a detector: backbone, feature pyramid, proposal network and RoI head."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ce_core.errors import InputError
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model, ModelSpec
from ce_core.formats.patch_file import STATISTICS_PATCH_TYPE, Patch
from ce_core.formats.tensor_file import Tensors, compute_digest
from ce_data.datasets import load_dataset, select_evaluation_split
from ce_data.metrics import compute_binned_map50, count_detections_by_score
from ce_detector.detector import Detector
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.tiling import PADDING_VALUE
from ce_detector.training.crops import (
    Crop,
    CropBatch,
    CropSampler,
    LabelledImage,
    create_relabelled_images,
)
from ce_detector.training.losses import DetectionLoss
from ce_detector.training.plan import choose_crop_size, choose_roi_count, limit_zoom_range
from ce_models.layers import fold_batch_norms
from ce_models.runtimes import Program, Runtime, open_runtime
from ce_models.training.hardware import autocast, move_to_device
from ce_pruning.groups import ChannelCoupling
from ce_pruning.tasks.task import PruningTask

BENCHMARK_IMAGE_SIZE = 800
"""Side length in pixels of the frame for which MACs and latency are reported."""
# RoIs assumed in that frame.
_BENCHMARK_ROI_COUNT = 64
_BATCH_SIZE, _CROPS_PER_IMAGE, _ZOOM_RANGE = 4, 16, 0.3
_DISTILLATION_WEIGHT = 80.0
_SCORE_BIN_COUNT, _EXACT_SCORE_BIN_COUNT = 128, 1 << 16


@dataclass(frozen=True, eq=False)
class FrameDataset:
    sources: Sequence[LabelledImage]

    def __len__(self) -> int:
        return len(self.sources)

    def select_subset(self, indices: np.ndarray) -> FrameDataset:
        return FrameDataset([self.sources[index] for index in indices])

    @property
    def labels(self) -> np.ndarray:
        """The most frequent class of each image, or -1 for an image without objects."""
        image_labels = (source.labels[~source.crowd] for source in self.sources)
        return np.array(
            [np.bincount(labels).argmax() if len(labels) else -1 for labels in image_labels], int
        )


class _BackboneModule(nn.Module):
    def __init__(self, network: FasterRCNN) -> None:
        super().__init__()
        self.body = network.body

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.body.compute_feature_map(self.body.forward_stem(image)).permute(0, 2, 3, 1),)


def create_backbone_program(spec: ModelSpec, tensors: Tensors) -> Program:
    """Return a program from an image to its (1, H / stride, W / stride, channels) feature map."""
    return Program(
        compute_digest(tensors, "trunk"),
        lambda: fold_batch_norms(_BackboneModule(FasterRCNN.from_tensors(spec, tensors))),
    )


class DetectionTask(PruningTask):
    kind, metric_name, learning_rate, rank_sample_count = "detector", "map50", 2e-4, 48
    reconstructs_channels, momentum, scoring_seconds = True, 0.7, 25.0

    def __init__(
        self, spec: ModelSpec, tensors: Tensors, device: str, thread_count: int, correction: Tensors
    ) -> None:
        super().__init__(spec, tensors, device, thread_count)
        self._correction = correction

    def to_parts(self) -> tuple[dict[str, Any], Tensors]:
        return super().to_parts()[0], {**self.tensors, **self._correction}

    def build_network(self, tensors: Tensors) -> FasterRCNN:
        return move_to_device(FasterRCNN.from_tensors(self.spec, tensors), self.device)

    def trace_coupling(self) -> ChannelCoupling:
        from ce_pruning.tracing import trace_coupling

        network = FasterRCNN.from_tensors(self.spec, self.tensors)
        body = network.body
        input_size = 32 * round(max(BENCHMARK_IMAGE_SIZE * self.spec.scale, 256) / 32)
        # The dependency graph cannot trace RoI sampling or a bare weight matrix. A linear layer
        # replaces the class weights, and pooling replaces the sampling.
        network.scores = scores = nn.Linear(network.refine.in_features, 1)

        def run_forward() -> tuple[Tensor, ...]:
            feature_map = body.compute_feature_map(
                body.forward_stem(torch.zeros(1, input_size, input_size, 3))
            )
            rois = functional.adaptive_avg_pool2d(feature_map, body.roi_grid_size)
            features = body.embed_rois(
                rois.expand(_BENCHMARK_ROI_COUNT, -1, -1, -1), torch.ones(_BENCHMARK_ROI_COUNT, 2)
            )
            proposals = network.rpn.output(network.rpn.hidden(feature_map))
            return proposals, network.refine(features), scores(features)

        outputs: list[nn.Module] = [network.rpn.output, network.refine, scores]
        return trace_coupling(network, run_forward, outputs, {"scores.weight": CLASS_WEIGHTS_KEY})

    def build_model(self, tensors: Tensors) -> Model:
        """The image correction does not depend on the network, so the pruned model retains it."""
        model = Model.create(self.spec, tensors)
        correction = Patch(
            STATISTICS_PATCH_TYPE, model.base_id, model.base_backbone_id, self._correction
        )
        return model.with_patch(correction) if self._correction else model

    def load_data(self, path: Path, *, for_evaluation: bool) -> FrameDataset:
        dataset = load_dataset(path, select_evaluation_split(path) if for_evaluation else "train")
        # The detector rescales evaluation images itself, so they are loaded at full size.
        scale = 1.0 if for_evaluation else self.spec.scale
        sources = create_relabelled_images(
            dataset.require_images(), self.spec.classes, scale, self._correction
        )
        if all(source.crowd.all() for source in sources):
            raise InputError(f"{path}: contains no object of the model's classes")
        return FrameDataset(sources)

    def generate_batches(
        self, data: FrameDataset, seed: int, round_type: str
    ) -> Iterator[list[Crop]]:
        batch_size = 1 if round_type == "rank" else _BATCH_SIZE
        crops = CropSampler(
            data.sources,
            scale=self.spec.scale,
            zoom_range=limit_zoom_range(self.spec, _ZOOM_RANGE),
            crop_size=choose_crop_size(self.spec),
            batch_size=batch_size,
            seed=seed,
        )
        return (crops[step] for step in range(_CROPS_PER_IMAGE * len(data) // batch_size))

    def compute_sample_losses(self, network: nn.Module, batch: list[Crop]) -> Tensor:
        return self._compute_loss_and_features(network, batch)[0][None]

    def create_training_loss(
        self,
        network: nn.Module,
        get_channel_mask: Callable[[str], np.ndarray],
        class_frequency_ratios: np.ndarray,
    ) -> Callable[[list[Crop]], Tensor]:
        """Return the detection loss plus distillation of the original model's feature map.

        Distillation needs no labels, and preserves features that a UAV's few frames do not
        exercise.
        """
        assert isinstance(network, FasterRCNN)
        # The first convolution has the most expensive gradient, and gains little from training.
        network.body.backbone.stem.requires_grad_(False)
        channel_mask = get_channel_mask("rpn.hidden.conv")

        def compute_loss(batch: list[Crop]) -> Tensor:
            detection_loss, feature_maps = self._compute_loss_and_features(network, batch)
            teacher_maps = np.concatenate([self._teacher_runtime(crop.image)[0] for crop in batch])
            targets = (
                torch.from_numpy(teacher_maps[..., channel_mask])
                .to(self.device)
                .permute(0, 3, 1, 2)
            )
            error = functional.mse_loss(feature_maps.float(), targets) / targets.square().mean()
            return detection_loss + _DISTILLATION_WEIGHT * error

        return compute_loss

    def _compute_loss_and_features(
        self, network: nn.Module, batch: list[Crop]
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(network, FasterRCNN)
        objective = DetectionLoss(network, choose_roi_count(self.spec), use_cell_classifier=False)
        tensors = CropBatch.from_crops(batch).to(self.device)
        with autocast(self.device):
            feature_maps = network.body.compute_feature_map(
                network.body.forward_stem(tensors.images)
            )
            return objective(feature_maps, tensors), feature_maps

    @cached_property
    def _teacher_runtime(self) -> Runtime:
        """The unpruned backbone and neck, whose feature map is the distillation target."""
        return open_runtime(
            create_backbone_program(self.spec, self.tensors), **self._runtime_options
        )

    def create_empty_counts(self, *, exact: bool = False) -> np.ndarray:
        return count_detections_by_score(
            [], [], self.spec.classes, _EXACT_SCORE_BIN_COUNT if exact else _SCORE_BIN_COUNT
        )

    def compute_metric_counts(
        self, tensors: Tensors, data: FrameDataset, *, exact: bool = False
    ) -> np.ndarray:
        detector = Detector(self.build_model(tensors), **self._runtime_options)
        detections = [source.run_detector(detector) for source in data.sources]
        return count_detections_by_score(
            detections,
            data.sources,
            self.spec.classes,
            _EXACT_SCORE_BIN_COUNT if exact else _SCORE_BIN_COUNT,
        )

    def compute_score(self, metric_counts: np.ndarray) -> float:
        return compute_binned_map50(metric_counts)

    def create_inference_call(self, tensors: Tensors) -> Callable[[], object]:
        # A blank image yields almost no proposals, so the backbone dominates the latency.
        image = np.full((BENCHMARK_IMAGE_SIZE, BENCHMARK_IMAGE_SIZE, 3), PADDING_VALUE, np.uint8)
        return partial(Detector(self.build_model(tensors), **self._runtime_options), image)

"""Trains and calibrates a detector within a time budget, from ImageNet weights or from a model."""

import copy
import itertools
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model, ModelSpec
from ce_core.formats.tensor_file import compute_digest
from ce_data.datasets import Dataset
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.training.calibration import calibrate_detector
from ce_detector.training.crops import CropBatch, CropSampler, create_lazy_images, stack_crop_images
from ce_detector.training.losses import DetectionLoss
from ce_detector.training.plan import choose_crop_size, choose_roi_count
from ce_models.layers import fold_batch_norms
from ce_models.training.calibration import estimate_norm_statistics
from ce_models.training.hardware import autocast, disable_malloc_trim, move_to_device
from ce_models.training.imagenet import load_imagenet_weights
from ce_models.training.schedule import (
    CALIBRATION_BATCHES,
    TrainingConfig,
    TrainingLoop,
    TrainingRun,
)


def train_detector(
    dataset: Dataset,
    spec: ModelSpec,
    run: TrainingRun,
    *,
    config: TrainingConfig,
    device: torch.device,
    backbone_path: Path | None = None,
    initial_model: Model | None = None,
) -> Model:
    disable_malloc_trim()
    torch.manual_seed(config.seed)
    network = _initialize_from_model(spec, initial_model) if initial_model else FasterRCNN(spec)
    loss_module = move_to_device(
        DetectionLoss(network, choose_roi_count(spec), use_cell_classifier=not initial_model),
        device,
    )
    frozen_layers = network.body.backbone.get_frozen_layers()
    frozen_layers.requires_grad_(False)
    worker_count = min(len(os.sched_getaffinity(0)) - 1, 8) if device.type == "cuda" else 0
    crop_sampler = CropSampler(
        create_lazy_images(dataset.samples, spec.scale, config.cache_bytes // max(worker_count, 1)),
        scale=spec.scale,
        zoom_range=config.zoom_range,
        crop_size=choose_crop_size(spec),
        batch_size=config.batch_size,
        seed=config.seed,
    )

    def iterate_image_batches(batch_count: int) -> Iterator[Tensor]:
        return (stack_crop_images(crop_sampler[step], device) for step in range(batch_count))

    training_loop = TrainingLoop(
        loss_module, _compute_run_hash(dataset, spec, initial_model), run, config
    )
    if not training_loop.is_resumed and not initial_model:
        load_imagenet_weights(network.body.backbone, backbone_path)
        estimate_norm_statistics(
            frozen_layers, network.body.forward_stem, iterate_image_batches(CALIBRATION_BATCHES)
        )
    folded_body = fold_batch_norms(copy.deepcopy(network.body).eval())

    batches: DataLoader[CropBatch] = DataLoader(
        crop_sampler,  # type: ignore[arg-type]
        batch_size=None,
        sampler=itertools.count(training_loop.initial_progress.step),
        num_workers=worker_count,
        collate_fn=CropBatch.from_crops,
        pin_memory=device.type == "cuda",
        # The image cache is a closure, which the other start methods cannot pickle.
        multiprocessing_context="fork" if worker_count else None,
        worker_init_fn=_set_worker_signal_handlers,
    )

    def iterate_losses() -> Iterator[Tensor]:
        for step, batch in enumerate(batches, training_loop.initial_progress.step):
            torch.manual_seed(config.seed + step)
            batch = batch.to(device)
            with autocast(device):
                loss = loss_module(
                    network.body.compute_feature_map(folded_body.forward_stem(batch.images)), batch
                )
            yield loss

    network.train()
    progress = training_loop.run_steps(iterate_losses())

    def run_dense_layers(batch: Tensor) -> None:
        with autocast(device):
            network.rpn(network.body.compute_feature_map(folded_body.forward_stem(batch)))

    batch_count = min(CALIBRATION_BATCHES, progress.step)
    estimate_norm_statistics(network, run_dense_layers, iterate_image_batches(batch_count))
    calibrate_detector(network, iterate_image_batches(math.ceil(batch_count / 3)))
    return network.to_model()


def _initialize_from_model(spec: ModelSpec, initial_model: Model) -> FasterRCNN:
    """Reuse the class weights of `initial_model` by name. A new class starts as their mean."""
    rows = initial_model.tensors[CLASS_WEIGHTS_KEY]
    rows_by_class = dict(zip(initial_model.spec.classes, rows[1:], strict=True))
    rows = np.stack(
        [rows[0], *(rows_by_class.get(name, rows[1:].mean(0)) for name in spec.classes)]
    )
    return FasterRCNN.from_tensors(
        spec, {**initial_model.tensors, CLASS_WEIGHTS_KEY: rows}
    ).requires_grad_(True)


def _set_worker_signal_handlers(_worker_id: int) -> None:
    """If a signal to the process group killed a data loader worker, the resulting error would
    interrupt saving the checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def _compute_run_hash(dataset: Dataset, spec: ModelSpec, initial_model: Model | None) -> str:
    boxes = np.concatenate([sample.boxes for sample in dataset.samples])
    labels = np.concatenate([sample.labels for sample in dataset.samples])
    initial_model_fields = {"from": initial_model.base_id} if initial_model else {}
    return compute_digest({"boxes": boxes, "labels": labels}, spec.to_json() | initial_model_fields)

"""Briefly fine-tunes some parameters of a trained network, with frozen BatchNorm statistics."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ce_core.formats.model_file import ModelSpec
from ce_core.formats.tensor_file import Tensors
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.training.crops import Crop, CropBatch
from ce_detector.training.losses import DetectionLoss
from ce_detector.training.plan import choose_roi_count
from ce_models.runtimes.eager import resolve_torch_device
from ce_models.training.hardware import autocast, disable_malloc_trim, move_to_device
from ce_models.training.schedule import apply_gradient_step

_WARM_UP_STEPS = 10


class FineTuner:
    def __init__(
        self, spec: ModelSpec, tensors: Tensors, *, device: str, threads: int, seed: int
    ) -> None:
        """`device` and `threads` have the same meaning as in `Detector`."""
        disable_malloc_trim()
        if threads:
            torch.set_num_threads(threads)
        self.device = resolve_torch_device("cpu" if device == "reference" else device)
        self._seed = seed
        self.network = FasterRCNN.from_tensors(spec, tensors)
        self._loss_module = DetectionLoss(
            self.network, choose_roi_count(spec), use_cell_classifier=False
        )
        move_to_device(self._loss_module, self.device)

    def compute_loss(self, crops: list[Crop], step: int) -> Tensor:
        torch.manual_seed(self._seed + step)
        body, batch = self.network.body, CropBatch.from_crops(crops).to(self.device)
        with autocast(self.device):
            return self._loss_module(
                body.compute_feature_map(body.forward_stem(batch.images)), batch
            )

    def train_parameters(
        self,
        parameter_groups: Sequence[tuple[Sequence[Tensor], float]],
        get_batch: Callable[[int], list[Crop]],
        get_progress: Callable[[int], float],
    ) -> None:
        """Train until `get_progress(step)` reaches 1.

        `parameter_groups` pairs each list of parameters with its peak learning rate.
        """
        groups = [
            {
                "params": [parameter.requires_grad_() for parameter in parameters],
                "peak_lr": peak_learning_rate,
            }
            for parameters, peak_learning_rate in parameter_groups
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
        for step in itertools.count():
            if (progress := get_progress(step)) >= 1:
                break
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * min((step + 1) / _WARM_UP_STEPS, 1 - progress)
            apply_gradient_step(optimizer, self.compute_loss(get_batch(step), step))
        self.network.requires_grad_(False)


def to_patch_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Convert `tensors` to arrays for a patch, in float16 where the values fit its range."""
    converted = {
        name: tensor.half() if tensor.abs().max() < 6e4 else tensor
        for name, tensor in tensors.items()
    }
    return {
        name: tensor.detach().cpu().contiguous().numpy().copy()
        for name, tensor in converted.items()
    }

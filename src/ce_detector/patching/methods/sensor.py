"""Sensor patches: the steps of a statistics patch, followed by fine-tuning the first convolution
and every BatchNorm on the other views' labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ce_core.formats.patch_file import SENSOR_PATCH_TYPE, Patch
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example
from ce_detector.patching.methods.backbone_adaptation import BackboneAdapter
from ce_detector.patching.methods.statistics import find_correction
from ce_detector.training.plan import is_scale_sensitive
from ce_models.layers import BATCH_NORM_TYPES

_MAX_STEPS, _STEPS_PER_FRAME, _BATCH_SIZE = 400, 8, 3
_AUGMENTED_STEP_FACTOR = 3  # Augmented crops allow more steps before overfitting.
_NORM_LEARNING_RATE, _STEM_LEARNING_RATE = 2e-3, 4e-3
_UPDATE_FRACTION = 0.7  # The fraction of the update that is kept: a few dozen frames overfit.


class _RelativeWeightUpdate(nn.Module):
    """A weight update in units of each filter's RMS, which varies a hundredfold between filters."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros_like(weight))
        self.filter_rms = weight.square().mean((1, 2, 3), keepdim=True).sqrt()

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.filter_rms * self.change


def fit_sensor_patch(detector: Detector, examples: Sequence[Example], seed: int) -> Patch:
    adapter = BackboneAdapter(detector, examples, seed)
    correction = find_correction(adapter)
    crops = adapter.create_crop_sampler(correction)
    adapter.adapt_statistics(crops)

    stem = adapter.network.body.backbone.stem.conv
    stem_update = _RelativeWeightUpdate(stem.weight)
    parametrize.register_parametrization(stem, "weight", stem_update)
    norms = [module for module in adapter.network.modules() if isinstance(module, BATCH_NORM_TYPES)]
    norm_parameters = [parameter for norm in norms for parameter in norm.parameters()]
    initial_values = [
        (parameter, parameter.detach().clone())
        for parameter in (*norm_parameters, stem_update.change)
    ]
    should_augment = not is_scale_sensitive(adapter.model.spec)
    step_count = min(_STEPS_PER_FRAME * len(examples), _MAX_STEPS) * (
        _AUGMENTED_STEP_FACTOR if should_augment else 1
    )
    batches = adapter.create_crop_sampler(correction, _BATCH_SIZE, augment=should_augment)
    parameter_groups = [
        (norm_parameters, _NORM_LEARNING_RATE),
        ([stem_update.change], _STEM_LEARNING_RATE),
    ]
    adapter.tuner.train_parameters(
        parameter_groups, batches.__getitem__, lambda step: step / step_count
    )
    for parameter, initial_value in initial_values:
        parameter.lerp_(initial_value, 1 - _UPDATE_FRACTION)
    parametrize.remove_parametrizations(stem, "weight")
    return adapter.create_patch(
        SENSOR_PATCH_TYPE,
        {**correction, **adapter.export_changed_tensors(crops, include_stem=True)},
    )

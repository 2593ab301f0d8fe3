"""Steps that statistics and sensor patches share to adapt the backbone to a view's frames."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from ce_core.formats.patch_file import Patch
from ce_core.formats.tensor_file import Tensors
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example
from ce_detector.patching.frame_export import to_labelled_images
from ce_detector.tiling import PADDING_VALUE
from ce_detector.training.calibration import calibrate_detector
from ce_detector.training.crops import CropSampler, stack_crop_images
from ce_detector.training.plan import choose_crop_size, limit_zoom_range
from ce_detector.training.tuning import FineTuner, to_patch_arrays
from ce_models.layers import BATCH_NORM_TYPES, list_conv_units
from ce_models.training.calibration import estimate_norm_statistics
from ce_models.training.hardware import autocast

_MAX_LOSS_RATIO, _STRICT_MAX_LOSS_RATIO, _FEW_LOCATIONS_THRESHOLD = 0.98, 0.85, 6
_ZOOM_RANGE, _AUGMENTED_ZOOM_RANGE = 0.2, 0.3
_EVALUATION_BATCHES, _STATISTICS_BATCHES, _CALIBRATION_BATCHES = 3, 16, 3
_DEEP_LAYER_UPDATE_FRACTION = 0.7


class BackboneAdapter:
    def __init__(self, detector: Detector, examples: Sequence[Example], seed: int) -> None:
        self.model, self.examples = detector.model, examples
        self._scale, self._seed = detector.scale, seed
        self.max_loss_ratio = (
            _STRICT_MAX_LOSS_RATIO
            if len({example.location_id for example in examples}) < _FEW_LOCATIONS_THRESHOLD
            else _MAX_LOSS_RATIO
        )
        """A larger change is accepted only below this ratio of losses. It is stricter for few
        locations, which are easily overfitted."""
        spec, tensors = self.model.spec, self.model.tensors
        self.tuner = FineTuner(
            spec, tensors, device=detector.device, threads=detector.threads, seed=seed
        )
        self.network = self.tuner.network
        self._stem_name = f"body.{self.network.body.backbone_name}.stem"
        self.batch_norms: list[nn.Module] = [unit.norm for unit in list_conv_units(self.network)]

    def create_crop_sampler(
        self, correction: Tensors, batch_size: int = 8, *, augment: bool = False
    ) -> CropSampler:
        """Hue is never augmented, because it is part of the fault. `augment` adds brightness
        jitter and widens the zoom range."""
        return CropSampler(
            to_labelled_images(self.examples, self.model.spec.classes, correction, self._scale),
            scale=self._scale,
            zoom_range=limit_zoom_range(
                self.model.spec, _AUGMENTED_ZOOM_RANGE if augment else _ZOOM_RANGE
            ),
            crop_size=choose_crop_size(self.model.spec),
            batch_size=batch_size,
            seed=self._seed,
            colour_transform=_jitter_brightness if augment else None,
        )

    @torch.no_grad()
    def evaluate_loss(self, crops: CropSampler, *, use_batch_statistics: bool) -> float:
        """The loss on a fixed set of batches, with BatchNorm's batch or running statistics."""
        for norm in self.batch_norms:
            norm.train(use_batch_statistics).momentum = 0.0  # type: ignore[assignment]
        total = sum(
            float(self.tuner.compute_loss(crops[step], step)) for step in range(_EVALUATION_BATCHES)
        )
        self.network.eval()
        return total

    def adapt_statistics(self, crops: CropSampler) -> bool:
        """Move BatchNorm's statistics towards those of the frames, if that lowers the loss.

        After the first stage, the statistics reflect the content of the few frames as much as the
        fault, so a partial update is evaluated too. Returns whether the statistics changed.
        """

        def run_forward(batch: Tensor) -> None:
            with autocast(self.tuner.device):
                self.network.rpn(
                    self.network.body.compute_feature_map(self.network.body.forward_stem(batch))
                )

        def copy_statistics() -> dict[str, Tensor]:
            return {
                name: buffer.clone()
                for name, buffer in self.network.named_buffers()
                if ".running_" in name
            }

        best_statistics = base_statistics = copy_statistics()
        best_loss = self.evaluate_loss(crops, use_batch_statistics=False)
        estimate_norm_statistics(
            self.network, run_forward, self._iterate_image_batches(crops, _STATISTICS_BATCHES)
        )
        measured_statistics = copy_statistics()
        early_buffer_ids = set(map(id, self.network.body.backbone.get_frozen_layers().buffers()))
        partial_update = {
            name: base_statistics[name].lerp(tensor, _DEEP_LAYER_UPDATE_FRACTION)
            for name, tensor in measured_statistics.items()
            if id(self.network.get_buffer(name)) not in early_buffer_ids
        }
        for candidate in (measured_statistics | partial_update, measured_statistics):
            self.network.load_state_dict(candidate, strict=False)
            loss = self.evaluate_loss(crops, use_batch_statistics=False)
            if loss < self.max_loss_ratio * best_loss:
                best_statistics, best_loss = candidate, loss
        self.network.load_state_dict(best_statistics, strict=False)
        return best_statistics is not base_statistics

    def create_patch(self, patch_type: str, tensors: Tensors) -> Patch:
        return Patch(patch_type, self.model.base_id, self.model.base_backbone_id, tensors)

    def export_changed_tensors(self, crops: CropSampler, *, include_stem: bool) -> Tensors:
        """Return the recalibrated int8 activation limits and every BatchNorm's parameters.

        A BatchNorm is expressed as a weight and a bias for the base model's running statistics,
        which halves its size.
        """
        calibrate_detector(self.network, self._iterate_image_batches(crops, _CALIBRATION_BATCHES))
        state = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        suffixes = (".limit", f"{self._stem_name}.conv.weight") if include_stem else ".limit"
        changed = {name: tensor for name, tensor in state.items() if name.endswith(suffixes)}
        for name, norm in self.network.named_modules():
            if isinstance(norm, BATCH_NORM_TYPES):
                keys = [
                    f"{name}.{key}" for key in ("running_mean", "running_var", "weight", "bias")
                ]
                mean, variance, weight, bias = (state[key] for key in keys)
                base_mean, base_variance = (
                    torch.tensor(self.model.tensors[key]) for key in keys[:2]
                )
                gain = weight / (variance + norm.eps).sqrt()
                changed[keys[2]] = gain * (base_variance + norm.eps).sqrt()
                changed[keys[3]] = bias + gain * (base_mean - mean)
        return to_patch_arrays(changed)

    def estimate_training_colour(self) -> np.ndarray:
        """The mean RGB of the base model's training images, from the stem's running mean."""
        filter_sums = (
            self.model.tensors[f"{self._stem_name}.conv.weight"].astype(np.float64).sum((2, 3))
        )
        means = self.model.tensors[f"{self._stem_name}.norm.running_mean"]
        return np.asarray(PADDING_VALUE + np.linalg.lstsq(filter_sums, means, rcond=None)[0]).clip(
            64, 192
        )

    def _iterate_image_batches(self, crops: CropSampler, batch_count: int) -> Iterator[Tensor]:
        return (
            stack_crop_images(crops[_EVALUATION_BATCHES + step], self.tuner.device)
            for step in range(batch_count)
        )


def _jitter_brightness(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gain = np.exp(rng.uniform(-0.2, 0.2))
    return cv2.addWeighted(image, gain, image, 0, 90 * (1 - gain) + rng.uniform(-12, 12))

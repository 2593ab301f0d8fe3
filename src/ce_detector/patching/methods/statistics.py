"""Statistics patches: an image correction that matches the frames to the training images, and
BatchNorm statistics measured on the corrected frames.

No weights are trained. The labels are only used to select among candidate corrections.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ce_core.formats.patch_file import (
    COLOUR_MATRIX_KEY,
    KERNEL_KEY,
    STATISTICS_PATCH_TYPE,
    TONE_CURVE_KEY,
    Patch,
)
from ce_core.formats.tensor_file import Tensors
from ce_detector.correction import apply_correction
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example
from ce_detector.patching.methods.backbone_adaptation import BackboneAdapter
from ce_detector.patching.methods.deblurring import estimate_blur_model
from ce_detector.training.plan import is_scale_sensitive

_TARGET_CONTRAST = 42.0  # The standard deviation of pixel values in typical aerial images.
_LOW_TARGET_CONTRAST = 26.0  # Clips no highlights, whose outlines distinguish similar classes.
_MAX_GAIN = 16.0
_MAX_SAMPLED_FRAMES = 48
_WIENER_NOISE_FACTORS = (2.0, 16.0)
_GAMMAS = (0.65, 1.5)


@dataclass(frozen=True, eq=False)
class _CorrectionCandidate:
    contrast: float
    polarity: int = 1
    """-1 inverts the image, for a spectral band in which bright and dark are swapped."""
    channel_order: tuple[int, ...] = (0, 1, 2)
    gamma: float = 1.0
    kernel: np.ndarray | None = None

    def compute_correction(self, frames: Sequence[np.ndarray], mean_colour: np.ndarray) -> Tensors:
        """The correction's colour matrix gives `frames` this `contrast` and `mean_colour`."""
        correction = {} if self.kernel is None else {KERNEL_KEY: self.kernel}
        if self.gamma != 1:
            correction[TONE_CURVE_KEY] = (255 * np.linspace(0, 1, 256) ** self.gamma).astype(
                np.float16
            )
        pixels = np.concatenate(
            [apply_correction(frame, correction)[::4, ::4].reshape(-1, 3) for frame in frames]
        )
        gains = self.polarity * self.contrast / pixels.std(0).clip(self.contrast / _MAX_GAIN)
        channel_matrix = np.diag(gains)[list(self.channel_order)]
        colour_matrix = np.column_stack(
            [channel_matrix, mean_colour - channel_matrix @ pixels.mean(0)]
        )
        return correction | {COLOUR_MATRIX_KEY: colour_matrix.astype(np.float32)}


def fit_statistics_patch(detector: Detector, examples: Sequence[Example], seed: int) -> Patch:
    """If the image correction suffices, the patch holds nothing else and needs no compilation."""
    adapter = BackboneAdapter(detector, examples, seed)
    correction = find_correction(adapter)
    crops = adapter.create_crop_sampler(correction)
    if not adapter.adapt_statistics(crops):
        return adapter.create_patch(STATISTICS_PATCH_TYPE, correction)
    return adapter.create_patch(
        STATISTICS_PATCH_TYPE,
        {**correction, **adapter.export_changed_tensors(crops, include_stem=False)},
    )


def find_correction(adapter: BackboneAdapter) -> Tensors:
    """Search greedily over polarity, channel order, blur and gamma, in that order."""
    frames = [example.frame_features.pixels for example in adapter.examples]
    frames = frames[:: 1 + len(frames) // _MAX_SAMPLED_FRAMES]
    mean_colour = adapter.estimate_training_colour()

    def evaluate_candidate(candidate: _CorrectionCandidate) -> tuple[float, _CorrectionCandidate]:
        crops = adapter.create_crop_sampler(candidate.compute_correction(frames, mean_colour))
        return adapter.evaluate_loss(crops, use_batch_statistics=True), candidate

    best_loss, best = evaluate_candidate(
        _CorrectionCandidate(
            _LOW_TARGET_CONTRAST if is_scale_sensitive(adapter.model.spec) else _TARGET_CONTRAST
        )
    )

    def update_best(candidates: Iterable[_CorrectionCandidate]) -> None:
        nonlocal best_loss, best
        candidate_loss, candidate = min(
            map(evaluate_candidate, candidates), key=lambda scored: scored[0]
        )
        if candidate_loss < adapter.max_loss_ratio * best_loss:
            best_loss, best = candidate_loss, candidate

    update_best([replace(best, polarity=-1)])
    if any(np.ptp(frame[::16, ::16], axis=2).any() for frame in frames):
        update_best(
            replace(best, channel_order=order)
            for order in list(itertools.permutations(range(3)))[1:]
        )
    if blur_model := estimate_blur_model(frames):
        update_best(
            replace(best, kernel=blur_model.compute_wiener_kernel(noise_factor))
            for noise_factor in _WIENER_NOISE_FACTORS
        )
    update_best(replace(best, gamma=gamma) for gamma in _GAMMAS)
    return best.compute_correction(frames, mean_colour)

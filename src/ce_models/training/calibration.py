"""Measures a network's BatchNorm statistics and int8 ranges on sample images."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ce_models.layers import BATCH_NORM_TYPES, CalibratedLayer, list_calibrated_layers

# The fraction of activations that is clipped, so that an outlier does not widen the int8 range.
_CLIPPED_FRACTION = 1e-5


@torch.no_grad()
def estimate_norm_statistics[T](
    module: nn.Module, forward: Callable[[T], object], batches: Iterable[T]
) -> None:
    """Set the BatchNorm statistics in `module` to their mean over `forward` on `batches`.

    Layers that `forward` does not execute keep their statistics.
    """
    norms = [layer for layer in module.modules() if isinstance(layer, BATCH_NORM_TYPES)]
    for batch_count, batch in enumerate(batches, 1):
        for norm in norms:
            norm.train().momentum = 1 / batch_count
        forward(batch)
    for norm in norms:
        norm.eval().momentum = 0.1


@torch.no_grad()
def measure_activation_limits[T](
    network: nn.Module, forward: Callable[[T], object], batches: Iterable[T]
) -> None:
    """Set each calibrated layer's `limit` to its output range over `forward` on `batches`."""

    def update_limit(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        assert isinstance(layer, CalibratedLayer)
        magnitudes = output.movedim(1, -1).flatten()[::7].abs()
        limit = magnitudes.topk(1 + int(_CLIPPED_FRACTION * len(magnitudes))).values[-1]
        layer.limit.copy_(torch.maximum(layer.limit, limit))

    network.eval()
    for layer in list_calibrated_layers(network):
        layer.limit.zero_()
    hooks = [layer.register_forward_hook(update_limit) for layer in list_calibrated_layers(network)]
    for batch in batches:
        forward(batch)
    for hook in hooks:
        hook.remove()

"""Taylor ranks: activation times gradient, the first-order loss change from removing a channel."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ce_pruning.groups import ChannelCoupling


def compute_taylor_ranks[T](
    network: nn.Module,
    coupling: ChannelCoupling,
    loss_function: Callable[[T], Tensor],
    batches: Iterable[T],
) -> np.ndarray:
    """Return the (channels,) absolute loss change, averaged over the samples.

    `loss_function` returns one value per sample. BatchNorm uses its running statistics, so that a
    sample's rank does not depend on its batch. The changes in a group's layers are summed with
    their signs before the absolute value is taken.
    """
    network.eval()
    signed_layers = [
        (index, name, 1) for index, group in enumerate(coupling.groups) for name in group.norms
    ]
    # The BatchNorm after a depthwise convolution is in the same group as the layers before it, so
    # the signal through that convolution would count twice. Subtract it once.
    signed_layers += [
        (layer.target, layer.name, -1)
        for layer in coupling.layers
        if layer.target >= 0 and getattr(network.get_submodule(layer.name), "groups", 1) > 1
    ]
    layer_names = [name for _, name, _ in signed_layers]
    rank_sums, sample_count = np.zeros(()), 0
    for batch in batches:
        loss_changes: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
        gradients = _compute_gate_gradients(network, layer_names, loss_function, batch)
        for (group, _, sign), gradient in zip(signed_layers, gradients, strict=True):
            loss_changes[group] = loss_changes[group] + sign * gradient
        magnitudes = torch.cat(list(loss_changes.values()), 1).abs()
        rank_sums = rank_sums + magnitudes.sum(0).double().numpy()
        sample_count += len(magnitudes)
    return rank_sums / sample_count


def compute_signed_ranks[T](
    network: nn.Module,
    coupling: ChannelCoupling,
    loss_function: Callable[[T], Tensor],
    batches: Iterable[T],
) -> np.ndarray:
    """Return the paper's ranks: signed sums over all batches, at each convolution's output.

    The network runs in training mode. A coupled channel's rank is the sum over its filters.
    """
    network.train()
    layers = [layer for layer in coupling.layers if layer.target >= 0]
    layer_names = [layer.name for layer in layers]
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(()))
    for batch in batches:
        gradients = _compute_gate_gradients(network, layer_names, loss_function, batch)
        for layer, gradient in zip(layers, gradients, strict=True):
            sums[layer.target] = sums[layer.target] + gradient.mean(0).double().numpy()
    return np.concatenate([sums[group] for group in sorted(sums)])


def _compute_gate_gradients[T](
    network: nn.Module,
    layer_names: list[str],
    loss_function: Callable[[T], Tensor],
    batch: T,
) -> list[Tensor]:
    """For each layer, the (samples, channels) gradient of a unit multiplier on its output."""
    gates: dict[str, Tensor] = {}

    def apply_gate(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        shape = *output.shape[:2], *[1] * (output.dim() - 2)
        gates[name] = output.new_ones(shape, requires_grad=True)
        return output * gates[name]

    with ExitStack() as hooks:
        for name in layer_names:
            hooks.enter_context(
                network.get_submodule(name).register_forward_hook(partial(apply_gate, name))
            )
        losses = loss_function(batch)
    gradients = torch.autograd.grad(losses.sum(), [gates[name] for name in layer_names])
    # A detector's batch is one crop, so the gradients of all RoIs are summed into one sample.
    return [g.float().reshape(len(losses), -1, g.shape[1]).sum(1).cpu() for g in gradients]

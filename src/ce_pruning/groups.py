"""Groups of channels that must be pruned together, and a network's cost at given widths."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ce_core.formats.tensor_file import Tensors

NO_GROUP = -1
"""The group index of channels that are never pruned."""


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer."""

    name: str
    source: int
    """Index of the input channels' group. `NO_GROUP` for a depthwise convolution, whose cost and
    weights depend on `target` alone."""
    target: int
    """Index of the output channels' group."""
    macs: float
    """Multiply-accumulate operations (MACs) for one frame, at the original widths."""
    convolution: bool
    probe: str
    """Name of the first layer with the same input tensor. Input moments are collected there."""
    weight: str
    offset: str
    """Name of the bias, or of the running mean of the following BatchNorm. Empty if the bias is the
    weight's last column."""


@dataclass(frozen=True)
class ChannelGroup:
    width: int
    norms: tuple[str, ...]
    """The BatchNorm layers whose outputs must be zeroed to mask a channel."""
    axes: tuple[tuple[str, int, int], ...]
    """(tensor name, axis, entries per channel). Entries after the last channel are never pruned."""


@dataclass(frozen=True, eq=False)
class ChannelCoupling:
    """The channel groups and layers of a network.

    A plan is a boolean mask over all channels of the original model, in group order. True marks a
    channel that is retained.
    """

    groups: tuple[ChannelGroup, ...]
    layers: tuple[Layer, ...]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ChannelCoupling:
        groups = tuple(ChannelGroup(**group) for group in fields["groups"])
        return cls(groups, tuple(Layer(**layer) for layer in fields["layers"]))

    @cached_property
    def original_widths(self) -> np.ndarray:
        """(groups,) channel counts before pruning."""
        return np.array([group.width for group in self.groups])

    @cached_property
    def group_indices(self) -> np.ndarray:
        """(channels,) group index of each channel."""
        return np.repeat(np.arange(len(self.groups)), self.original_widths)

    def compute_widths(self, plan: np.ndarray) -> np.ndarray:
        return np.bincount(self.group_indices[plan], minlength=len(self.groups))

    def count_filters(self, widths: np.ndarray) -> float:
        """Count the filters of the convolutions whose outputs can be pruned."""
        return float(
            sum(
                widths[layer.target]
                for layer in self.layers
                if layer.convolution and layer.target >= 0
            )
        )

    def count_neurons(self, widths: np.ndarray) -> float:
        """Count the prunable filters and the outputs of hidden linear layers."""
        return float(sum(widths[layer.target] for layer in self.layers if layer.target >= 0))

    def count_macs(self, widths: np.ndarray) -> float:
        width_fractions = [*(widths / self.original_widths).tolist(), 1.0]
        return sum(
            layer.macs * width_fractions[layer.source] * width_fractions[layer.target]
            for layer in self.layers
        )

    def prune_tensors(
        self, tensors: Tensors, previous_plan: np.ndarray, plan: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Reduce `tensors`, which have the channels of `previous_plan`, to those of `plan`."""
        pruned_tensors = dict(tensors)
        for index, group in enumerate(self.groups):
            pruned_indices = np.flatnonzero(~plan[previous_plan & (self.group_indices == index)])
            for name, axis, block_size in group.axes if len(pruned_indices) else ():
                if name in pruned_tensors:
                    entries = (pruned_indices[:, None] * block_size + np.arange(block_size)).ravel()
                    pruned_tensors[name] = np.delete(pruned_tensors[name], entries, axis)
        return pruned_tensors

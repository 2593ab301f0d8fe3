"""Tracing coupled channel groups with Torch-Pruning's dependency graph, in the cloud only."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch_pruning import DependencyGraph

from ce_models.layers import BATCH_NORM_TYPES
from ce_pruning.groups import NO_GROUP, ChannelCoupling, ChannelGroup, Layer

_WEIGHTED_LAYER_TYPES = nn.Conv2d | nn.Linear
_CHANNEL_TENSOR_NAMES = "weight", "bias", "running_mean", "running_var"


def trace_coupling(
    network: nn.Module,
    run_forward: Callable[[], tuple[Tensor, ...]],
    output_layers: list[nn.Module],
    aliases: Mapping[str, str] | None = None,
) -> ChannelCoupling:
    """Find the groups of channels that must be pruned together.

    `run_forward` passes one frame through every layer of `network`. `output_layers` keep their
    output widths. `aliases` maps the weight name of a placeholder layer to its name in the model
    file, where the biases are the last column.

    A depthwise convolution does not mix channels, so its input and output belong to one group. It
    counts as a writer of that group, and not as a reader.
    """
    names = {module: name for name, module in network.named_modules()}
    aliases, calls = aliases or {}, _record_layer_calls(network)
    with warnings.catch_warnings(), torch.enable_grad():
        # Torch-Pruning warns about parameters that belong to no layer.
        warnings.simplefilter("ignore")
        graph = DependencyGraph().build_dependency(
            network.requires_grad_(), (), forward_fn=lambda *_: run_forward(), verbose=False
        )

    # The graph's order differs between runs. Sort by module order, so that plans are reproducible.
    modules = list(names)
    group_layers = []
    for dependency_group in graph.get_all_groups(ignored_layers=list(output_layers)):
        members = [
            (dep.target.module, graph.is_out_channel_pruning_fn(dep.handler))
            for dep, _ in dependency_group
        ]
        writers = [m for m in modules if (m, True) in members]
        readers = [
            m for m in modules if (m, False) in members and isinstance(m, _WEIGHTED_LAYER_TYPES)
        ]
        group_layers.append((writers, readers))
    group_layers.sort(key=lambda layers: modules.index(layers[0][0]))

    groups = []
    sources: dict[nn.Module, int] = {}
    targets: dict[nn.Module, int] = {}
    for index, (writers, readers) in enumerate(group_layers):
        shapes = {m: m.get_parameter("weight").shape for m in (*writers, *readers)}
        width = shapes[writers[0]][0]
        axes = [
            (f"{names[m]}.{key}", 0, 1)
            for m in writers
            for key in _CHANNEL_TENSOR_NAMES
            if getattr(m, key, None) is not None
        ]
        axes += [(f"{names[m]}.weight", 1, shapes[m][1] // width) for m in readers]
        axes = [(aliases.get(name, name), axis, block) for name, axis, block in axes]
        groups.append(
            ChannelGroup(
                width,
                tuple(names[m] for m in writers if isinstance(m, BATCH_NORM_TYPES)),
                tuple(axes),
            )
        )
        sources |= dict.fromkeys(readers, index)
        targets |= dict.fromkeys(writers, index)
    call_order = list(calls)

    def create_layer(layer: nn.Module) -> Layer:
        (layer_input, macs), name = calls[layer], names[layer]
        weight, offset = f"{name}.weight", f"{name}.bias"
        if layer.bias is None:
            norm = next(
                m for m in call_order[call_order.index(layer) :] if isinstance(m, BATCH_NORM_TYPES)
            )
            offset = f"{names[norm]}.running_mean"
        return Layer(
            name,
            sources.get(layer, NO_GROUP),
            targets.get(layer, NO_GROUP),
            macs,
            convolution=isinstance(layer, nn.Conv2d),
            probe=next(names[m] for m in call_order if calls[m][0] is layer_input),
            weight=aliases.get(weight, weight),
            offset="" if weight in aliases else offset,
        )

    return ChannelCoupling(
        tuple(groups),
        tuple(create_layer(m) for m in call_order if isinstance(m, _WEIGHTED_LAYER_TYPES)),
    )


def _record_layer_calls(network: nn.Module) -> dict[nn.Module, tuple[Tensor, float]]:
    """Return a dict that forward passes fill, in call order, with each layer's input and MACs."""
    calls = {}

    def record_call(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls[layer] = inputs[0], float(output.numel() * layer.get_parameter("weight")[0].numel())

    for layer in network.modules():
        if isinstance(layer, _WEIGHTED_LAYER_TYPES | BATCH_NORM_TYPES):
            layer.register_forward_hook(record_call)
    return calls

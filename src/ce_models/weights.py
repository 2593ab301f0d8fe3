"""Loads and exports the tensors of a model file, whose shapes define the channel counts."""

import numpy as np
import torch
from torch import nn

from ce_core.errors import InputError
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY
from ce_core.formats.tensor_file import Tensors
from ce_models.layers import BATCH_NORM_TYPES


def load_frozen_weights[M: nn.Module](network: M, tensors: Tensors) -> M:
    """Load `tensors` into `network`, resize its layers to their pruned shapes, and freeze it."""
    state = {}
    for name, layer_tensor in network.state_dict(keep_vars=True).items():
        if name not in tensors:
            raise InputError(f"the model lacks the tensor {name!r}")
        shape = tensors[name].shape
        # Only channel counts may differ. An empty tensor is a placeholder for any shape.
        if layer_tensor.numel() and (len(shape), shape[2:]) != (
            layer_tensor.dim(),
            layer_tensor.shape[2:],
        ):
            raise InputError(
                f"the model's tensor {name!r} has shape {shape}, "
                f"which does not fit its layer's {tuple(layer_tensor.shape)}"
            )
        state[name] = torch.tensor(tensors[name], dtype=layer_tensor.dtype)
        layer_tensor.data = layer_tensor.new_empty(state[name].shape)
    network.load_state_dict(state)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.out_channels = len(layer.weight)
            layer.groups = layer.out_channels if layer.groups > 1 else 1  # depthwise or dense
            layer.in_channels = layer.groups * layer.weight.shape[1]
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
        elif isinstance(layer, BATCH_NORM_TYPES):
            layer.num_features = len(layer.weight)
    return network.eval().requires_grad_(False)


def export_weights(network: nn.Module) -> dict[str, np.ndarray]:
    """Weight matrices are stored at half precision, which halves the file."""
    tensors = {
        name: (tensor.half() if tensor.dim() > 1 and name != CLASS_WEIGHTS_KEY else tensor)
        for name, tensor in network.state_dict().items()
    }
    return {name: tensor.cpu().contiguous().numpy().copy() for name, tensor in tensors.items()}

"""Least-squares reconstruction of pruned channels.

Each pruned channel is predicted linearly from the retained ones, and the prediction is folded into
the layers that read it. This needs second moments only, and no gradients. A depthwise convolution
does not mix channels, so it is left as it is, and the next dense layer compensates.
"""

from collections.abc import Iterator

import numpy as np

from ce_core.formats.tensor_file import Tensors
from ce_pruning.groups import ChannelCoupling

# Ridge regularisation, as fractions of a channel's second moment and of the mean over channels.
_RIDGE_FACTOR, _MEAN_RIDGE_FACTOR = 1e-3, 1e-4


def get_probe_layers(coupling: ChannelCoupling) -> dict[str, int]:
    """Map each layer at whose input moments are collected to the group index of that input.

    Moments are (channels + 1, channels + 1) means of products. The last channel is a constant 1.
    """
    return {layer.probe: layer.source for layer in coupling.layers if layer.source >= 0}


def compute_residual_fractions(coupling: ChannelCoupling, moments: Tensors) -> np.ndarray:
    """(channels,) fraction of each channel's second moment that the others cannot predict.

    Only that fraction is lost when the channel is pruned and reconstructed.
    """

    def iterate_residual_fractions(group: int) -> Iterator[np.ndarray]:
        for name in (
            name for name, source in get_probe_layers(coupling).items() if source == group
        ):
            gram = _regularise_moments(moments[name])
            yield 1 / (np.diag(np.linalg.inv(gram)) * np.diag(gram))[:-1]

    return np.concatenate(
        [np.mean(list(iterate_residual_fractions(g)), 0) for g in range(len(coupling.groups))]
    )


def reconstruct_pruned_channels(
    coupling: ChannelCoupling,
    tensors: Tensors,
    moments: Tensors,
    previous_plan: np.ndarray,
    plan: np.ndarray,
) -> dict[str, np.ndarray]:
    """Like `ChannelCoupling.prune_tensors`, but the retained channels compensate for the rest."""
    updated_tensors = dict(tensors)
    for layer in coupling.layers:
        retained_mask = plan[previous_plan & (coupling.group_indices == layer.source)]
        if retained_mask.all():
            continue
        gram = _regularise_moments(moments[layer.probe])
        retained_indices = np.flatnonzero(retained_mask)
        pruned_indices = np.flatnonzero(~retained_mask)
        predictor_indices = np.append(retained_indices, len(retained_mask))
        prediction = np.linalg.solve(
            gram[np.ix_(predictor_indices, predictor_indices)],
            gram[np.ix_(predictor_indices, pruned_indices)],
        )

        parameters = tensors[layer.weight].astype(np.float32)
        weight = parameters if layer.offset else parameters[:, :-1]
        kernels = weight.reshape(len(weight), len(retained_mask), -1).copy()
        weight_update = prediction.astype(np.float32) @ kernels[:, pruned_indices]
        kernels[:, retained_indices] += weight_update[:, :-1]
        weight[...], constant = kernels.reshape(weight.shape), weight_update[:, -1].sum(1)
        if layer.offset:
            sign = -1 if layer.offset.endswith("running_mean") else 1
            updated_tensors[layer.offset] = updated_tensors[layer.offset] + sign * constant
        else:
            parameters[:, -1] += constant
        updated_tensors[layer.weight] = parameters.astype(tensors[layer.weight].dtype)
    return coupling.prune_tensors(updated_tensors, previous_plan, plan)


def _regularise_moments(moments: np.ndarray) -> np.ndarray:
    diagonal = np.diag(moments).astype(np.float64)
    return np.asarray(
        moments + np.diag(_RIDGE_FACTOR * diagonal + _MEAN_RIDGE_FACTOR * diagonal.mean())
    )

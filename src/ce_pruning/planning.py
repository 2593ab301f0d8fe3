"""Selecting the channels to prune next, given their ranks."""

from collections.abc import Callable

import numpy as np

from ce_pruning.groups import ChannelCoupling

CHANNEL_BLOCK_SIZE = 16
"""The int8 kernels process 16 channels at once, so pruning part of a block saves no time."""
MIN_WIDTH = 8

CostFunction = Callable[[np.ndarray], float]
"""Maps (groups,) widths to the cost of the network."""


def get_min_widths(coupling: ChannelCoupling) -> np.ndarray:
    return np.minimum(coupling.original_widths, MIN_WIDTH)


def plan_by_rank_per_cost(
    coupling: ChannelCoupling,
    plan: np.ndarray,
    ranks: np.ndarray,
    selection_metric: CostFunction,
    goal_metric: CostFunction,
    budget: float,
) -> np.ndarray:
    """Remove channel blocks until `goal_metric` is within `budget`.

    The block with the lowest rank per unit of `selection_metric` saved is removed first. `ranks`
    has one entry for each channel that `plan` retains.
    """
    plan, widths = plan.copy(), coupling.compute_widths(plan)
    channels = np.flatnonzero(plan)
    order = np.lexsort((-ranks, coupling.group_indices[channels]))
    group_boundaries = widths.cumsum()[:-1]
    sorted_channels, sorted_ranks = (
        np.split(channels[order], group_boundaries),
        np.split(ranks[order], group_boundaries),
    )
    while goal_metric(widths) > budget and (widths > MIN_WIDTH).any():
        candidates, current_cost = [], selection_metric(widths)
        for group in np.flatnonzero(widths > MIN_WIDTH):
            new_widths = widths.copy()
            new_widths[group] = max(
                (widths[group] - 1) // CHANNEL_BLOCK_SIZE * CHANNEL_BLOCK_SIZE, MIN_WIDTH
            )
            removed_rank = sorted_ranks[group][new_widths[group] : widths[group]].sum()
            # A group drops below one block only if whole blocks cannot reach the goal.
            candidates.append(
                (
                    new_widths[group] < CHANNEL_BLOCK_SIZE,
                    removed_rank / (current_cost - selection_metric(new_widths)),
                    group,
                    new_widths,
                )
            )
        *_, group, widths = min(candidates, key=lambda candidate: candidate[:3])
        plan[sorted_channels[group][widths[group] :]] = False
    return plan


def plan_by_lowest_rank(
    coupling: ChannelCoupling, plan: np.ndarray, ranks: np.ndarray, max_filters: float
) -> np.ndarray:
    """The paper's selection: remove the lowest-ranked filters until `max_filters` remain.

    Coupled filters are removed together. Each layer retains at least one, so that the network runs.
    """
    plan, widths = plan.copy(), coupling.compute_widths(plan)
    convolution_groups = {layer.target for layer in coupling.layers if layer.convolution}
    for channel in np.flatnonzero(plan)[np.argsort(ranks, kind="stable")]:
        if coupling.count_filters(widths) <= max_filters:
            break
        if (group := coupling.group_indices[channel]) in convolution_groups and widths[group] > 1:
            plan[channel] = False
            widths[group] -= 1
    return plan

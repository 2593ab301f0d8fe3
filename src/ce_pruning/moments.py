"""Collecting the second moments for channel reconstruction, during the ranking pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

# Rows are subsampled, since neighbouring cells of a large feature map are nearly redundant.
_MAX_ROWS_PER_BATCH = 1024


@contextmanager
def collect_moments(network: nn.Module, widths: dict[str, int]) -> Iterator[dict[str, Tensor]]:
    """Yield, for each layer in `widths`, the moments of its input summed over the batches."""
    sums: dict[str, Tensor] = {}

    def accumulate_moments(name: str, _layer: nn.Module, inputs: tuple[Tensor]) -> None:
        channels = inputs[0].detach().reshape(len(inputs[0]), widths[name], -1)
        rows = channels.transpose(1, 2).flatten(0, 1)
        rows = functional.pad(
            rows[:: len(rows) // _MAX_ROWS_PER_BATCH | 1].float(), (0, 1), value=1.0
        )
        with torch.autocast(rows.device.type, enabled=False):
            sums[name] = sums.get(name, 0) + rows.T @ rows / len(rows)

    with ExitStack() as hooks:
        for name in widths:
            layer = network.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(accumulate_moments, name)))
        yield sums

"""An in-process fleet for benchmarks and tests. It runs the same code as the nodes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.errors import InputError
from ce_pruning.averaging import merge_replies
from ce_pruning.blobs import BlobStore
from ce_pruning.data_partition import ClientDataset
from ce_pruning.rounds import RoundParameters, RoundReply, RoundRequest
from ce_pruning.uav import PruningClient


def run_local_round(
    edges: Sequence[Sequence[PruningClient]], round_request: RoundRequest, _timeout_seconds: float
) -> RoundReply:
    """Run the UAVs sequentially. They share the cloud's blob store."""

    def run_edge(uavs: Sequence[PruningClient]) -> RoundReply:
        replies, missing = [], {}
        for uav in uavs:
            if uav.name not in round_request.parameters.uavs:
                continue
            try:
                replies.append(uav.handle_request(round_request).validate_against(round_request))
            except InputError as error:
                missing[uav.name] = str(error)
        return merge_replies(round_request, replies, missing, {})

    return merge_replies(round_request, list(map(run_edge, edges)), {}, {}, in_cloud=True)


def create_local_fleet(
    data: Any,
    partitions: Sequence[np.ndarray],
    edge_count: int,
    cloud_directory: Path,
    **client_options: Any,
) -> list[list[PruningClient]]:
    """Create a UAV for each partition of `data`, grouped by edge.

    `client_options` are passed to `PruningClient`.
    """

    def load_dataset(
        indices: np.ndarray, _task: object, parameters: RoundParameters
    ) -> ClientDataset:
        return ClientDataset.from_indices(data, indices, use_holdout=parameters.holds_out)

    uavs = [
        PruningClient(
            f"uav{number}",
            BlobStore(cloud_directory / "files"),
            partial(load_dataset, indices),
            **client_options,
        )
        for number, indices in enumerate(partitions, 1)
    ]
    return [uavs[edge::edge_count] for edge in range(edge_count)]

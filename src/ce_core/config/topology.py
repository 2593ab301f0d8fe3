"""Converts a fleet's pruning section to node specifications for the cloud, edges and UAVs."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ce_core.config.deployment import NodeSpec, get_key_parameter, get_patch_directory
from ce_core.config.fleet import CLOUD_NODE_NAME, Fleet
from ce_core.config.settings import PruningSettings
from ce_core.errors import InputError
from ce_core.formats.tensor_file import compute_digest

PRUNING_NAMESPACE = "pruning"
RESULT_FILE_NAME = "result.json"
"""Written to the cloud node's work directory when a run completes."""


def get_work_directory(fleet: Fleet, node_name: str) -> Path:
    return fleet.output / PRUNING_NAMESPACE / node_name


def get_pruned_model_path(fleet: Fleet) -> Path:
    return fleet.pruning.out or fleet.output / "pruned.safetensors"


def get_original_model_path(fleet: Fleet) -> Path | None:
    """Return the model to prune, or None for the bundled model."""
    models = {view.model or fleet.model for view in fleet.views.values() if fleet.is_pruning_live}
    if len(models) > 1:
        raise InputError(
            "the views run different models; live pruning requires the same model in all"
        )
    return models.pop() if models else fleet.model


def get_node_hosts(fleet: Fleet) -> dict[str, str | None]:
    """Return each node's host by node name. A UAV that is a view runs on its detector's host."""
    hosts: dict[str, str | None] = {CLOUD_NODE_NAME: None}
    hosts |= {name: fleet.pruning.edges[name].host for name in fleet.uavs_by_edge}
    for name, uav in fleet.uavs.items():
        hosts[name] = fleet.views[name].host if fleet.is_pruning_live else uav.host
    return {name: host or fleet.ground_host for name, host in hosts.items()}


def create_pruning_specs(
    fleet: Fleet, node_names: Collection[str], namespace: str = PRUNING_NAMESPACE
) -> list[NodeSpec]:
    """Return the specifications of the nodes in `node_names`, which run on one host."""
    edge_names, uav_names = set(fleet.uavs_by_edge), set(fleet.uavs)
    for name in (edge_names & uav_names) | ({CLOUD_NODE_NAME} & (edge_names | uav_names)):
        raise InputError(f"two pruning nodes would be named {name}")
    hosts, pruning, uavs_by_edge = get_node_hosts(fleet), fleet.pruning, fleet.uavs_by_edge
    for name in set(node_names) - set(hosts):
        raise InputError(f"the fleet has no pruning node {name!r}, only {', '.join(hosts)}")
    cloud_parameters: dict[str, Any] = pruning.model_dump(include=set(PruningSettings.model_fields))
    cloud_parameters |= {f"edge.{edge}.uavs": uavs for edge, uavs in uavs_by_edge.items()}
    cloud_parameters |= {
        "model": str(get_original_model_path(fleet) or ""),
        "out": str(get_pruned_model_path(fleet)),
        "val": str(pruning.val or ""),
    }
    cloud_parameters |= {
        "edges": list(uavs_by_edge),
        "live": fleet.is_pruning_live,
        "preset": fleet.preset,
    }
    data_settings = pruning.data, pruning.skew, *(uav.data for uav in fleet.uavs.values())
    cloud_parameters["data_id"] = compute_digest({}, list(map(str, data_settings)))
    nodes = {
        CLOUD_NODE_NAME: (CLOUD_NODE_NAME, cloud_parameters | {"device": fleet.detector.device})
    }
    nodes |= {edge: ("edge", {"uavs": uavs}) for edge, uavs in uavs_by_edge.items()}

    uavs = fleet.uavs
    # In live pruning, each UAV gets as many threads as its view's detector.
    active_fraction = 1 if fleet.is_pruning_live else pruning.sample
    concurrent_count = min(len(set(node_names) & set(uavs)), round(active_fraction * len(uavs)))
    threads = max(len(os.sched_getaffinity(0)) // max(concurrent_count, 1), 1)
    partition_users = [name for name, uav in uavs.items() if not uav.data]
    edge_by_uav = {uav: edge for edge, names in uavs_by_edge.items() for uav in names}
    for name, edge in edge_by_uav.items():
        parameters: dict[str, Any] = {"data": str(uavs[name].data)}
        if fleet.is_pruning_live:
            parameters = {"patch_dir": str(get_patch_directory(fleet, name))}
        elif name in partition_users:
            parameters = {"data": str(pruning.data), "skew": pruning.skew}
            parameters |= {"share": partition_users.index(name), "shares": len(partition_users)}
        parameters |= {"edge": edge, "budget": uavs[name].budget, "device": fleet.detector.device}
        nodes[name] = "uav", parameters | {"threads": fleet.detector.threads or threads}
    for name, (_, parameters) in nodes.items():
        parameters |= {"folder": str(get_work_directory(fleet, name))} | get_key_parameter(fleet)
    return [
        NodeSpec(executable, name, namespace, parameters)
        for name, (executable, parameters) in nodes.items()
        if name in node_names
    ]

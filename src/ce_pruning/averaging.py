"""Merging replies, at an edge and again in the cloud. The result is independent of grouping."""

from collections.abc import Mapping, Sequence

import numpy as np

from ce_core.formats.tensor_file import Tensors
from ce_pruning.rounds import ResourceUsage, RoundReply, RoundRequest, select_calibration_tensors

_MIN_VARIANCE = 1e-12


def average_tensors(
    tensor_sets: Sequence[Tensors], sample_counts: Sequence[float]
) -> dict[str, np.ndarray]:
    """Average, weighted by `sample_counts`. Variances include the variance between the means."""
    weights = np.asarray(sample_counts, np.float64) / sum(sample_counts)

    def stack_tensors(name: str) -> np.ndarray:
        dtype = np.float32 if tensor_sets[0][name].dtype == np.float16 else np.float64
        return np.array([tensors[name] for tensors in tensor_sets], dtype)

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("p,p...", weights.astype(values.dtype), values))

    merged = {}
    for name, first_tensor in tensor_sets[0].items() if tensor_sets else ():
        value = compute_mean(stack_tensors(name))
        if name.endswith(".running_var"):
            means = stack_tensors(name.removesuffix("var") + "mean")
            value = (value + compute_mean((means - compute_mean(means)) ** 2)).clip(_MIN_VARIANCE)
        merged[name] = np.asarray(
            value if first_tensor.dtype.kind == "f" else value.round(), first_tensor.dtype
        )
    return merged


class ServerMomentum:
    """Nesterov momentum over FedAvg rounds. It amplifies updates that persist across rounds."""

    def __init__(self, coefficient: float) -> None:
        self._coefficient = coefficient
        self._velocities: dict[str, np.ndarray] = {}

    def apply_momentum(self, previous_tensors: Tensors, averaged_tensors: Tensors) -> Tensors:
        updated_tensors = dict(averaged_tensors)
        for name in (
            averaged_tensors.keys()
            - select_calibration_tensors(averaged_tensors, "statistics").keys()
            if self._coefficient
            else ()
        ):
            if averaged_tensors[name].dtype.kind == "f":
                step = averaged_tensors[name].astype(np.float32) - previous_tensors[name]
                self._velocities[name] = self._coefficient * self._velocities.get(name, 0) + step
                updated = averaged_tensors[name] + self._coefficient * self._velocities[name]
                updated_tensors[name] = updated.astype(averaged_tensors[name].dtype)
        return updated_tensors


def sum_resource_usage(*tables: Mapping[str, ResourceUsage]) -> dict[str, ResourceUsage]:
    total: dict[str, ResourceUsage] = {}
    for table in tables:
        total |= {name: total.get(name, ResourceUsage()) + usage for name, usage in table.items()}
    return total


def merge_replies(
    round_request: RoundRequest,
    replies: Sequence[RoundReply],
    missing: Mapping[str, str],
    traffic: Mapping[str, ResourceUsage],
    *,
    in_cloud: bool = False,
) -> RoundReply:
    """Weight by sample count, except that the cloud weights the paper's ranks equally per edge."""
    is_weighted = not (in_cloud and round_request.parameters.work == "signed_rank")
    metadata_list = [reply.metadata for reply in replies]
    non_empty_replies = [reply for reply in replies if reply.metadata.count]
    counts = [reply.metadata.count if is_weighted else 1 for reply in non_empty_replies]
    return RoundReply.from_request(
        round_request,
        average_tensors([reply.tensors for reply in non_empty_replies], counts)
        if non_empty_replies
        else {},
        count=sum(metadata.count for metadata in metadata_list),
        efforts=sum_resource_usage(traffic, *(metadata.efforts for metadata in metadata_list)),
        missing={
            **missing,
            **{n: reason for entry in metadata_list for n, reason in entry.missing.items()},
        },
        remarks={
            name: text for metadata in metadata_list for name, text in metadata.remarks.items()
        },
    )

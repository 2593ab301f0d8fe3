"""Dispatching rounds: client selection, retries without a quorum, and resource accounting."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ce_core.config.settings import PruningSettings
from ce_core.errors import InputError
from ce_core.formats.tensor_file import Tensors
from ce_pruning.averaging import merge_replies, sum_resource_usage
from ce_pruning.client_sampler import ClientSampler
from ce_pruning.rounds import (
    NO_RESPONSE_REASON,
    RoundParameters,
    RoundReply,
    RoundRequest,
    RoundType,
    compute_layout_hash,
)
from ce_pruning.state import PruningState

RoundTransport = Callable[[RoundRequest, float], RoundReply]
"""Sends a request to its UAVs, and merges the replies that arrive within a timeout in seconds."""

_MIN_ATTEMPTS, _RETRY_DELAY_SECONDS = 3, 0.5


class RoundDispatcher:
    """`expected_tensors` has the layout that replies must have. `parameters` go in the request."""

    def __init__(
        self,
        state: PruningState,
        settings: PruningSettings,
        uav_names: Sequence[str],
        send_request: RoundTransport,
        *,
        use_holdout: bool,
        save_checkpoint: Callable[[], None],
        log: Callable[[str], None],
    ) -> None:
        self._state = state
        self._timeout_seconds = settings.deadline
        self._send_request = send_request
        self._save_checkpoint, self._log = save_checkpoint, log
        self._common_parameters = {"seed": settings.seed, "holds_out": use_holdout}
        self.client_sampler = ClientSampler(
            uav_names, settings.sample, settings.quorum, settings.seed
        )
        self._registered_count = 0

    def register_clients(self, expected_tensors: Tensors) -> RoundReply:
        """Run the `roll_call` round, which finds the UAVs that are available."""
        reply = self.broadcast_round("roll_call", expected_tensors, self._timeout_seconds)
        self._record_missing_clients(missing := reply.metadata.missing)
        if not reply.metadata.count:
            raise InputError(": ".join(next(iter(missing.items()))))
        self.client_sampler.unresponsive_uavs = set(missing)
        self._registered_count = len(self.client_sampler.uav_names) - len(missing)
        return reply

    def broadcast_round(
        self,
        round_type: RoundType,
        expected_tensors: Tensors,
        timeout_seconds: float,
        **parameters: Any,
    ) -> RoundReply:
        """Run a round on all UAVs. Unresponsive ones are retried for one round timeout."""
        pending_uavs, retry_deadline = (
            self.client_sampler.uav_names,
            time.monotonic() + self._timeout_seconds,
        )
        replies: list[RoundReply] = []
        missing: dict[str, str] = {}
        while pending_uavs and (not replies or time.monotonic() < retry_deadline):
            round_request = self._create_request(
                round_type, pending_uavs, expected_tensors, parameters
            )
            replies.append(self._execute_request(round_request, timeout_seconds))
            missing = {name: reason for name, reason in missing.items() if name not in pending_uavs}
            missing |= replies[-1].metadata.missing
            pending_uavs = tuple(
                name for name, reason in missing.items() if reason == NO_RESPONSE_REASON
            )
        merged = merge_replies(round_request, replies, {}, {})
        return replace(merged, metadata=merged.metadata.model_copy(update={"missing": missing}))

    def run_round(
        self,
        round_type: RoundType,
        expected_tensors: Tensors,
        *,
        use_all_clients: bool,
        **parameters: Any,
    ) -> Tensors:
        """Run a round, and return the averaged tensors.

        The `samples` parameter is the total over all UAVs. Without a quorum, UAVs are sampled again
        for one round timeout, which leaves time to restart a node.
        """
        timeout_seconds, sample_count = self._timeout_seconds, parameters.get("samples", 0)
        parameters["seconds"] = min(
            parameters.get("seconds") or timeout_seconds, timeout_seconds / 2
        )
        retry_deadline = time.monotonic() + timeout_seconds
        for attempt in itertools.count(1):
            uavs = (
                self.client_sampler.uav_names
                if use_all_clients
                else self.client_sampler.sample_clients()
            )
            parameters["samples"] = math.ceil(
                sample_count / max(len(set(uavs) - self.client_sampler.unresponsive_uavs), 1)
            )
            reply = self._execute_request(
                self._create_request(round_type, uavs, expected_tensors, parameters),
                timeout_seconds,
            )
            self._record_missing_clients(missing := reply.metadata.missing)
            # An evaluation needs a quorum of all registered UAVs, so that the accuracy floor is not
            # checked on the data of a few.
            if self.client_sampler.check_quorum(
                uavs, missing, self._registered_count if round_type == "score" else 0
            ):
                return reply.tensors
            if attempt >= _MIN_ATTEMPTS and time.monotonic() > retry_deadline:
                break
            time.sleep(_RETRY_DELAY_SECONDS)
        causes = "; ".join(f"{name}: {reason}" for name, reason in missing.items())
        raise InputError(f"no quorum in {attempt} rounds ({causes}); restart to resume the run")

    def _create_request(
        self,
        round_type: RoundType,
        uav_names: tuple[str, ...],
        expected_tensors: Tensors,
        parameters: dict[str, Any],
    ) -> RoundRequest:
        record = self._state.record
        record.round += 1
        # Save the previous round's result, and reserve this round number.
        self._save_checkpoint()
        identifiers = {
            "run": record.run,
            "round": record.round,
            "work": round_type,
            "uavs": uav_names,
        }
        fields = (
            identifiers
            | {"layout": compute_layout_hash(expected_tensors)}
            | self._common_parameters
            | parameters
        )
        return RoundRequest(RoundParameters.model_validate(fields), self._state.current)

    def _execute_request(self, round_request: RoundRequest, timeout_seconds: float) -> RoundReply:
        record, reply = self._state.record, self._send_request(round_request, timeout_seconds)
        record.efforts = sum_resource_usage(record.efforts, reply.metadata.efforts)
        return reply

    def _record_missing_clients(self, missing: dict[str, str]) -> None:
        record = self._state.record
        for name, reason in missing.items():
            record.missed[name] = record.missed.get(name, 0) + 1
            if name not in self.client_sampler.unresponsive_uavs:
                self._log(f"round {record.round} excludes {name}: {reason}")

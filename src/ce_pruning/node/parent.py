"""The part of a cloud or edge node that sends a round to its children and gathers the replies."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ce_core.errors import InputError, format_error
from ce_pruning.averaging import merge_replies
from ce_pruning.node.link import PeerLink
from ce_pruning.node.round_context import RoundContext
from ce_pruning.rounds import (
    NO_RESPONSE_REASON,
    TIMEOUT_REASON,
    ResourceUsage,
    RoundReply,
    RoundRequest,
)

_RESEND_SECONDS = 3.0
# The timeout of one service call, as a fraction of the round's timeout, and its minimum.
_CALL_TIMEOUT_FRACTION, _MIN_CALL_TIMEOUT_SECONDS = 1 / 12, 3.0
_DISCOVERY_TIMEOUT_SECONDS = 0.5
# Children get this fraction of the remaining time. The rest is for uploading their replies.
_CHILD_TIME_FRACTION = 0.85


@dataclass
class _PendingReply:
    round_context: RoundContext
    received_event: threading.Event = field(default_factory=threading.Event)
    finish_request: Any = None


class RoundCoordinator:
    def __init__(
        self,
        link: PeerLink,
        uavs_by_child: Mapping[str, Sequence[str]],
        warn: Callable[[str, str], None],
    ) -> None:
        """`uavs_by_child` maps each child node to the UAVs that it replies for."""
        self._link, self._uavs_by_child, self._warn = link, uavs_by_child, warn
        self._pending_replies: dict[str, _PendingReply] = {}
        for child in uavs_by_child:
            link.connect_peer(child, "start_round")
        link.create_service("finish_round", self._on_finish_round)

    def gather_replies(
        self,
        round_request: RoundRequest,
        blob_name: str,
        round_context: RoundContext,
        *,
        in_cloud: bool = False,
    ) -> RoundReply:
        """Merge the replies that arrive by the deadline. `blob_name` is the encoded request."""
        sampled = set(round_request.parameters.uavs)
        requested_uavs = {
            c: child_uavs
            for c, uavs in self._uavs_by_child.items()
            if (child_uavs := sampled & set(uavs))
        }
        self._pending_replies = {child: _PendingReply(round_context) for child in requested_uavs}
        with ThreadPoolExecutor(max(len(requested_uavs), 1)) as pool:
            futures = {
                c: pool.submit(self._collect_reply, c, round_request, blob_name, round_context)
                for c in requested_uavs
            }
        self._pending_replies = {}
        replies: list[RoundReply] = []
        missing: dict[str, str] = {}
        for child, future in futures.items():
            try:
                replies.append(future.result())
            except (InputError, OSError) as error:
                missing |= dict.fromkeys(sorted(requested_uavs[child]), format_error(error)[:500])
                if round_request.parameters.work != "roll_call" and not round_context.is_cancelled:
                    self._warn(
                        child, f"round {round_request.parameters.round} excludes {child}: {error}"
                    )
        traffic = {}
        for child in self._uavs_by_child:
            sent_bytes, received_bytes = self._link.pop_byte_counts(child)
            traffic[child] = ResourceUsage(bytes_up=received_bytes, bytes_down=sent_bytes)
        return merge_replies(round_request, replies, missing, traffic, in_cloud=in_cloud)

    def _collect_reply(
        self, child: str, round_request: RoundRequest, blob_name: str, round_context: RoundContext
    ) -> RoundReply:
        link, pending_reply = self._link, self._pending_replies[child]
        if not link.wait_for_peer(child, _DISCOVERY_TIMEOUT_SECONDS):
            raise InputError(NO_RESPONSE_REASON)
        call_timeout_seconds = max(
            _CALL_TIMEOUT_FRACTION * round_context.timeout_seconds, _MIN_CALL_TIMEOUT_SECONDS
        )
        while not pending_reply.received_event.is_set():
            if not round_context.remaining_seconds:
                raise InputError(TIMEOUT_REASON)
            blob_fields = {"order": blob_name, "files": round_request.snapshot.blob_names}
            link.call_service(
                child,
                "start_round",
                round_context,
                call_timeout_seconds,
                seconds=_CHILD_TIME_FRACTION * round_context.remaining_seconds,
                **blob_fields,
            )
            round_context.wait_for_event(pending_reply.received_event, _RESEND_SECONDS)
        if pending_reply.finish_request.failure:
            raise InputError(pending_reply.finish_request.failure)
        reply = RoundReply.load(
            link.download_blob(child, pending_reply.finish_request.reply, round_context)
        ).validate_against(round_request)
        metadata = reply.metadata
        if {*metadata.efforts, *metadata.missing, *metadata.remarks} - {
            child,
            *self._uavs_by_child[child],
        }:
            raise InputError(f"malformed: the reply of {child} names UAVs that are not its own")
        return reply

    def _on_finish_round(self, request: Any, response: Any) -> None:
        round_id = request.round
        pending_reply = self._pending_replies.get(round_id.sender)
        if pending_reply is None or not pending_reply.round_context.matches_round(round_id):
            raise InputError(
                f"stale: no reply is expected for round {round_id.number} on that model"
            )
        if pending_reply.received_event.is_set():
            raise InputError(f"duplicate: round {round_id.number} already has a reply")
        pending_reply.finish_request, response.accepted = request, True
        pending_reply.received_event.set()

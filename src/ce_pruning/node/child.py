"""The part of an edge or UAV node that receives a round from its parent and replies to it."""

import math
import traceback
from collections.abc import Callable
from typing import Any

from ce_core.errors import InputError, format_error
from ce_pruning.node.link import PeerLink
from ce_pruning.node.round_context import RoundContext
from ce_pruning.rounds import RoundReply, RoundRequest
from ce_ros.worker import Worker

# Fraction of the round's timeout that is reserved for uploading the reply.
_REPLY_TIME_FRACTION = 0.1


class RoundWorker:
    def __init__(
        self,
        link: PeerLink,
        parent_name: str,
        handle_request: Callable[[RoundRequest, str, RoundContext], RoundReply],
    ) -> None:
        """`handle_request` gets the request, its blob name, and a context with an earlier deadline,
        which leaves time to reply."""
        self._link, self._parent_name, self._handle_request = link, parent_name, handle_request
        self._logger = link.node.get_logger()
        self._contexts: list[RoundContext] = []
        self._replied_context: RoundContext | None = None
        self._worker: Worker[tuple[Any, RoundContext, RoundContext]] = Worker(
            self._run_round, self._logger.error
        )
        link.connect_peer(parent_name, "finish_round")
        link.create_service("start_round", self._on_start_round)

    def get_status(self) -> dict[str, object]:
        return {"round": self._contexts[0].round.number if self._contexts else 0}

    def close(self) -> None:
        self._cancel_round()
        self._worker.close()

    def _cancel_round(self) -> None:
        for context in self._contexts:
            context.is_cancelled = True

    def _on_start_round(self, request: Any, response: Any) -> None:
        round_id, last_context = request.round, self._contexts[0] if self._contexts else None
        if round_id.sender != self._parent_name:
            raise InputError(f"sender={round_id.sender!r} is not the parent {self._parent_name!r}")
        if not 0 <= request.seconds < math.inf:
            raise InputError(
                f"malformed: seconds={request.seconds} must be finite and non-negative"
            )
        if not (last_context and last_context.matches_round(round_id)):
            if (
                last_context
                and last_context.round.run == round_id.run
                and round_id.number <= last_context.round.number
            ):
                raise InputError(f"stale: round {last_context.round.number} has already started")
            self._cancel_round()
            round_context, work_context = self._contexts = [
                RoundContext(
                    self._link.name,
                    round_id.run,
                    round_id.number,
                    round_id.model,
                    fraction * request.seconds,
                )
                for fraction in (1, 1 - _REPLY_TIME_FRACTION)
            ]
            self._worker.submit_item((request, round_context, work_context))
        # The parent was restarted and has lost the reply, so send it again.
        elif self._replied_context is last_context:
            self._replied_context = None
            self._worker.submit_item((request, last_context, last_context))
        response.accepted = True

    def _run_round(self, item: tuple[Any, RoundContext, RoundContext]) -> None:
        request, round_context, work_context = item
        if work_context is not round_context:
            self._reply_fields = self._compute_reply_fields(request, work_context)
        try:
            self._link.call_service(
                self._parent_name, "finish_round", round_context, **self._reply_fields
            )
        except InputError as error:
            if not round_context.is_cancelled and work_context is not round_context:
                self._logger.warning(
                    f"round {round_context.round.number}: the reply was not accepted: {error}"
                )
        self._replied_context = round_context

    def _compute_reply_fields(self, request: Any, work_context: RoundContext) -> dict[str, Any]:
        link = self._link
        blob_names = [*request.files, request.order]
        # The parent waits for a reply, so every failure is reported to it.
        try:
            link.blob_store.delete_all_except(blob_names)
            round_request = RoundRequest.load(
                [link.download_blob(self._parent_name, name, work_context) for name in blob_names][
                    -1
                ]
            )
            return {
                "reply": link.blob_store.write_blob(
                    self._handle_request(round_request, request.order, work_context).encode()
                )
            }
        except Exception as error:
            if not isinstance(error, InputError | OSError):
                self._logger.error(traceback.format_exc())
            return {"failure": format_error(error) or type(error).__name__}

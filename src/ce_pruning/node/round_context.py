"""The identity and deadline of one round, and service calls that respect that deadline."""

import threading
import time
from typing import Any

from cloud_edge import msg

from ce_core.errors import InputError
from ce_pruning.rounds import NO_RESPONSE_REASON, TIMEOUT_REASON
from ce_ros.calls import Caller

_POLL_SECONDS = 0.1
_RESEND_SECONDS = 2.0


class RoundContext:
    def __init__(
        self, sender: str, run_id: str, round_number: int, model_id: str, timeout_seconds: float
    ) -> None:
        self.round = msg.Round(sender=sender, run=run_id, number=round_number, model=model_id)
        self.timeout_seconds, self._deadline = timeout_seconds, time.monotonic() + timeout_seconds
        self.is_cancelled = False

    @property
    def remaining_seconds(self) -> float:
        return 0.0 if self.is_cancelled else max(self._deadline - time.monotonic(), 0.0)

    def matches_round(self, other: msg.Round) -> bool:
        current = self.round
        return bool(
            (other.run, other.number, other.model) == (current.run, current.number, current.model)
        )

    def wait_for_event(self, event: threading.Event, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while not event.wait(_POLL_SECONDS):
            if not self.remaining_seconds or time.monotonic() > deadline:
                return False
        return True

    def call_with_retries(
        self, caller: Caller, request: Any, timeout_seconds: float, sent_requests: list[Any]
    ) -> Any:
        """Return the first response. A request can be lost, so it is resent until then.

        Every attempt is appended to `sent_requests`.
        """
        response_event, deadline = threading.Event(), time.monotonic() + timeout_seconds
        futures: list[Any] = []
        try:
            while self.remaining_seconds and time.monotonic() < deadline:
                if caller.client.service_is_ready():
                    sent_requests.append(request)
                    futures.append(caller.call(request))
                    futures[-1].add_done_callback(lambda _: response_event.set())
                wait_seconds = min(_RESEND_SECONDS * len(futures), deadline - time.monotonic())
                if self.wait_for_event(response_event, wait_seconds):
                    return next(future for future in futures if future.done()).result()
        finally:
            for future in futures:
                future.cancel()
        raise InputError(NO_RESPONSE_REASON if self.remaining_seconds else TIMEOUT_REASON)

"""Services whose requests and responses are signed with the fleet's key.

A response contains the server's challenge. If the request lacked that challenge, the server has not
executed it, and the client sends it again with the challenge.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from rclpy.node import Node

from ce_core.errors import InputError, format_error
from ce_core.keys import Key
from ce_ros.authentication import (
    EnvelopeStamper,
    ReplayGuard,
    add_challenge,
    format_signature_error,
    has_valid_signature,
    sign_message,
)


def create_signed_service(
    node: Node,
    key: Key,
    service_type: Any,
    service_name: str,
    handler: Callable[[Any, Any], None],
    *,
    is_public: bool = False,
) -> None:
    """Create a service that calls `handler(request, response)` for authenticated requests.

    An `InputError` or `OSError` from `handler` is returned in `response.message`. With `is_public`,
    which is for read-only services, unauthenticated requests get an unsigned response.
    """
    replay_guard, signing_context = ReplayGuard(), node.resolve_service_name(service_name).encode()

    def run_handler(request: Any, response: Any) -> None:
        try:
            handler(request, response)
        except (InputError, OSError) as error:
            response.message = format_error(error)

    def handle_request(request: Any, response: Any) -> Any:
        is_signed = has_valid_signature(key, request, signing_context)
        has_challenge = is_signed and replay_guard.has_current_challenge(request.envelope)
        if is_signed and (not has_challenge or replay_guard.accept_sequence(request.envelope)):
            if has_challenge:
                run_handler(request, response)
            response.envelope.session = replay_guard.challenge
            sign_message(key, response, request.envelope.mac.tobytes())
        elif is_public:
            run_handler(request, response)
        else:
            response.message = "refused: " + (
                "duplicate request (replayed sequence number)"
                if is_signed
                else format_signature_error(key)
            )
        return response

    node.create_service(service_type, service_name, handle_request)


class Caller:
    """A thread-safe client of a signed service. An executor must be spinning the node."""

    def __init__(self, node: Node, key: Key, service_type: Any, service_name: str) -> None:
        self.client, self._key = node.create_client(service_type, service_name), key
        self._signing_context = node.resolve_service_name(service_name).encode()
        self._stamper, self._lock = EnvelopeStamper(), threading.Lock()
        self._challenges: tuple[int, ...] = ()

    @property
    def has_challenge(self) -> bool:
        """Whether a challenge is known. Before that no call executes, so a retry is safe."""
        return bool(self._challenges)

    def call(self, request: Any) -> "Future[Any]":
        """Return a future of the response or an `InputError`. Cancel it to stop waiting."""
        result: Future[Any] = Future()
        self._send_request(request, result)
        return result

    def _send_request(self, request: Any, result: "Future[Any]") -> None:
        with self._lock:
            audience = self._challenges
            self._stamper.stamp_envelope(request, audience)
            sign_message(self._key, request, self._signing_context)
            mac, pending = request.envelope.mac.tobytes(), self.client.call_async(request)

        def on_response(_pending: Any) -> None:
            response = pending.result()
            with suppress(InvalidStateError):  # the caller has cancelled the future
                if not has_valid_signature(self._key, response, mac):
                    result.set_exception(
                        InputError(f"the response is {format_signature_error(self._key)}")
                    )
                elif (challenge := response.envelope.session) in audience:
                    result.set_result(response)
                elif not result.cancelled():
                    self._challenges = add_challenge(self._challenges, challenge)
                    self._send_request(request, result)

        result.add_done_callback(lambda _: self.client.remove_pending_request(pending))
        pending.add_done_callback(on_response)

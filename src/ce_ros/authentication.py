"""HMAC signatures and replay protection for messages and service calls.

A receiver generates a random challenge (a nonce) at each start, and accepts only messages that
contain it. Messages recorded in an earlier run are therefore rejected, without trusted clocks or
persistent state. Within a run, each sender's sequence numbers must increase.
"""

import hmac
import itertools
import secrets
import struct
from array import array
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from ce_core.keys import Key

MAX_CHALLENGES = 4
_MAX_SENDERS = 4096
_FLOAT_PACKERS = {"float": struct.Struct("<f").pack, "double": struct.Struct("<d").pack}


def sign_message(key: Key, message: Any, signing_context: bytes) -> None:
    """Set `message.envelope.mac`. `signing_context` binds it to one topic, service or request."""
    message.envelope.mac = array("B", _compute_mac(key, message, signing_context))


def has_valid_signature(key: Key, message: Any, signing_context: bytes) -> bool:
    return hmac.compare_digest(
        message.envelope.mac.tobytes(), _compute_mac(key, message, signing_context)
    )


def format_signature_error(key: Key) -> str:
    return f"not signed with this fleet's key; every host needs the same {key.path}"


class EnvelopeStamper:
    """Fills the envelopes of one message stream. Send the messages in the order of stamping."""

    def __init__(self) -> None:
        self._session, self._sequence = secrets.randbits(64), itertools.count(1)

    def stamp_envelope(self, message: Any, challenges: Iterable[int]) -> None:
        envelope = message.envelope
        envelope.session, envelope.sequence = self._session, next(self._sequence)
        envelope.audience = array("Q", challenges)


class ReplayGuard:
    """Holds a receiver's challenge, and the last accepted sequence number of each sender."""

    def __init__(self) -> None:
        self.challenge, self._last_sequence_by_session = secrets.randbits(64), dict[int, int]()

    def has_current_challenge(self, envelope: Any) -> bool:
        # Evicting one sender would allow a replay of its messages, so renew the challenge instead.
        if len(self._last_sequence_by_session) >= _MAX_SENDERS:
            self.challenge, self._last_sequence_by_session = secrets.randbits(64), {}
        return self.challenge in envelope.audience

    def accept_sequence(self, envelope: Any) -> bool:
        """Record the sequence number, and return whether it exceeds the sender's previous one."""
        if is_new := envelope.sequence > self._last_sequence_by_session.get(envelope.session, 0):
            self._last_sequence_by_session[envelope.session] = envelope.sequence
        return bool(is_new)


def add_challenge(challenges: tuple[int, ...], challenge: int) -> tuple[int, ...]:
    """Return `challenges` with `challenge` first, limited to `MAX_CHALLENGES`.

    Older challenges are retained, because a topic may have a second subscriber, and a greeting may
    be a replay.
    """
    return (challenge, *(previous for previous in challenges if previous != challenge))[
        :MAX_CHALLENGES
    ]


def _compute_mac(key: Key, message: Any, signing_context: bytes) -> bytes:
    """Compute the MAC over the field values. The serialised bytes contain arbitrary padding."""
    parts = [type(message).__name__.encode(), signing_context]
    _encode_fields(message, parts)
    lengths = array("Q", [len(parts), *map(len, parts)])
    return key.compute_mac(b"".join([lengths.tobytes(), *parts]))


def _encode_fields(message: Any, parts: list[bytes]) -> None:
    for name, field_type in _get_signed_fields(message.__class__):
        value = getattr(message, name)
        if field_type in _FLOAT_PACKERS:
            parts.append(_FLOAT_PACKERS[field_type](value))
        elif isinstance(value, str):
            parts.append(value.encode())
        elif isinstance(value, int | np.integer | np.bool_):
            parts.append(b"%d" % int(value))
        elif isinstance(value, array | np.ndarray):
            parts.append(value.tobytes())
        elif isinstance(value, list | tuple):
            parts.append(b"%d" % len(value))
            for item in value:
                if isinstance(item, str):
                    parts.append(item.encode())
                else:
                    _encode_fields(item, parts)
        else:
            _encode_fields(value, parts)


@cache
def _get_signed_fields(message_type: Any) -> list[tuple[str, str]]:
    return [
        field for field in message_type.get_fields_and_field_types().items() if field[0] != "mac"
    ]

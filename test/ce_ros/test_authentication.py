from dataclasses import replace
from pathlib import Path

import numpy as np
from cloud_edge import msg, srv
from hypothesis import given
from hypothesis import strategies as st
from rclpy.serialization import deserialize_message, serialize_message

from builders import make_observation
from ce_core.keys import Key
from ce_ros import authentication, messages
from ce_ros.authentication import EnvelopeStamper, ReplayGuard, has_valid_signature, sign_message
from flights import make_viewpoint

KEY = Key(Path("key"))


def stamp_and_sign(message, signing_context=b"topic"):
    EnvelopeStamper().stamp_envelope(message, [1, 2])
    sign_message(KEY, message, signing_context)
    return message


def make_signed_observation():
    observation = make_observation("a", ([1, 2, 30, 40], "jet", 0.9), ([5, 6, 70, 80], "prop", 0.4))
    observation = replace(observation, viewpoint=make_viewpoint(3, 4, 100))
    return stamp_and_sign(
        messages.pack_observation(observation, messages.make_header(10**9 + 7, "camera"))
    )


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.floats(-1e30, 1e30))
def test_deserialised_signature_is_valid_only_for_its_key_and_context(text, number):
    for message in (
        stamp_and_sign(srv.StartRound.Request(order=text, files=[text, ""], seconds=number)),
        stamp_and_sign(msg.Transfer(view=text, deficit=number, action=2**64 - 1)),
        make_signed_observation(),
    ):
        received = deserialize_message(serialize_message(message), type(message))
        assert has_valid_signature(KEY, received, b"topic")
        assert not has_valid_signature(KEY, received, b"other")
        assert not has_valid_signature(Key(KEY.path), received, b"topic")


def test_changing_any_field_byte_invalidates_the_signature():
    original = make_signed_observation()
    data, changed_count = serialize_message(original), 0
    for index in range(4, len(data)):
        try:
            corrupted = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
            received = deserialize_message(corrupted, msg.Observation)
        except Exception:
            continue
        is_changed = str(received) != str(deserialize_message(data, msg.Observation))
        assert not (is_changed and has_valid_signature(KEY, received, b"topic"))
        changed_count += is_changed
    assert changed_count > len(data) / 2


def test_moving_text_between_fields_invalidates_the_signature():
    message = stamp_and_sign(msg.Transfer(remedy="ab", class_name="c"))
    message.remedy, message.class_name = "a", "bc"
    assert not has_valid_signature(KEY, message, b"topic")


def test_replays_are_rejected_when_the_sender_limit_is_exceeded(monkeypatch):
    monkeypatch.setattr(authentication, "_MAX_SENDERS", 4)
    rng, replay_guard = np.random.default_rng(0), ReplayGuard()
    senders = [EnvelopeStamper() for _ in range(9)]
    accepted = []

    def accept_message(message):
        return replay_guard.has_current_challenge(
            message.envelope
        ) and replay_guard.accept_sequence(message.envelope)

    for _ in range(300):
        senders[rng.integers(9)].stamp_envelope(message := msg.Transfer(), [replay_guard.challenge])
        accepted += [message] * accept_message(message)
        assert not accept_message(accepted[rng.integers(len(accepted))])
    assert len(accepted) > 200

"""Topics whose messages are signed with the fleet's key. They are not encrypted."""

import threading
import time
from collections.abc import Callable
from typing import Any

from cloud_edge import msg
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.subscription import Subscription

from ce_core.errors import InputError
from ce_core.keys import Key
from ce_ros.authentication import (
    EnvelopeStamper,
    ReplayGuard,
    add_challenge,
    format_signature_error,
    has_valid_signature,
    sign_message,
)
from ce_ros.messages import QUEUE_DEPTH

GREETING_TOPIC = "/cloud_edge/greetings"
_GREETING_INTERVAL_SECONDS = 1.0
# For this long after a start, messages with an outdated challenge are dropped without a warning.
_STARTUP_GRACE_SECONDS = 10.0


class Post:
    """Creates a node's signed publishers and subscriptions, for message types with an envelope."""

    def __init__(
        self,
        node: Node,
        key: Key,
        on_warning: Callable[[str, str], None] = lambda category, text: None,
    ) -> None:
        self._node, self.key, self._on_warning = node, key, on_warning
        self._replay_guard, self._greeting = ReplayGuard(), msg.Greeting()
        self.challenges_by_topic: dict[str, tuple[int, ...]] = {}
        """The challenges of each topic's subscribers."""
        self.rejected_count = 0
        self._start_seconds = self._last_greeting_seconds = time.monotonic()
        latched = {"durability": DurabilityPolicy.TRANSIENT_LOCAL}
        self._greeting_publisher = node.create_publisher(
            msg.Greeting, GREETING_TOPIC, QoSProfile(depth=1, **latched)
        )
        node.create_subscription(
            msg.Greeting, GREETING_TOPIC, self._on_greeting, QoSProfile(depth=1024, **latched)
        )

    def publisher(self, message_type: type, topic: str) -> "SignedPublisher":
        return SignedPublisher(self, self._node.create_publisher(message_type, topic, QUEUE_DEPTH))

    def create_subscription(
        self, message_type: type, topic: str, callback: Callable[[Any], None]
    ) -> Subscription:
        """Call `callback` with each authenticated message.

        An `InputError` from `callback` is reported as a warning, like an authentication failure.
        """
        resolved_topic = self._node.resolve_topic_name(topic)

        def receive_message(message: Any) -> None:
            try:
                if self._authenticate_message(message, resolved_topic):
                    callback(message)
            except InputError as error:
                self.rejected_count += 1
                self._on_warning(
                    f"refused {resolved_topic}", f"message on {resolved_topic} refused: {error}"
                )

        if resolved_topic in self._greeting.topics:
            # Resubscription: a new challenge rejects the messages sent while unsubscribed.
            self._replay_guard, self._start_seconds = ReplayGuard(), time.monotonic()
        else:
            self._greeting.topics.append(resolved_topic)
        self._publish_greeting()
        return self._node.create_subscription(message_type, topic, receive_message, QUEUE_DEPTH)

    def _authenticate_message(self, message: Any, topic: str) -> bool:
        envelope, now = message.envelope, time.monotonic()
        if not has_valid_signature(self.key, message, topic.encode()):
            raise InputError(format_signature_error(self.key))
        if not self._replay_guard.has_current_challenge(envelope):
            if now - self._last_greeting_seconds > _GREETING_INTERVAL_SECONDS:
                self._publish_greeting()
            if not envelope.audience or now - self._start_seconds < _STARTUP_GRACE_SECONDS:
                return False
            raise InputError("outdated challenge (signed for an earlier run of this node)")
        if not self._replay_guard.accept_sequence(envelope):
            raise InputError(f"duplicate message (replayed sequence={envelope.sequence})")
        return True

    def _publish_greeting(self) -> None:
        self._greeting.envelope.session = self._replay_guard.challenge
        self._last_greeting_seconds = time.monotonic()
        sign_message(self.key, self._greeting, b"")
        self._greeting_publisher.publish(self._greeting)

    def _on_greeting(self, greeting: msg.Greeting) -> None:
        for topic in greeting.topics if has_valid_signature(self.key, greeting, b"") else ():
            challenges = self.challenges_by_topic.get(topic, ())
            self.challenges_by_topic[topic] = add_challenge(challenges, greeting.envelope.session)


class SignedPublisher:
    """A thread-safe publisher that stamps and signs each message."""

    def __init__(self, post: Post, publisher: Any) -> None:
        self._post, self._publisher, self._topic = post, publisher, publisher.topic_name
        self._stamper, self._lock = EnvelopeStamper(), threading.Lock()

    @property
    def ready(self) -> bool:
        """Whether an authenticated subscriber exists. Messages published before that are lost."""
        return self._topic in self._post.challenges_by_topic and bool(self.get_subscription_count())

    def get_subscription_count(self) -> int:
        return int(self._publisher.get_subscription_count())

    def publish(self, message: Any) -> None:
        with self._lock:
            self._stamper.stamp_envelope(
                message, self._post.challenges_by_topic.get(self._topic, ())
            )
            sign_message(self._post.key, message, self._topic.encode())
            self._publisher.publish(message)

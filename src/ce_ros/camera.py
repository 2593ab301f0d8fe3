"""Camera subscriptions that adapt to the publisher's message type (raw or compressed) and QoS."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import SubscriptionEventCallbacks
from rclpy.utilities import get_rmw_implementation_identifier
from sensor_msgs.msg import CompressedImage, Image

from ce_ros.diagnostics import Diagnostics
from ce_ros.messages import to_nanoseconds
from ce_ros.middleware import PROFILE_VARIABLES
from ce_ros.node_process import create_periodic_timer

_FRAME_TIMEOUT_SECONDS = 5.0
_MAX_CLOCK_SKEW_SECONDS = 10.0
# Leaves space for large frames that are still arriving in fragments. Only the newest is processed.
_QUEUE_DEPTH = 5
_BUFFER_OVERFLOW_HINT = (
    "large best-effort frames overflow the default DDS buffers: make the camera reliable, or give "
    "both it and this node share/cloud_edge/config/loopback.xml as "
    + " and ".join(PROFILE_VARIABLES)
)


class CameraSubscriber:
    """Passes frames from `image` or `image/compressed` to `on_frame`, and warns of bad input."""

    def __init__(
        self,
        node: Node,
        view: str,
        reliability: str,
        diagnostics: Diagnostics,
        on_frame: Callable[[Image | CompressedImage], None],
    ) -> None:
        self._node, self._view, self._reliability = node, view, reliability
        self._diagnostics, self._on_frame = diagnostics, on_frame
        self._raw_topic = node.resolve_topic_name("image")
        self._compressed_topic = node.resolve_topic_name("image/compressed")
        if self._compressed_topic == node.resolve_topic_name("image/compressed", only_expand=True):
            self._compressed_topic = f"{self._raw_topic}/compressed"
        self._subscriptions: dict[str, Any] = {}
        self._recent_frames: deque[tuple[int, str]] = deque(maxlen=2 * _QUEUE_DEPTH)
        self._has_duplicate_stream = False
        self._last_frame_seconds = time.monotonic()
        self.lost_frame_count = 0
        """Number of frames that were published but not received."""
        self._timer = create_periodic_timer(node, 0.2, self._update_subscriptions)
        self._update_subscriptions()

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        for topic in list(self._subscriptions):
            self._unsubscribe(topic)

    def _update_subscriptions(self) -> None:
        raw_publishers = self._node.get_publishers_info_by_topic(self._raw_topic)
        compressed_publishers = self._node.get_publishers_info_by_topic(self._compressed_topic)
        is_compressed = any(info.topic_type.endswith("/CompressedImage") for info in raw_publishers)
        self._subscribe(
            self._raw_topic, CompressedImage if is_compressed else Image, raw_publishers
        )
        seconds_since_frame = time.monotonic() - self._last_frame_seconds
        # image_transport publishes each frame both raw and compressed, but compresses only while
        # that topic has a subscriber.
        self._has_duplicate_stream &= (
            bool(raw_publishers) and seconds_since_frame < _FRAME_TIMEOUT_SECONDS
        )
        if self._has_duplicate_stream or self._raw_topic.endswith("/compressed"):
            self._unsubscribe(self._compressed_topic)
        else:
            self._subscribe(self._compressed_topic, CompressedImage, compressed_publishers)

        if seconds_since_frame >= _FRAME_TIMEOUT_SECONDS:
            publishers = raw_publishers + compressed_publishers
            node_names = [
                f"{info.node_namespace.rstrip('/')}/{info.node_name}" for info in publishers
            ]
            text = (
                f"no frame for {seconds_since_frame:.0f} s "
                f"on {' or '.join(sorted(self._subscriptions))}; "
                f"publishers: {', '.join(node_names) or 'none'}"
            )
            if not publishers:
                text += f"; {self._describe_discovery()}"
            self._diagnostics.report_warning(
                "frame timeout",
                f"{text}; {_BUFFER_OVERFLOW_HINT}"
                if _has_best_effort_publisher(raw_publishers)
                else text,
            )

    def _describe_discovery(self) -> str:
        return (
            f"this node uses {get_rmw_implementation_identifier()} in domain "
            f"{self._node.context.get_domain_id()}, and may not discover a camera on another "
            "middleware (Cyclone DDS, Zenoh) or domain: give both the same RMW_IMPLEMENTATION and "
            "ROS_DOMAIN_ID, with `transport: system` in the fleet file unless that is Fast DDS"
        )

    def _subscribe(self, topic: str, message_type: type, publishers: list[Any]) -> None:
        """Create or replace the subscription to `topic`, so that it matches `publishers`.

        In `auto` mode it starts as reliable. That matches no best-effort publisher, so the switch
        to best effort discards no queued frame.
        """
        subscription = self._subscriptions.get(topic)
        if subscription is not None and not publishers:
            return
        is_automatic = self._reliability == "auto"
        is_best_effort = (
            _has_best_effort_publisher(publishers)
            if is_automatic
            else self._reliability == "best_effort"
        )
        policy = ReliabilityPolicy.BEST_EFFORT if is_best_effort else ReliabilityPolicy.RELIABLE
        if (
            subscription
            and subscription.msg_type == message_type
            and subscription.qos_profile.reliability == policy
        ):
            return
        self._unsubscribe(topic)
        last_sequence = 0

        def receive_message(message: Any, info: dict[str, Any]) -> None:
            nonlocal last_sequence
            sequence = info["publication_sequence_number"] or 0
            if (
                last_sequence
                and sequence > last_sequence + 1
                and self._node.count_publishers(topic) == 1
            ):
                self.lost_frame_count += sequence - last_sequence - 1
                if is_best_effort:
                    self._diagnostics.report_warning(
                        "lost",
                        f"{self.lost_frame_count} frames lost on {topic}; {_BUFFER_OVERFLOW_HINT}",
                    )
            last_sequence = sequence
            self._on_message(topic, message)

        self._subscriptions[topic] = self._node.create_subscription(
            message_type,
            topic,
            receive_message,
            QoSProfile(depth=_QUEUE_DEPTH, reliability=policy),
            # The default callbacks would warn of a QoS mismatch that `auto` is about to resolve.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=not is_automatic),
        )

    def _unsubscribe(self, topic: str) -> None:
        if topic in self._subscriptions:
            self._node.destroy_subscription(self._subscriptions.pop(topic))

    def _on_message(self, topic: str, message: Image | CompressedImage) -> None:
        self._last_frame_seconds = time.monotonic()
        stamp_ns = to_nanoseconds(message.header.stamp)
        other_topic = self._raw_topic if topic == self._compressed_topic else self._compressed_topic
        if stamp_ns and (stamp_ns, other_topic) in self._recent_frames:
            self._has_duplicate_stream = True
            return
        self._recent_frames.append((stamp_ns, topic))
        self._on_frame(message)

        now_ns = self._node.get_clock().now().nanoseconds
        if not stamp_ns:
            self._diagnostics.report_warning(
                "stamp", f"view {self._view}: frames on {topic} have zero stamps"
            )
        elif now_ns and abs(stamp_ns - now_ns) > _MAX_CLOCK_SKEW_SECONDS * 1e9:
            self._diagnostics.report_warning(
                "skew",
                f"view {self._view}: stamps on {topic} are skewed by "
                f"{(stamp_ns - now_ns) / 1e9:+.0f} s from this node's clock; "
                "for a bag, set use_sim_time",
            )


def _has_best_effort_publisher(publishers: list[Any]) -> bool:
    return any(info.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT for info in publishers)

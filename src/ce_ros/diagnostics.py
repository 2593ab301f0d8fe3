"""Publishes a node's status on /diagnostics at 1 Hz (REP 107), and logs its warnings."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from ce_ros.node_process import create_periodic_timer

_WARNING_LIFETIME_SECONDS = 3.0
_LOG_INTERVAL_SECONDS = 30.0
_MAX_WARNING_CATEGORIES = 32


@dataclass
class _Warning:
    text: str
    last_reported_seconds: float
    last_logged_seconds: float


class Diagnostics:
    def __init__(self, node: Node, get_values: Callable[[], Mapping[str, object]]) -> None:
        self._node, self._get_values = node, get_values
        self._lock = threading.Lock()
        self._warnings: dict[str, _Warning] = {}
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        create_periodic_timer(node, 1.0, self._publish_status)

    def report_warning(self, category: str, text: str) -> None:
        """Call on every occurrence. Each `category` is logged at most once every 30 s."""
        now = time.monotonic()
        with self._lock:
            if category in self._warnings:
                self._warnings[category].text = text
                self._warnings[category].last_reported_seconds = now
            elif len(self._warnings) < _MAX_WARNING_CATEGORIES:
                self._warnings[category] = _Warning(text, now, now)
                self._node.get_logger().warning(text)

    def _publish_status(self) -> None:
        values = [KeyValue(key=key, value=str(value)) for key, value in self._get_values().items()]
        now = time.monotonic()
        with self._lock:
            warnings = [
                warning.text
                for warning in self._warnings.values()
                if now - warning.last_reported_seconds < _WARNING_LIFETIME_SECONDS
            ]
            self._warnings = {
                category: warning
                for category, warning in self._warnings.items()
                if now - warning.last_logged_seconds < _LOG_INTERVAL_SECONDS
            }
        status = DiagnosticStatus(
            level=DiagnosticStatus.WARN if warnings else DiagnosticStatus.OK,
            name=self._node.get_fully_qualified_name(),
            message="; ".join(warnings) or "ok",
            hardware_id=self._node.get_namespace(),
            values=values,
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

"""The patching side of an active detector: labels, transfer requests and periodic reviews."""

import threading
import time
from collections import deque

from cloud_edge import msg
from rclpy.node import Node

from ce_core.errors import format_error
from ce_core.protocols import PatchReport, Transfer
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.node.publishers import DetectorPublishers
from ce_detector.patching.rollback_monitor import REVIEW_PERIOD_SECONDS
from ce_detector.patching.trainer_process import WorkerProcess
from ce_ros import messages
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import create_periodic_timer
from ce_ros.post import Post
from ce_ros.worker import Worker


class PatchingSession:
    """Runs transfers and reviews in two worker threads, from activation until `close`."""

    def __init__(
        self,
        node: Node,
        view: AdaptiveView,
        *,
        post: Post,
        publishers: DetectorPublishers,
        diagnostics: Diagnostics,
        training_process: WorkerProcess,
    ) -> None:
        self._node, self._view, self._training_process = node, view, training_process
        self._publishers, self._diagnostics = publishers, diagnostics
        self.training_patch_type = ""
        """The type of the patch that is being trained, or empty."""
        self._cancellations: deque[tuple[int, threading.Event]] = deque(maxlen=messages.QUEUE_DEPTH)
        """The action id of each recent request, and the event that cancels it."""
        self._reports: deque[PatchReport] = deque(maxlen=messages.QUEUE_DEPTH)
        self._next_review_time = 0.0
        log_error = node.get_logger().error
        self._transfer_worker = Worker(self._run_transfer, log_error, messages.QUEUE_DEPTH)
        self._review_worker: Worker[None] = Worker(self._review_patches, log_error)
        self._review_timer = create_periodic_timer(
            node, REVIEW_PERIOD_SECONDS, lambda: self._review_worker.submit_item(None)
        )
        self._subscriptions = [
            post.create_subscription(msg.Labels, "labels", self._on_labels),
            post.create_subscription(msg.Transfer, "transfer", self._on_transfer),
        ]

    def close(self) -> None:
        self._node.destroy_timer(self._review_timer)
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)
        self._transfer_worker.close()
        self._review_worker.close()

    def _on_labels(self, message: msg.Labels) -> None:
        self._view.cache.add_labels(messages.unpack_labels(message))
        if self._publishers.patch_report.get_subscription_count():
            self._training_process.start()

    def _on_transfer(self, message: msg.Transfer) -> None:
        """The policy repeats a request, or its cancellation, until it receives the report."""
        request = messages.unpack_transfer(message)
        cancellation = dict(self._cancellations).get(request.action) if request.action else None
        is_new = cancellation is None
        cancellation = cancellation or threading.Event()
        if request.cancel:
            cancellation.set()
        if is_new:
            self._cancellations.append((request.action, cancellation))
            self._transfer_worker.submit_item((request, cancellation))
        for report in list(self._reports):
            if report.action == request.action:
                self._publishers.patch_report.publish(messages.pack_report(report))

    def _run_transfer(self, item: tuple[Transfer, threading.Event]) -> None:
        request, cancellation = item
        self.training_patch_type = request.remedy
        try:
            report = self._view.run_transfer(request, cancellation)
        finally:
            self.training_patch_type = ""
        self._publishers.publish_report(report)
        if request.action:
            self._reports.append(report)

    def _review_patches(self, _tick: None) -> None:
        """Pauses for as long as each review took, so that reviews take at most half the time."""
        if (start_time := time.monotonic()) < self._next_review_time:
            return
        try:
            if report := self._view.review_patches():
                self._publishers.publish_report(report)
        except OSError as error:
            self._diagnostics.report_warning(
                "review", f"patches not reviewed: {format_error(error)}"
            )
        end_time = time.monotonic()
        self._next_review_time = end_time + (end_time - start_time)

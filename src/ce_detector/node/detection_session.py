"""The frame path of an active detector: camera images in, detections and observations out."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from ce_core.drawing import draw_detections
from ce_core.errors import InputError
from ce_core.frame_throttling import FrameThrottle
from ce_core.geometry.pose_buffer import MAX_GAP_SECONDS
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.frame_processor import FrameProcessor, InferenceResult
from ce_detector.node.parameters import Parameters
from ce_detector.node.publishers import DetectorPublishers
from ce_ros import messages
from ce_ros.camera import CameraSubscriber
from ce_ros.diagnostics import Diagnostics
from ce_ros.images import to_image_message, to_rgb
from ce_ros.navigation import NavigationSubscriber
from ce_ros.worker import Worker

_RATE_WINDOW_SECONDS = 3.0
_MAX_FRAMES_AWAITING_POSE = 64
_DUTY_CYCLE_WHILE_TRAINING = 0.5
"""The fraction of the time that frames may use. The rest is reserved for the requested patch."""


class DetectionSession:
    """Processes the camera's frames in a worker thread, from activation until `close`."""

    def __init__(
        self,
        node: Node,
        view: AdaptiveView,
        settings: Parameters,
        *,
        publishers: DetectorPublishers,
        diagnostics: Diagnostics,
        get_training_patch_type: Callable[[], str],
    ) -> None:
        """`get_training_patch_type` returns an empty string while no patch is being trained."""
        self._node, self._view = node, view
        self._publishers, self._diagnostics = publishers, diagnostics
        self._get_training_patch_type = get_training_patch_type
        # Frame ids start at the current time, so labels from before a restart match no new frame.
        self._frame_processor = FrameProcessor(view, settings, settings, time.time_ns())
        self._frame_throttle, self._pack_detections = FrameThrottle(), messages.DetectionPacker()
        self._latency_samples: deque[tuple[float, float]] = deque(maxlen=1000)
        """The completion time and the latency of each recent frame, in seconds."""
        self._processed_count = self._rejected_count = self._throttled_count = 0
        self._missing_pose_count = self._dropped_while_training_count = 0
        # The arrival times of the last frame that was queued, and of the last that was processed.
        self._last_accepted_time = self._last_processed_time = 0.0
        log_error = node.get_logger().error
        self._frame_worker = Worker(self._process_frame, log_error)
        self._observation_worker = Worker(
            self._publish_observation, log_error, _MAX_FRAMES_AWAITING_POSE
        )
        pose_buffer = self._frame_processor.pose_buffer
        self._navigation = pose_buffer and NavigationSubscriber(node, pose_buffer, diagnostics)
        self._camera = CameraSubscriber(
            node, view.name, settings.reliability, diagnostics, self._on_frame
        )

    def close(self) -> None:
        self._camera.close()
        self._frame_worker.close()
        self._observation_worker.close()
        if self._navigation:
            self._navigation.close()

    def get_status(self) -> dict[str, object]:
        window_start_time = time.monotonic() - _RATE_WINDOW_SECONDS
        latencies = [
            latency
            for completion_time, latency in list(self._latency_samples)
            if completion_time > window_start_time
        ]
        model = self._view.detector.model
        return {
            "rate_hz": f"{len(latencies) / _RATE_WINDOW_SECONDS:.1f}",
            "latency_ms": f"{1000 * statistics.median(latencies):.1f}" if latencies else "",
            "frames": self._processed_count,
            "dropped": self._count_skipped_frames() + self._camera.lost_frame_count,
            "dropped_while_training": self._dropped_while_training_count,
            "training": self._get_training_patch_type(),
            "reviewed": self._view.rollback_monitor.reviewed_frame_count,
            "refused": self._rejected_count,
            "unplaced": self._missing_pose_count + self._observation_worker.dropped_count,
            "model": model.identity,
            "patches": len(model.patches),
            "remedies": ", ".join(dict.fromkeys(patch.patch_type for patch in model.patches)),
        }

    def _count_skipped_frames(self) -> int:
        return self._frame_worker.dropped_count + self._throttled_count

    def _on_frame(self, frame: Image | CompressedImage) -> None:
        arrival_time = time.monotonic()
        is_training = bool(self._get_training_patch_type())
        skipped_count = self._count_skipped_frames()
        is_selected = self._frame_throttle.should_process(
            messages.to_nanoseconds(frame.header.stamp),
            arrival_time,
            is_busy=self._last_processed_time < self._last_accepted_time,
            duty_cycle=_DUTY_CYCLE_WHILE_TRAINING if is_training else 1.0,
        )
        # Static views are fused by stamp, so overloaded ones must select the same frames.
        is_fused_by_stamp = (
            not self._navigation and self._publishers.observation.get_subscription_count()
        )
        if is_selected or not (is_training or is_fused_by_stamp):
            self._last_accepted_time = arrival_time
            self._frame_worker.submit_item((frame, arrival_time))
        else:
            self._throttled_count += 1
        if is_training:
            self._dropped_while_training_count += self._count_skipped_frames() - skipped_count

    def _process_frame(self, item: tuple[Image | CompressedImage, float]) -> None:
        frame, arrival_time = item
        publishers, start_time = self._publishers, time.monotonic()
        try:
            image, stamp_ns = to_rgb(frame), messages.to_nanoseconds(frame.header.stamp)
            result = self._frame_processor.detect_frame(image, stamp_ns)
        except InputError as error:
            self._rejected_count += 1
            self._last_processed_time = arrival_time
            self._diagnostics.report_warning(
                str(error), f"view {self._view.name}: frame refused: {error}"
            )
            return
        min_score = float(self._node.get_parameter("min_score").value)
        detections = result.detections.rescore_for_output(min_score)
        self._last_processed_time = arrival_time
        publishers.detections.publish(self._pack_detections(detections, frame.header))
        completion_time = time.monotonic()
        self._latency_samples.append((completion_time, completion_time - arrival_time))

        is_monitoring = self._view.rollback_monitor.is_monitoring
        if publishers.observation.get_subscription_count() or is_monitoring:
            if self._navigation:  # Waiting for the next pose must not block the frame thread.
                self._observation_worker.submit_item((result, frame.header, arrival_time))
            else:
                self._publish_observation((result, frame.header, arrival_time))
        self._processed_count += 1
        if publishers.annotated.get_subscription_count():
            annotated_image = draw_detections(image, detections)
            publishers.annotated.publish(to_image_message(annotated_image, frame.header))
        self._frame_throttle.record_duration(time.monotonic() - start_time)

    def _publish_observation(self, item: tuple[InferenceResult, Header, float]) -> None:
        result, header, arrival_time = item
        timeout_seconds = max(arrival_time + MAX_GAP_SECONDS - time.monotonic(), 0)
        try:
            observation = self._frame_processor.create_observation(result, timeout_seconds)
        except InputError as error:
            self._missing_pose_count += 1
            self._diagnostics.report_warning(
                "missing_pose", f"view {self._view.name}: frame not on the map: {error}"
            )
            return
        self._publishers.observation.publish(messages.pack_observation(observation, header))

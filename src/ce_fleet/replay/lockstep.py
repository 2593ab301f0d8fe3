"""Deterministic replay: runs the pipeline in the order and by the clock of a bag."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rclpy.serialization import serialize_message

from ce_core.config.deployment import get_patch_directory
from ce_core.config.fleet import Fleet
from ce_core.errors import InputError
from ce_core.files import RUN_LOG_FILE_NAME
from ce_core.geometry.pose_buffer import MAX_GAP_SECONDS
from ce_core.protocols import Labels, PatchReport, Transfer
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.detector import Detector
from ce_detector.frame_processor import FrameProcessor
from ce_detector.patching.cache import FrameCache
from ce_detector.patching.rollback_monitor import REVIEW_PERIOD_SECONDS
from ce_fleet.pipeline import Pipeline, PipelineMessage
from ce_fleet.replay.plan import ReplayPlan
from ce_fleet.replay.recorder import BagRecorder
from ce_fusion.node.conversion import FusionOutputPacker
from ce_fusion.service import AgreementUpdate, FusionService
from ce_policy.factory import create_policy
from ce_policy.run_log import RunLog
from ce_ros import messages
from ce_ros.images import to_rgb
from ce_ros.navigation import add_navigation_message


class LockstepReplay:
    """Processes every frame, and pauses the bag's clock while a patch is trained."""

    def __init__(
        self, plan: ReplayPlan, recorder: BagRecorder, status_callback: Callable[[str], None]
    ) -> None:
        fleet = plan.fleet
        self._plan = plan
        self._recorder = recorder
        self._report_status = status_callback
        self._message_types = plan.message_types
        self._frame_counts: Counter[str] = Counter()
        self._reported_warning_keys: set[str] = set()
        self._time_ns = self._last_review_time_ns = plan.bag.start_time_ns
        self._pack_detections = messages.DetectionPacker()
        self._output_packer = FusionOutputPacker(fleet.fusion.frame_id)

        self._frame_processors = _create_frame_processors(fleet)
        self._fusion_service = FusionService(
            {view: fleet.views[view] for view in plan.fused_views},
            fleet.fusion,
            fleet.preset,
            fleet.output,
            self._warn_once,
        )
        self._pipeline = Pipeline(
            {name: processor.view for name, processor in self._frame_processors.items()},
            self._fusion_service,
            create_policy(fleet.preset, fleet.policy.seed) if fleet.policy.enabled else None,
            self._transmit_message,
        )

        camera_topics = set(plan.camera_topics.values())
        self._camera_messages = plan.bag.read_messages(camera_topics)
        navigation_topics = self._message_types.keys() - camera_topics
        self._navigation_messages = plan.bag.read_messages(navigation_topics)
        self._next_navigation_message = next(self._navigation_messages, None)

    def run(self, progress_callback: Callable[[float], None]) -> Counter[str]:
        """Return the processed frame count by view. Progress is reported from 0 to 1."""
        bag = self._plan.bag
        duration_ns = max(bag.end_time_ns - bag.start_time_ns, 1)
        try:
            for topic, time_ns, data in self._camera_messages:
                self._time_ns = time_ns
                self._pipeline.process_timeouts(time_ns / 1e9)
                for view, camera_topic in self._plan.camera_topics.items():
                    if camera_topic == topic:
                        self._process_frame(view, topic, data)
                self._update_patches()
                progress_callback((time_ns - bag.start_time_ns) / duration_ns)
            self._pipeline.flush_fusion(self._time_ns / 1e9)
        finally:
            self._fusion_service.save_map()
            run_log = self._pipeline.policy.run_log if self._pipeline.policy else RunLog()
            run_log.save(self._plan.fleet.output / RUN_LOG_FILE_NAME)
        return self._frame_counts

    def _process_frame(self, view: str, topic: str, data: bytes) -> None:
        processor = self._frame_processors[view]
        pose_buffer = processor.pose_buffer
        try:
            frame = self._plan.bag.decode_message(topic, data, self._message_types[topic])
            image, stamp_ns = to_rgb(frame), messages.to_nanoseconds(frame.header.stamp)
            height, width = image.shape[:2]
            self._process_navigation_messages(
                lambda: not pose_buffer or pose_buffer.try_get_viewpoint(stamp_ns, width, height)
            )
            result = processor.detect_frame(image, stamp_ns)
        except InputError as error:
            self._warn_once(f"frame {view}", f"view {view}: frame refused: {error}")
            return
        self._frame_counts[view] += 1
        detections = result.detections.rescore_for_output(self._plan.fleet.detector.min_score)
        self._record_message(f"{view}/detections", self._pack_detections(detections, frame.header))
        if view not in self._plan.fused_views:
            return
        try:
            message = messages.pack_observation(processor.create_observation(result), frame.header)
            self._record_message(f"{view}/observation", message)
            observation = messages.unpack_observation(message)
            self._pipeline.add_observation(observation, self._time_ns / 1e9)
        except InputError as error:
            self._warn_once(f"unmapped {view}", f"view {view}: frame not on the map: {error}")

    def _process_navigation_messages(self, has_pose: Callable[[], object]) -> None:
        """Fill the pose buffers up to the current time, then read ahead until `has_pose()`.

        The read-ahead is limited to `MAX_GAP_SECONDS`, the time that a node waits for a pose.
        """
        max_time_ns = self._time_ns + MAX_GAP_SECONDS * 1e9
        while self._next_navigation_message:
            topic, time_ns, data = self._next_navigation_message
            if time_ns > self._time_ns and (time_ns > max_time_ns or has_pose()):
                return
            self._next_navigation_message = next(self._navigation_messages, None)
            for view, topics_by_role in self._plan.input_topics.items():
                for role, role_topic in topics_by_role.items():
                    if role_topic == topic:
                        self._add_navigation_message(view, role, topic, data)

    def _add_navigation_message(self, view: str, role: str, topic: str, data: bytes) -> None:
        pose_buffer = self._frame_processors[view].pose_buffer
        assert pose_buffer
        try:
            message = self._plan.bag.decode_message(topic, data, self._message_types[topic])
            add_navigation_message(pose_buffer, role, message, self._plan.camera_topics[view])
        except InputError as error:
            self._warn_once(f"{role} {view}", f"view {view}: {role} refused: {error}")

    def _update_patches(self) -> None:
        self._pipeline.run_transfers(self._report_patch)
        if self._time_ns - self._last_review_time_ns >= REVIEW_PERIOD_SECONDS * 1e9:
            self._last_review_time_ns = self._time_ns
            self._pipeline.review_patches(self._report_patch)

    def _transmit_message(self, message: PipelineMessage) -> PipelineMessage:
        """Record a pipeline message as the ROS messages that a node would publish.

        Labels and agreement counts are converted back, so that they are rounded as on a topic.
        """
        if isinstance(message, Transfer):
            self._record_message(f"{message.view}/transfer", messages.pack_transfer(message))
            return message
        if isinstance(message, PatchReport):
            # The CPU time is part of the policy's reward, and differs between runs.
            report = replace(message, seconds=0.0)
            self._record_message(f"{report.view}/patch_report", messages.pack_report(report))
            return report
        for topic, ros_message in self._output_packer.pack_output(message).items():
            self._record_message(topic, ros_message)
        if isinstance(message, Labels):
            return messages.unpack_labels(ros_message)
        if isinstance(message, AgreementUpdate):
            return replace(message, agreement_counts=messages.unpack_agreement_counts(ros_message))
        return message

    def _record_message(self, topic: str, ros_message: Any) -> None:
        data = serialize_message(ros_message)
        self._recorder.write_message(f"/{topic}", type(ros_message), self._time_ns, data)

    def _report_patch(self, report: PatchReport) -> None:
        self._report_status(f"{report.view}: {report.remedy} patch: {report.reason}")

    def _warn_once(self, warning_key: str, text: str) -> None:
        if warning_key not in self._reported_warning_keys:
            self._reported_warning_keys.add(warning_key)
            self._report_status(f"warning: {text}")


def _create_frame_processors(fleet: Fleet) -> dict[str, FrameProcessor]:
    """Views that use the same model file share one loaded detector."""
    detectors: dict[Path | None, Detector] = {}
    processors = {}
    for name, view in fleet.views.items():
        model_path = view.model or fleet.model
        if model_path not in detectors:
            detectors[model_path] = Detector.from_settings(model_path, fleet.detector)
        adaptive_view = AdaptiveView(
            name,
            detectors[model_path],
            get_patch_directory(fleet, name),
            guard_path=view.guard,
            preset=fleet.preset,
            cache=FrameCache.for_live_view(is_moving=bool(view.pose)),
        )
        navigation_settings = fleet.get_navigation_settings(name)
        processors[name] = FrameProcessor(
            adaptive_view, fleet.detector, navigation_settings, first_frame_id=1
        )
    return processors

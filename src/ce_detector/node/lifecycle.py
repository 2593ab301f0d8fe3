"""The detector node, which creates and destroys its components at lifecycle transitions."""

from pathlib import Path

from rclpy.lifecycle import LifecycleNode, State, TransitionCallbackReturn

from ce_core.errors import InputError, format_error
from ce_core.files import PATCH_DIRECTORY_NAME
from ce_core.keys import Key, get_key_path, get_user_directory, load_key
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.detector import Detector
from ce_detector.node.detection_session import DetectionSession
from ce_detector.node.memory import MEMORY_RELEASE_PERIOD_SECONDS, release_unused_memory
from ce_detector.node.parameter_service import ParameterService
from ce_detector.node.parameters import Parameters, ReadOnlyParameters
from ce_detector.node.patching_session import PatchingSession
from ce_detector.node.publishers import DetectorPublishers
from ce_detector.node.services import PatchServices
from ce_detector.patching.cache import FrameCache
from ce_detector.patching.trainer_process import WorkerProcess
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import create_periodic_timer, run_node
from ce_ros.parameters import declare_settings, read_settings
from ce_ros.post import Post


class DetectorNode(LifecycleNode):
    """Configuring loads the model. Activating subscribes to the camera."""

    def __init__(self, arguments: list[str] | None = None) -> None:
        """The ROS `arguments` take precedence over those of the process."""
        super().__init__("detector", cli_args=arguments)
        self._settings = declare_settings(self, Parameters, read_only=False)
        self._read_only_settings = declare_settings(self, ReadOnlyParameters)
        namespace_name = self.get_namespace().rpartition("/")[2]
        self._view_name = self._read_only_settings.view or namespace_name or self.get_name()
        self._training_process, self._review_process = WorkerProcess(), WorkerProcess()
        self._view: AdaptiveView | None = None
        self._detection_session: DetectionSession | None = None
        self._patching_session: PatchingSession | None = None
        self._error_message = ""
        self._diagnostics = Diagnostics(self, self._get_status)
        self._post = Post(self, self._load_key(), self._diagnostics.report_warning)
        ParameterService(self, self._post.key, Parameters)
        self._detector_publishers = DetectorPublishers(self, self._post, self._diagnostics)
        self._patch_services = PatchServices(
            self,
            self._post.key,
            get_view=lambda: self._view,
            report_callback=self._detector_publishers.publish_report,
        )
        create_periodic_timer(self, MEMORY_RELEASE_PERIOD_SECONDS, release_unused_memory)
        if self._read_only_settings.autostart:
            if self.trigger_configure() != TransitionCallbackReturn.SUCCESS:
                self.destroy_node()
                raise InputError(self._error_message)
            self.trigger_activate()

    def on_configure(self, state: State) -> TransitionCallbackReturn:
        self._settings = read_settings(self, Parameters)
        try:
            self._view = self._create_view()
        except Exception as error:  # rclpy would discard the exception without logging it.
            self._error_message = format_error(error)
            if not self._read_only_settings.autostart:
                self.get_logger().error(self._error_message)
            return TransitionCallbackReturn.FAILURE
        model_id = self._view.detector.model.identity
        self.get_logger().info(f"view {self._view_name} runs model {model_id}")
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, state: State) -> TransitionCallbackReturn:
        assert self._view is not None
        self._patching_session = patching_session = PatchingSession(
            self,
            self._view,
            post=self._post,
            publishers=self._detector_publishers,
            diagnostics=self._diagnostics,
            training_process=self._training_process,
        )
        self._detection_session = DetectionSession(
            self,
            self._view,
            self._settings,
            publishers=self._detector_publishers,
            diagnostics=self._diagnostics,
            get_training_patch_type=lambda: patching_session.training_patch_type,
        )
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: State | None) -> TransitionCallbackReturn:
        if self._patching_session:
            with self._training_process.suspend_jobs():
                if self._detection_session:
                    self._detection_session.close()
                self._patching_session.close()
        self._detection_session = self._patching_session = None
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: State | None) -> TransitionCallbackReturn:
        self.on_deactivate(state)
        with self._training_process.suspend_jobs(), self._review_process.suspend_jobs():
            self._patch_services.wait_for_change()
        self._view = None
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_cleanup

    def destroy_node(self) -> None:
        self.on_cleanup(None)
        super().destroy_node()

    def _create_view(self) -> AdaptiveView:
        settings = self._read_only_settings
        patch_directory = (
            settings.patch_dir or get_user_directory() / PATCH_DIRECTORY_NAME / self._view_name
        )
        model_path = Path(settings.model).expanduser() if settings.model else None
        return AdaptiveView(
            self._view_name,
            Detector.from_settings(model_path, self._settings),
            Path(patch_directory).expanduser(),
            guard_path=Path(settings.guard).expanduser() if settings.guard else None,
            preset=settings.preset,
            cache=FrameCache.for_live_view(is_moving=bool(self._settings.pose)),
            training_executor=self._training_process,
            review_executor=self._review_process,
        )

    def _load_key(self) -> Key:
        """A standalone detector needs no key file. It uses a random key, and so rejects changes."""
        try:
            return load_key(self._read_only_settings.key)
        except (InputError, OSError) as error:
            if self._read_only_settings.key:
                raise
            self.get_logger().warning(f"{format_error(error)}; no fleet can use this detector")
            return Key(get_key_path())

    def _get_status(self) -> dict[str, object]:
        if self._detection_session is None:
            return {"state": "inactive" if self._view else "unconfigured"}
        return {
            "state": "active",
            "refused_messages": self._post.rejected_count,
            **self._detection_session.get_status(),
        }


def main() -> None:
    run_node(DetectorNode)

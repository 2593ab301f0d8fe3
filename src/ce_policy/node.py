"""The `policy` node: subscribes to agreement, publishes patch requests, writes result.xlsx."""

import time
from collections import deque
from pathlib import Path

from cloud_edge import msg
from pydantic import Field
from rclpy.node import Node

from ce_core.config.settings import PresetSettings
from ce_core.errors import InputError, format_error
from ce_core.files import RUN_LOG_FILE_NAME
from ce_core.outputs import rotate_output
from ce_core.protocols import MAP_VIEW_NAME, PatchReport, Transfer
from ce_policy.factory import create_policy
from ce_policy.run_log import RunLog
from ce_ros import messages
from ce_ros.diagnostics import Diagnostics
from ce_ros.node_process import create_periodic_timer, run_node
from ce_ros.parameters import ViewListSettings, declare_key, declare_settings
from ce_ros.post import Post
from ce_ros.worker import Worker

_SAVE_PERIOD_SECONDS = 10.0
_RESEND_PERIOD_SECONDS = 10.0


class Parameters(PresetSettings):
    seed: int = Field(default=0, ge=0, description="Seeds the DQN and its exploration.")
    output: str = Field(default="out", description="Directory for result.xlsx and the DQN.")


class PolicyNode(Node):
    def __init__(self) -> None:
        super().__init__("policy")
        views = declare_settings(self, ViewListSettings).views
        settings = declare_settings(self, Parameters)
        self._run_log_path = Path(settings.output).expanduser() / RUN_LOG_FILE_NAME
        self._dqn_path = self._run_log_path.with_name("dqn.safetensors")
        self._policy = create_policy(
            settings.preset,
            settings.seed,
            # Ids start at the current time, so that no report from before a restart matches one.
            first_action_id=int(time.time() * 1000),
            checkpoint_path=self._dqn_path,
        )
        self._saved_update_count = self._policy.dqn.update_count
        rotate_output(self._run_log_path)
        self._policy.run_log.save(self._run_log_path)
        self._has_unsaved_changes = False
        self._save_worker = Worker(self._save_run_log, self.get_logger().error)

        self._diagnostics = Diagnostics(self, self._get_status)
        self._post = post = Post(self, declare_key(self), self._diagnostics.report_warning)
        self._transfer_requests: dict[int, Transfer] = {}
        """By action id. A cancellation replaces its request."""
        self._reports: deque[PatchReport] = deque(maxlen=messages.QUEUE_DEPTH)
        self._transfer_publishers = {}
        for view in views:
            self._transfer_publishers[view] = post.publisher(msg.Transfer, f"{view}/transfer")
            post.create_subscription(msg.PatchReport, f"{view}/patch_report", self._on_report)
        post.create_subscription(msg.Agreement, "agreement", self._on_agreement)
        create_periodic_timer(self, _RESEND_PERIOD_SECONDS, self._resend_requests)
        create_periodic_timer(self, _SAVE_PERIOD_SECONDS, self._save_changes)

    def _on_agreement(self, message: msg.Agreement) -> None:
        agreement_counts = messages.unpack_agreement_counts(message)
        if unknown_views := set(agreement_counts.views) - {
            MAP_VIEW_NAME,
            *self._transfer_publishers,
        }:
            raise InputError(
                f"received agreement counts for {', '.join(sorted(unknown_views))}, "
                f"which parameter views={list(self._transfer_publishers)} does not list"
            )
        for request in self._policy.process_scene(agreement_counts, time.monotonic()):
            self._transfer_requests[request.action] = request
            self._transfer_publishers[request.view].publish(messages.pack_transfer(request))
        self._has_unsaved_changes = True

    def _resend_requests(self) -> None:
        """Republish pending requests, since a request or its report may be lost in an outage."""
        self._transfer_requests = {
            action: self._transfer_requests[action] for action in self._policy.pending_transfers
        }
        for request in self._transfer_requests.values():
            self._transfer_publishers[request.view].publish(messages.pack_transfer(request))

    def _on_report(self, message: msg.PatchReport) -> None:
        report = messages.unpack_report(message)
        if not (report.action and report in self._reports):
            self._reports.append(report)
            self._policy.handle_report(report)
            self._has_unsaved_changes = True

    def _save_changes(self) -> None:
        if self._has_unsaved_changes:
            self._save_worker.submit_item(self._policy.run_log.take_snapshot())
            self._has_unsaved_changes = False
        self._save_dqn()

    def _save_dqn(self) -> None:
        dqn = self._policy.dqn
        if self._policy.saves_checkpoints and dqn.update_count != self._saved_update_count:
            try:
                dqn.save(self._dqn_path)
                self._saved_update_count = dqn.update_count
            except OSError as error:
                self._diagnostics.report_warning("save", format_error(error))

    def _save_run_log(self, run_log: RunLog) -> None:
        try:
            run_log.save(self._run_log_path)
        except OSError as error:
            self._diagnostics.report_warning("save", format_error(error))

    def _get_status(self) -> dict[str, object]:
        policy = self._policy
        pending_patch_types = {
            f"trying/{decision.view}": decision.action
            for decision, _ in policy.pending_transfers.values()
        }
        dqn_status = {"epsilon": f"{policy.dqn.epsilon:.2f}", "updates": policy.dqn.update_count}
        return {
            "round": policy.round_number,
            "refused_messages": self._post.rejected_count,
            **dqn_status,
            **pending_patch_types,
        }

    def destroy_node(self) -> None:
        self._save_worker.close()
        self._save_run_log(self._policy.run_log)
        self._save_dqn()
        super().destroy_node()


def main() -> None:
    run_node(PolicyNode)


if __name__ == "__main__":
    main()

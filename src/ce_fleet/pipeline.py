"""The loop of detector, fusion and policy in one process, built from the nodes' classes.

    observations ─► fusion ─► labels ─► each view's frame cache
                       └────► agreement ─► policy ─► transfer ─► the view's trainer
                                             ▲─────── patch report ───────┘

The caller supplies the observations and the schedule: `ce_fleet.offline` repeats a fixed set of
scenes in rounds, and `ce_fleet.replay.lockstep` follows the order and the clock of a bag.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ce_core.protocols import AgreementCounts, Labels, Observation, PatchReport, Transfer
from ce_detector.adaptive_view import AdaptiveView
from ce_fusion.service import AgreementUpdate, FusedScene, FusionOutput, FusionService
from ce_policy.rounds import BasePolicy

type PipelineMessage = FusionOutput | Transfer | PatchReport
type Transport = Callable[[PipelineMessage], PipelineMessage]
"""Receives each message as it is sent, and returns it as its receiver should get it."""
type ReportCallback = Callable[[PatchReport], None]


class Pipeline:
    """Routes the messages that the nodes would exchange over topics. `now` is in seconds."""

    def __init__(
        self,
        views: Mapping[str, AdaptiveView],
        fusion_service: FusionService,
        policy: BasePolicy | None = None,
        transport: Transport = lambda message: message,
    ) -> None:
        self.policy = policy
        """Without a policy the views receive labels, but no patch is requested."""
        self._views = views
        self._fusion_service = fusion_service
        self._transport = transport
        self._transfer_queue: deque[Transfer] = deque()

    def add_observation(self, observation: Observation, now: float) -> None:
        self._process_outputs(self._fusion_service.add_observation(observation, now), now)

    def process_timeouts(self, now: float) -> None:
        self._process_outputs(self._fusion_service.process_timeouts(now), now)

    def flush_fusion(self, now: float) -> None:
        """At the end of the input, fuse the incomplete scenes and send the final map."""
        self._process_outputs(self._fusion_service.process_timeouts(math.inf), now)

    def fuse_scene(self, scene: Sequence[Observation]) -> FusedScene:
        """Fuse observations that are already grouped. The caller ends rounds with `close_round`."""
        outputs = self._fusion_service.fuse_scene(scene)
        for agreement_counts in self._deliver_outputs(outputs):
            if self.policy:
                self.policy.record_scene(agreement_counts)
        return next(output for output in outputs if isinstance(output, FusedScene))

    def close_round(self, first_frame_id: int, *, should_decide: bool) -> int:
        """Queue the policy's transfers, to train on frames from `first_frame_id` onwards.

        Returns the number of transfers.
        """
        transfers = self.policy.close_round(decide=should_decide) if self.policy else []
        self._transfer_queue += (replace(transfer, since=first_frame_id) for transfer in transfers)
        return len(transfers)

    def run_transfers(self, report_callback: ReportCallback) -> None:
        """Train and validate a patch for each queued transfer. Blocks until all have finished."""
        while self._transfer_queue:
            transfer = self._send_message(self._transfer_queue.popleft())
            report = self._views[transfer.view].run_transfer(transfer)
            self._deliver_report(report, report_callback)

    def review_patches(self, report_callback: ReportCallback) -> None:
        """Let each view roll back the patches that no longer help it."""
        for adaptive_view in self._views.values():
            if report := adaptive_view.review_patches():
                self._deliver_report(report, report_callback)

    def _process_outputs(self, outputs: list[FusionOutput], now: float) -> None:
        for agreement_counts in self._deliver_outputs(outputs):
            if self.policy:
                self._transfer_queue += self.policy.process_scene(agreement_counts, now)

    def _deliver_outputs(self, outputs: list[FusionOutput]) -> list[AgreementCounts]:
        """Deliver the labels to their views, and return the agreement counts for the policy."""
        agreement_counts = []
        for output in map(self._send_message, outputs):
            if isinstance(output, Labels):
                self._views[output.view].cache.add_labels(output)
            elif isinstance(output, AgreementUpdate):
                agreement_counts.append(output.agreement_counts)
        return agreement_counts

    def _deliver_report(self, report: PatchReport, report_callback: ReportCallback) -> None:
        report = self._send_message(report)
        if self.policy:
            self.policy.handle_report(report)
        report_callback(report)

    def _send_message[MessageT: PipelineMessage](self, message: MessageT) -> MessageT:
        received_message = self._transport(message)
        assert isinstance(received_message, type(message))
        return received_message

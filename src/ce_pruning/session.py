"""The cloud's model, its update in each round type, and its checkpoint."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.config.settings import PruningSettings
from ce_core.errors import InputError
from ce_core.formats.tensor_file import Tensors, compute_digest, encode_tensors
from ce_pruning.averaging import ServerMomentum
from ce_pruning.blobs import BlobStore
from ce_pruning.channel_reconstruction import get_probe_layers, reconstruct_pruned_channels
from ce_pruning.dispatch import RoundDispatcher, RoundTransport
from ce_pruning.rounds import (
    CLASS_FREQUENCIES_KEY,
    METRIC_COUNTS_KEY,
    RANKS_KEY,
    RoundType,
    select_calibration_tensors,
)
from ce_pruning.snapshot import WEIGHTS_FILE_KIND, ModelSnapshot
from ce_pruning.state import PruningState, RunRecord, StageResult
from ce_pruning.tasks import PruningTask

_DEPLOYMENT_TIMEOUT_SECONDS = 900.0  # a view may have to relearn its patches


class PruningSession:
    def __init__(
        self,
        task: PruningTask,
        settings: PruningSettings,
        uav_names: Sequence[str],
        send_request: RoundTransport,
        output_directory: Path,
        *,
        validation_data: Any = None,
        job_id: str = "",
        start_time: float | None = None,
        log: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Start a run, or resume it from the checkpoint in `output_directory`.

        With `validation_data`, the cloud evaluates models itself. `job_id` distinguishes runs with
        the same model and settings, such as runs on other data. `start_time` is the run's start, in
        `time.monotonic()` seconds.
        """
        self.task = task
        self.settings = settings
        self.log = log
        self._validation_data = validation_data
        self.coupling = task.trace_coupling()
        self.blob_store = BlobStore(output_directory / "files")
        metadata, tensors = task.to_parts()
        metadata |= {"coupling": asdict(self.coupling)}
        original_blob = self.blob_store.write_blob(
            encode_tensors(WEIGHTS_FILE_KIND, metadata, tensors)
        )
        job_settings = settings.model_dump(exclude={"minutes", "deadline", "quorum"})
        job_id = compute_digest({}, [original_blob, job_id, uav_names, job_settings])
        self.checkpoint_path = output_directory / "checkpoint.safetensors"
        original = ModelSnapshot.from_original(original_blob, self.coupling)
        self.state = PruningState(
            RunRecord(job=job_id, run=uuid.uuid4().hex[:16]), original, original
        )
        saved_state = (
            PruningState.load(self.checkpoint_path) if self.checkpoint_path.exists() else self.state
        )
        # A checkpoint without any progress can be overwritten.
        if saved_state.record.marks or not saved_state.current.plan.all():
            if saved_state.record.job != job_id:
                raise InputError(
                    f"{self.checkpoint_path}: checkpoint of a run with a different model, data "
                    "or settings; finish that run, or delete this file"
                )
            self.state = saved_state
            log(f"resuming from round {self.record.round}")
        self._start_time = (start_time or time.monotonic()) - self.record.seconds
        self._original_score: float | None = None
        self._momentum = ServerMomentum(task.momentum)
        self._dispatcher = RoundDispatcher(
            self.state,
            settings,
            uav_names,
            send_request,
            use_holdout=validation_data is None,
            save_checkpoint=self.save_checkpoint,
            log=log,
        )
        self.client_sampler = self._dispatcher.client_sampler

    @property
    def record(self) -> RunRecord:
        return self.state.record

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def widths(self) -> np.ndarray:
        return self.coupling.compute_widths(self.state.current.plan)

    @property
    def pruned_filter_fraction(self) -> float:
        return 1 - self.coupling.count_filters(self.widths) / self.coupling.count_filters(
            self.coupling.original_widths
        )

    @property
    def progress(self) -> float:
        """From 0 to 1. Ticks count too, since a run on little data ends before its time limit."""
        time_fraction = min(self.elapsed_seconds / 60 / self.settings.minutes, 1)
        stage = self.record.stage
        is_single_stage = stage and self.settings.goal and not self.settings.floor
        return max(time_fraction, stage.tick / stage.ticks if stage and is_single_stage else 0)

    def load_tensors(self, snapshot: ModelSnapshot | None = None) -> Tensors:
        tensors = (snapshot or self.state.current).load_tensors(self.blob_store, self.coupling)
        return {name: tensors[name] for name in self.task.tensors}

    def save_checkpoint(self) -> None:
        self.record.seconds = self.elapsed_seconds
        self.state.save(self.checkpoint_path)
        self.blob_store.delete_all_except(
            [*self.state.current.blob_names, *self.state.best.blob_names]
        )

    def delete_checkpoint(self) -> None:
        """Call this only after the result has been saved."""
        self.checkpoint_path.unlink()
        self.blob_store.delete_all_except([])

    def register_clients(self) -> None:
        """Have every UAV download the model and load its data.

        The original model is evaluated now, so that unusable evaluation data fails before pruning.
        """
        expected_tensors = {
            CLASS_FREQUENCIES_KEY: np.zeros(len(self.task.spec.classes), np.float32)
        }
        self._class_frequencies = tuple(
            self._dispatcher.register_clients(expected_tensors)
            .tensors[CLASS_FREQUENCIES_KEY]
            .clip(1e-9)
            .tolist()
        )
        if not self.record.first_download:
            self.record.first_download = {n: e.bytes_down for n, e in self.record.efforts.items()}
        if self.state.current.plan.all():
            original, floor = self._evaluate_models()[0], self.settings.floor
            if original < floor or not (original or self.settings.goal):
                raise InputError(
                    f"the original model's {self.task.metric_name}={original:.3f} "
                    f"is zero or below floor={floor}"
                )

    def collect_ranks(
        self, round_type: RoundType, sample_count: int, max_seconds: float = 0
    ) -> tuple[np.ndarray, Tensors]:
        """Return the ranks, and the input moments if the task reconstructs channels."""
        widths = self.widths
        expected_tensors = {RANKS_KEY: np.zeros(widths.sum(), np.float32)}
        if self.task.reconstructs_channels and round_type == "rank":
            matrix_sizes = {
                name: widths[group] + 1 for name, group in get_probe_layers(self.coupling).items()
            }
            expected_tensors |= {
                name: np.zeros((size, size), np.float32) for name, size in matrix_sizes.items()
            }
        parameters = {"samples": sample_count, "seconds": max_seconds}
        moments = dict(
            self._dispatcher.run_round(
                round_type, expected_tensors, use_all_clients=False, **parameters
            )
        )
        return moments.pop(RANKS_KEY).astype(np.float64), moments

    def apply_plan(self, plan: np.ndarray, moments: Tensors) -> None:
        previous_snapshot, self._momentum = self.state.current, ServerMomentum(self.task.momentum)
        self.state.current, self.record.fresh = (
            previous_snapshot.with_plan(plan, self.coupling),
            bool(moments),
        )
        if moments:
            self.set_weights(
                reconstruct_pruned_channels(
                    self.coupling,
                    self.load_tensors(previous_snapshot),
                    moments,
                    previous_snapshot.plan,
                    plan,
                )
            )

    def set_weights(self, tensors: Tensors) -> None:
        self.state.current = self.state.current.with_weights(tensors, self.blob_store)

    def calibrate_model(
        self, sample_count: int, *, use_all_clients: bool = False, limits_only: bool = False
    ) -> None:
        """Update the int8 limits, and the BatchNorm statistics unless the task freezes them."""
        round_type: RoundType = (
            "limits" if limits_only or self.task.reconstructs_channels else "statistics"
        )
        expected_tensors = select_calibration_tensors(self.load_tensors(), round_type)
        statistics = self._dispatcher.run_round(
            round_type, expected_tensors, use_all_clients=use_all_clients, samples=sample_count
        )
        self.state.current = replace(self.state.current, statistics=statistics)
        self.record.fresh = True

    def run_training_round(
        self, max_seconds: float, learning_rate: float, sample_count: int = 0
    ) -> None:
        previous_tensors = self.load_tensors()
        parameters = {
            "seconds": max_seconds,
            "rate": learning_rate,
            "shares": self._class_frequencies,
        }
        averaged_tensors = self._dispatcher.run_round(
            "train", previous_tensors, use_all_clients=False, samples=sample_count, **parameters
        )
        self.set_weights(self._momentum.apply_momentum(previous_tensors, averaged_tensors))
        self.record.fresh = True

    def _evaluate_models(self) -> tuple[float, float]:
        """Return the scores of the original and of the current model."""
        task = self.task
        if self._validation_data is not None:
            if self._original_score is None:
                self._original_score = task.compute_score(
                    task.compute_metric_counts(task.tensors, self._validation_data, exact=True)
                )
            if self.state.current.plan.all():
                return self._original_score, self._original_score
            metric_counts = task.compute_metric_counts(
                self.load_tensors(), self._validation_data, exact=True
            )
            return self._original_score, task.compute_score(metric_counts)
        expected_tensors = {
            METRIC_COUNTS_KEY: np.array([task.create_empty_counts()] * 2, np.float32)
        }
        original, current = self._dispatcher.run_round(
            "score", expected_tensors, use_all_clients=True
        )[METRIC_COUNTS_KEY]
        if not original.any():
            raise InputError(
                "the UAVs have too few images for a holdout set; set val to a data set"
            )
        return task.compute_score(original), task.compute_score(current)

    def finish_stage(self, cost: float, get_min_score: Callable[[float], float]) -> bool:
        """Evaluate the current model, and return whether it passed.

        It passes, and becomes the best model, if it reaches `get_min_score(original_score)`.
        """
        original, score = self._evaluate_models()
        result = StageResult(
            filters_pruned=self.pruned_filter_fraction,
            macs=self.coupling.count_macs(self.widths),
            cost=cost,
            score=score,
            original=original,
            passed=score >= get_min_score(original),
        )
        self.record.marks.append(result)
        if result.passed:
            self.state.best = self.state.current
        score_text = f"{self.task.metric_name} {100 * score:.1f}, from {100 * original:.1f}"
        floor_text = "" if result.passed else ", below the floor"
        self.log(f"{result.filters_pruned:.0%} of the filters pruned: {score_text}{floor_text}")
        return result.passed

    def deploy_model(self) -> dict[str, str]:
        """Offer the current model to every view, and return the outcome by view name."""
        timeout_seconds = max(self.settings.deadline, _DEPLOYMENT_TIMEOUT_SECONDS)
        tolerance = self.settings.tolerance
        reply = self._dispatcher.broadcast_round("adopt", {}, timeout_seconds, tolerance=tolerance)
        return reply.metadata.missing | reply.metadata.remarks

"""Executes the policy's transfer requests for one view."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path

from ce_core.errors import format_error
from ce_core.protocols import (
    CANCELLED_REASON,
    FAILED_REASON_PREFIX,
    UNSUPPORTED_PATCH_TYPE_REASON,
    PatchReport,
    Transfer,
)
from ce_detector.patching.active_model import ActiveModel
from ce_detector.patching.cache import FrameCache
from ce_detector.patching.executor import Executor
from ce_detector.patching.job import PatchJob
from ce_detector.patching.presets import PatchingPreset
from ce_detector.patching.transfer import ValidationResult


class PatchTrainer:
    """Trains patches on the cached frames, and installs those that pass validation."""

    def __init__(
        self,
        active_model: ActiveModel,
        cache: FrameCache,
        *,
        preset: PatchingPreset,
        executor: Executor,
        guard_path: Path | None,
        seed: int,
    ) -> None:
        self._active_model, self._cache = active_model, cache
        self._preset, self._executor = preset, executor
        self._guard_path, self._seed = guard_path, seed

    def run_transfer(
        self, transfer_request: Transfer, cancellation: threading.Event | None = None
    ) -> PatchReport:
        """Train, validate, store and apply a patch. Setting `cancellation` aborts the training."""
        job = self.create_job(transfer_request)
        try:
            result = self._train_patches(transfer_request, job, cancellation)
            return self.finish_transfer(transfer_request, job, result)
        except CancelledError:
            reason = CANCELLED_REASON
        except Exception as error:  # The policy waits for a report, even after a failure.
            reason = FAILED_REASON_PREFIX + format_error(error)
        return self.finish_transfer(transfer_request, job, ValidationResult(reason))

    def create_job(self, transfer_request: Transfer) -> PatchJob:
        """A snapshot of the current detector and of the labelled frames for the request."""
        examples = self._cache.get_examples(transfer_request.since)
        return PatchJob(
            self._active_model.detector,
            examples,
            transfer_request.class_name,
            self._guard_path,
            self._seed,
            transfer_request.deficit,
        )

    def finish_transfer(
        self, transfer_request: Transfer, job: PatchJob, result: ValidationResult
    ) -> PatchReport:
        """Install the patches of `result`, unless the model has changed since `job` was created."""
        with self._active_model.lock:
            if result.patches and job.detector is not self._active_model.detector:
                result = replace(result, reason="refused: the model changed meanwhile", patches=())
            self._active_model.install_patches(result.patches)
        report = self._active_model.create_report(
            result.patches, bool(result.patches), result.reason
        )
        return replace(
            result.fill_report(report),
            action=transfer_request.action,
            remedy=transfer_request.remedy,
            class_name=report.class_name or transfer_request.class_name,
        )

    def _train_patches(
        self, transfer_request: Transfer, job: PatchJob, cancellation: threading.Event | None
    ) -> ValidationResult:
        if cancellation and cancellation.is_set():
            raise CancelledError
        patch_type = transfer_request.remedy
        if patch_type not in job.detector.supported_patch_types & set(self._preset.patch_types):
            return ValidationResult(UNSUPPORTED_PATCH_TYPE_REASON)
        if transfer_request.class_name not in ("", *job.detector.model.spec.classes):
            return ValidationResult("refused: the model has no such class")
        return self._executor(
            self._preset.train_patches, patch_type, job, cancellation=cancellation
        )

"""Trains candidate patches, and validates them on held-out locations and the guard set."""

import time
from dataclasses import dataclass, replace

from ce_core.detections import Detections
from ce_core.formats.patch_file import (
    CLASS_PATCH_TYPE,
    SENSOR_PATCH_TYPE,
    STATISTICS_PATCH_TYPE,
    Patch,
)
from ce_core.protocols import TOO_FEW_LOCATIONS_REASON, PatchReport
from ce_detector.patching.cache import Example
from ce_detector.patching.guard import has_guard_set_regression
from ce_detector.patching.job import FEW_LOCATIONS_THRESHOLD, PatchCandidate, PatchJob
from ce_detector.patching.methods.class_rows import train_class_patches
from ce_detector.patching.validation import (
    ValidationMetrics,
    get_patch_rejection_reason,
    summarize_metrics,
)

_HOLDOUT_INTERVALS = {STATISTICS_PATCH_TYPE: 2, SENSOR_PATCH_TYPE: 4}
"""One location in this many is held out. A statistics patch needs few training frames."""
_MIN_DEGRADED_DEFICIT = 0.1  # Healthy views stay below this deficit.


@dataclass(frozen=True, eq=False)
class ValidationResult:
    reason: str
    patches: tuple[Patch, ...] = ()
    """The patches to apply. Empty if the candidate was rejected."""
    metrics: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """Agreement before and after, and mAP50 before and after."""
    cpu_seconds: float = 0.0

    def fill_report(self, report: PatchReport) -> PatchReport:
        agreement_before, agreement_after, map50_before, map50_after = self.metrics
        return replace(
            report,
            agreement_before=agreement_before,
            agreement_after=agreement_after,
            map50_before=map50_before,
            map50_after=map50_after,
            seconds=self.cpu_seconds,
        )


def train_and_validate(patch_type: str, job: PatchJob) -> ValidationResult:
    start_seconds = time.process_time()
    result = validate_candidate(job, train_candidate(patch_type, job))
    return replace(result, cpu_seconds=time.process_time() - start_seconds)


def train_candidate(patch_type: str, job: PatchJob) -> PatchCandidate | None:
    if patch_type == CLASS_PATCH_TYPE:
        return train_class_patches(job)
    has_few_locations = (
        len({example.location_id for example in job.examples}) < FEW_LOCATIONS_THRESHOLD
    )
    training_examples, validation_examples = job.split_by_location(_HOLDOUT_INTERVALS[patch_type])
    if not training_examples:
        return None
    # Imported here, so that neither the node nor a class patch loads torch.
    from ce_detector.patching.methods.sensor import fit_sensor_patch
    from ce_detector.patching.methods.statistics import fit_statistics_patch

    fit_patch = fit_sensor_patch if patch_type == SENSOR_PATCH_TYPE else fit_statistics_patch

    def fit_and_detect(
        training: list[Example], validation: list[Example]
    ) -> tuple[Patch, list[Detections]]:
        patch = fit_patch(job.detector, training, job.seed)
        patched = job.detector.with_model(job.detector.model.with_patch(patch))
        return patch, [patched.decode_detections(example.frame_features) for example in validation]

    patch, detections = fit_and_detect(training_examples, validation_examples)
    if has_few_locations and patch_type == STATISTICS_PATCH_TYPE:
        # This patch type is cheap enough for two-fold cross-validation.
        return PatchCandidate(
            (patch,),
            validation_examples + training_examples,
            detections + fit_and_detect(validation_examples, training_examples)[1],
        )
    return PatchCandidate((patch,), validation_examples, detections)


def validate_candidate(job: PatchJob, candidate: PatchCandidate | None) -> ValidationResult:
    if candidate is None:
        return ValidationResult(TOO_FEW_LOCATIONS_REASON)
    detector, examples = job.detector, candidate.examples
    unpatched = detector.with_model(detector.model.keep_taught_patches())
    before = unpatched_metrics = ValidationMetrics.evaluate_detector(detector, examples)
    if unpatched.model.identity != detector.model.identity:
        unpatched_metrics = ValidationMetrics.evaluate_detector(unpatched, examples)
    after = ValidationMetrics.compute(candidate.detections, examples, detector.classes)
    metrics = summarize_metrics(before, after)
    patched = detector.model.with_patches(candidate.patches)
    # Class patches are validated on every frame, so they get no relaxed threshold.
    is_degraded = (
        job.deficit >= _MIN_DEGRADED_DEFICIT and detector.model.backbone_id != patched.backbone_id
    )
    if reason := get_patch_rejection_reason(
        unpatched_metrics, before, after, is_degraded=is_degraded
    ):
        return ValidationResult(f"refused: {reason} on held-out locations", (), metrics)
    if job.guard_path and has_guard_set_regression(
        job.guard_path, detector, detector.with_model(patched)
    ):
        return ValidationResult("refused: lower mAP50 on the guard set", (), metrics)
    return ValidationResult("applied", candidate.patches, metrics)

"""Validates a pruned model before it replaces a view's model.

Patches do not transfer between models. Each is retrained, and validated with the pruned model.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median

from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import (
    AUTOMATIC_PATCH_TYPES,
    CLASS_PATCH_TYPE,
    TAUGHT_PATCH_TYPE,
    Patch,
)
from ce_detector.detector import Detector, FrameFeatures
from ce_detector.patching.cache import Example
from ce_detector.patching.guard import has_guard_set_regression
from ce_detector.patching.job import PatchJob, split_examples
from ce_detector.patching.transfer import ValidationResult, train_and_validate
from ce_detector.patching.validation import (
    ValidationMetrics,
    get_swap_rejection_reason,
    summarize_metrics,
)

MIN_LOCATIONS = 8
_TEACHING_STEPS, _MIN_SHOTS, _MAX_SHOTS = 400, 5, 48


def split_by_time(
    examples: Sequence[Example], exported_location_ids: Collection[int]
) -> tuple[list[Example], list[Example]]:
    """Return the training and the validation examples. The newest quarter of the locations is
    held out, skipping those in `exported_location_ids`.

    Views that fly together see the same ground at the same time, so no view trains on a location
    that another holds out.
    """
    examples = [example for example in examples if example.has_label_coverage]
    newest_first = list(dict.fromkeys(example.location_id for example in reversed(examples)))
    if len(newest_first) < MIN_LOCATIONS:
        raise InputError(
            f"it has fused labels for {len(newest_first)} locations, and needs {MIN_LOCATIONS}"
        )
    unused_ids = [
        location_id for location_id in newest_first if location_id not in exported_location_ids
    ]
    return split_examples(examples, set(unused_ids[: len(newest_first) // 4]))


def validate_swap(
    job: PatchJob, model: Model, exported_location_ids: Collection[int], tolerance: float
) -> ValidationResult:
    """Return the patches retrained for `model`, or raise `InputError` if it is rejected.

    `model` was trained on `exported_location_ids`, so they are excluded from validation.
    `tolerance` is the acceptable loss of mAP50.
    """
    current = job.detector
    if model.spec.classes != current.model.spec.classes:
        raise InputError("refused: the new model has other classes")
    examples, _ = split_examples(job.examples, exported_location_ids)
    if current.model.patches:
        examples = examples[-max(len(job.examples) // 4, 1) :]
    if not examples:
        raise InputError("refused: the view has no labelled frames that it has not learnt from")
    training_examples, _ = split_examples(
        job.examples, {example.location_id for example in examples}
    )
    try:
        candidate = _retrain_patches(
            replace(job, detector=current.with_model(model), examples=training_examples),
            current.model,
        )
    except InputError as error:
        raise InputError(f"refused: {error}") from error

    runs = [
        (
            *_time_detection(current, example.frame_features),
            *_time_detection(candidate, example.frame_features),
        )
        for example in examples
    ]
    current_detections, current_seconds, candidate_detections, candidate_seconds = zip(
        *runs, strict=True
    )
    before = ValidationMetrics.compute(current_detections, examples, current.classes)
    after = ValidationMetrics.compute(candidate_detections, examples, current.classes)
    if reason := get_swap_rejection_reason(before, after, tolerance):
        raise InputError(f"refused: {reason} on held-out locations")
    if median(candidate_seconds) >= median(current_seconds):
        raise InputError("refused: the new model is not faster on this host")
    if job.guard_path and has_guard_set_regression(job.guard_path, current, candidate, tolerance):
        raise InputError("refused: lower mAP50 on the guard set")
    patches = tuple(patch for patch in candidate.model.patches if patch not in model.patches)
    return ValidationResult("", patches, summarize_metrics(before, after))


def _retrain_patches(job: PatchJob, previous_model: Model) -> Detector:
    def add_patches(patches: Sequence[Patch]) -> PatchJob:
        return replace(
            job, detector=job.detector.with_model(job.detector.model.with_patches(patches))
        )

    for patch_type in AUTOMATIC_PATCH_TYPES:
        if previous_model.get_patches(patch_type):
            deficit = float(patch_type != CLASS_PATCH_TYPE)
            job = add_patches(train_and_validate(patch_type, replace(job, deficit=deficit)).patches)
    for patch in previous_model.get_patches(TAUGHT_PATCH_TYPE):
        job = add_patches([_retrain_specialist(job, patch.class_name)])
    return job.detector


def _retrain_specialist(job: PatchJob, class_name: str) -> Patch:
    # Imported here, so that the node's process does not load torch.
    from ce_detector.network.ensemble import create_specialist_spec
    from ce_detector.patching.frame_export import to_labelled_images
    from ce_detector.training.teaching import train_specialist_on_images

    model = job.detector.model
    class_examples = [example for example in job.examples if example.contains_class(class_name)]
    if len(class_examples) < _MIN_SHOTS:
        raise InputError(f"too few frames show {class_name} to teach it again")
    classes = create_specialist_spec(model.spec, class_name).classes
    other_examples = [example for example in job.examples if not example.contains_class(class_name)]
    class_images, other_images = (
        to_labelled_images(examples, classes, model.image_correction, job.detector.scale)
        for examples in (class_examples[-_MAX_SHOTS:], other_examples)
    )
    return train_specialist_on_images(
        job.detector,
        class_name,
        class_images,
        other_images,
        get_progress=lambda step: step / _TEACHING_STEPS,
        seed=job.seed,
    )


def _time_detection(detector: Detector, frame_features: FrameFeatures) -> tuple[Detections, float]:
    """Return the detections and their CPU time in seconds, which other processes do not affect."""
    start_seconds = time.process_time()
    refreshed_features = detector.run_network(
        frame_features.pixels,
        frame_features.width,
        frame_features.height,
        detector.model.image_correction,
    )
    return detector.decode_detections(refreshed_features), time.process_time() - start_seconds

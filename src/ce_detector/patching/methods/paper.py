"""The paper's patch: one class's row, trained by SGD on that class's frames, without validation.

The paper does not specify the learning rate, batch size, epoch count or box loss weight (beta).
The values here were chosen for this implementation.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ce_core.detections import CONFIDENT_SCORE
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, Patch
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_detector.patching.cache import Example
from ce_detector.patching.job import PatchJob
from ce_detector.patching.methods.class_rows import build_roi_training_set
from ce_detector.patching.transfer import ValidationResult
from ce_detector.patching.validation import ValidationMetrics, summarize_metrics

_LEARNING_RATE, _BATCH_SIZE, _EPOCH_COUNT, _BOX_LOSS_WEIGHT = 1e-2, 128, 10, 1.0
_EARLY_STOP_LOSS, _EARLY_STOP_BATCHES = 0.001, 3


@dataclass(frozen=True, eq=False)
class ClassWeights:
    score_row: np.ndarray
    """(F + 1,)."""
    box_rows: np.ndarray
    """(4, F + 1): offsets of the class's boxes, in units of their size. Zero unless trained."""


def fit_by_sgd(
    examples: Sequence[Example],
    classes: tuple[str, ...],
    rows: np.ndarray,
    class_name: str,
    seed: int,
    *,
    train_weights: bool = True,
    train_boxes: bool = False,
) -> ClassWeights | None:
    """Minimise cross-entropy plus beta times smooth L1. The latter affects only the box rows.

    Without `train_weights`, only the bias is trained. Returns None if no frame contains the class.
    """
    class_examples = [example for example in examples if example.contains_class(class_name)]
    if not class_examples:
        return None
    features, scores, box_pairs, _ = build_roi_training_set(class_examples, classes)
    labels = np.where(scores.max(1) >= CONFIDENT_SCORE, 1 + scores.argmax(1), 0)
    roi_boxes, target_boxes = box_pairs[:, :4], box_pairs[:, 4:]
    target_offsets = np.hstack(
        [
            (compute_centres(target_boxes) - compute_centres(roi_boxes)) / compute_sizes(roi_boxes),
            np.log(compute_sizes(target_boxes) / compute_sizes(roi_boxes)),
        ]
    )

    index, rows = 1 + classes.index(class_name), rows.copy()
    is_trainable = np.append(np.full(rows.shape[1] - 1, train_weights), True)
    box_rows, low_loss_count = np.zeros((4, rows.shape[1]), np.float32), 0
    rng = np.random.default_rng(seed)
    sample_order = np.concatenate([rng.permutation(len(labels)) for _ in range(_EPOCH_COUNT)])
    for start in range(0, len(sample_order), _BATCH_SIZE):
        batch = sample_order[start : start + _BATCH_SIZE]
        batch_features, is_class = features[batch], labels[batch] == index
        probabilities = softmax(batch_features @ rows.T, axis=1)
        rows[index] -= (
            _LEARNING_RATE
            * is_trainable
            * ((probabilities[:, index] - is_class) @ batch_features)
            / len(batch_features)
        )
        if train_boxes:
            gradient = (
                batch_features[is_class] @ box_rows.T - target_offsets[batch][is_class]
            ).clip(-1, 1)
            box_rows -= (
                _LEARNING_RATE
                * _BOX_LOSS_WEIGHT
                * gradient.T
                @ batch_features[is_class]
                / len(batch_features)
            )
        cross_entropy = -np.log(
            probabilities[np.arange(len(batch_features)), labels[batch]] + 1e-12
        ).mean()
        low_loss_count = low_loss_count + 1 if cross_entropy < _EARLY_STOP_LOSS else 0
        if low_loss_count == _EARLY_STOP_BATCHES:
            break
    return ClassWeights(rows[index], box_rows)


def train_paper_patch(_patch_type: str, job: PatchJob) -> ValidationResult:
    """The reported metrics are measured on the training frames."""
    start_seconds, model = time.process_time(), job.detector.model
    examples = job.refresh_examples()
    weights = fit_by_sgd(
        examples, model.spec.classes, model.class_weights, job.class_name, job.seed
    )
    if weights is None:
        return ValidationResult("refused: no frame shows the class")
    patch = Patch(
        CLASS_PATCH_TYPE,
        model.base_id,
        model.backbone_id,
        {CLASS_ROW_KEY: weights.score_row},
        job.class_name,
    )
    before, after = (
        ValidationMetrics.compute(
            [example.frame_features.candidates.compute_detections(variant) for example in examples],
            examples,
            model.classes,
        )
        for variant in (model, model.with_patch(patch))
    )
    metrics = summarize_metrics(before, after)
    return ValidationResult("applied", (patch,), metrics, time.process_time() - start_seconds)

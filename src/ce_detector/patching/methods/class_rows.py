"""Class patches: rows of the classification layer's weights, fitted to the other views' labels.

Locations are split into folds for cross-validation, so every frame is held out once, which a class
with few objects needs. A patch is the mean of the rows fitted for the folds.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ce_core.detections import Detections
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, TAUGHT_PATCH_TYPE, Patch
from ce_core.geometry.matching import MATCH_IOU, find_best_overlaps
from ce_detector.patching.cache import Example
from ce_detector.patching.job import PatchCandidate, PatchJob
from ce_detector.patching.validation import ValidationMetrics

L2_PENALTY = 20.0
"""Weight of the squared distance to the base row, relative to the RoIs' summed cross-entropy."""
_BIAS_FEATURE_SCALE = 10.0
_FOLD_COUNT = 3
_FOLD_INDICES = np.arange(_FOLD_COUNT)[:, None]
_MIN_DETECTION_LOG_ODDS, _MIN_ACTIVE_LOG_ODDS = -5.0, -7.0
"""Below these log-odds of a class, a RoI affects no detection, and no fit, respectively."""


def train_class_patches(job: PatchJob) -> PatchCandidate | None:
    """A patch for each class whose new row outperforms the current one on held-out locations."""
    model = job.detector.model
    examples = job.refresh_examples()
    taught_classes = [patch.class_name for patch in model.get_patches(TAUGHT_PATCH_TYPE)]
    class_names = [job.class_name] if job.class_name else model.spec.classes
    class_names = [
        name
        for name in class_names
        if name not in taught_classes and _spans_multiple_folds(examples, name)
    ]
    if not class_names:
        return None
    features, target_scores, _, example_indices = build_roi_training_set(
        examples, model.spec.classes
    )
    folds = np.array([example.location_id % _FOLD_COUNT for example in examples])

    training_sets = [
        _RoiTrainingSet(features[mask], target_scores[mask])
        for mask in folds[example_indices] != _FOLD_INDICES
    ]

    def compute_detections(fold_rows: np.ndarray, indices: Iterable[int]) -> dict[int, Detections]:
        return {
            index: examples[index].frame_features.candidates.compute_detections(
                model, fold_rows[folds[index]]
            )
            for index in indices
        }

    fold_rows, patches = np.stack([model.class_weights] * _FOLD_COUNT), []
    all_indices = range(len(examples))
    detections = compute_detections(fold_rows, all_indices)
    best_metrics = ValidationMetrics.compute(list(detections.values()), examples, model.classes)
    for name in class_names:
        index, trial_rows = 1 + model.spec.classes.index(name), fold_rows.copy()
        is_affected = np.zeros(len(features), bool)
        for fold, rows in enumerate(trial_rows):
            compute_log_odds = _create_log_odds_function(features, rows, index)
            previous_log_odds = compute_log_odds(rows[index])
            rows[index] = training_sets[fold].fit_row(
                rows, index, model.tensors[CLASS_WEIGHTS_KEY][index]
            )
            is_affected |= (folds[example_indices] == fold) & (
                np.maximum(previous_log_odds, compute_log_odds(rows[index]))
                > _MIN_DETECTION_LOG_ODDS
            )
        trial_detections = detections | compute_detections(
            trial_rows, np.unique(example_indices[is_affected]).tolist()
        )
        trial_metrics = ValidationMetrics.compute(
            list(trial_detections.values()), examples, model.classes
        )
        if (
            trial_metrics.map50 > best_metrics.map50
            and trial_metrics.agreed_count >= best_metrics.agreed_count
        ):
            fold_rows, best_metrics, detections = trial_rows, trial_metrics, trial_detections
            patches.append(
                Patch(
                    CLASS_PATCH_TYPE,
                    model.base_id,
                    model.backbone_id,
                    {CLASS_ROW_KEY: trial_rows[:, index].mean(0)},
                    name,
                )
            )
    return PatchCandidate(
        tuple(patches), examples, list(compute_detections(fold_rows, all_indices).values())
    )


def build_roi_training_set(
    examples: Sequence[Example], classes: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return four arrays over the N RoIs that enough other views cover.

    They are the (N, F + 1) features, whose last column is 1; the (N, classes) target scores; the
    (N, 8) boxes of the RoI and of its label; and the (N,) index of each RoI's example.
    """
    parts = []
    for index, example in enumerate(examples):
        candidates = example.frame_features.candidates
        objects = example.labels.objects.with_classes(classes)
        is_covered = example.labels.get_coverage_mask(candidates.boxes)
        boxes = np.tile(candidates.boxes[is_covered], 2)
        best_matches, ious = find_best_overlaps(boxes[:, :4], objects.boxes)
        is_positive, scores = ious >= MATCH_IOU, np.zeros((len(boxes), len(classes)), np.float32)
        scores[is_positive] = objects.class_scores[best_matches[is_positive]]
        boxes[is_positive, 4:] = objects.boxes[best_matches[is_positive]]
        features = np.pad(candidates.features[is_covered], ((0, 0), (0, 1)), constant_values=1)
        parts.append((features.astype(np.float32), scores, boxes, np.full(len(boxes), index)))
    features, scores, boxes, example_indices = map(np.concatenate, zip(*parts, strict=True))
    return features, scores, boxes, example_indices


def _spans_multiple_folds(examples: Sequence[Example], class_name: str) -> bool:
    class_examples = [example for example in examples if example.contains_class(class_name)]
    return len({example.location_id % _FOLD_COUNT for example in class_examples}) > 1


def _create_log_odds_function(
    features: np.ndarray, rows: np.ndarray, row_index: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a replacement for `rows[row_index]` to each RoI's log-odds."""
    logits = np.delete(rows, row_index, 0) @ features.T
    other_logsumexp = (max_logits := logits.max(0)) + np.log(np.exp(logits - max_logits).sum(0))
    return lambda row: features @ row - other_logsumexp


class _RoiTrainingSet:
    def __init__(self, features: np.ndarray, target_scores: np.ndarray) -> None:
        """(N, F + 1) features whose last column is 1, and (N, classes) target scores."""
        self._features, self._target_scores = features, target_scores
        # Centring decouples the bias from the weights, so it can be regularised less.
        self._feature_offset = np.append(
            features[:, :-1].mean(0), np.float32(1 - _BIAS_FEATURE_SCALE)
        )

    def fit_row(self, rows: np.ndarray, row_index: int, base_row: np.ndarray) -> np.ndarray:
        """Fit one class's row, with background and the other classes' RoIs as negatives.

        Most RoIs are easy negatives, which join the active set only once their log-odds rise.
        """
        compute_log_odds = _create_log_odds_function(self._features, rows, row_index)
        target_scores = self._target_scores[:, row_index - 1]
        base_log_odds, weight_delta = compute_log_odds(base_row), np.zeros(len(base_row))
        is_active = (base_log_odds > _MIN_ACTIVE_LOG_ODDS) | (
            target_scores > np.exp(_MIN_ACTIVE_LOG_ODDS)
        )
        while True:
            centred_features = self._features[is_active] - self._feature_offset
            weight_delta = _fit_logistic_regression(
                centred_features, base_log_odds[is_active], target_scores[is_active], weight_delta
            )
            row = (base_row + weight_delta).astype(np.float32)
            row[-1] -= self._feature_offset @ weight_delta
            log_odds = compute_log_odds(row)
            if not (log_odds[~is_active] > _MIN_DETECTION_LOG_ODDS).any():
                return row
            is_active |= log_odds > _MIN_ACTIVE_LOG_ODDS


def _fit_logistic_regression(
    features: np.ndarray,
    offsets: np.ndarray,
    target_scores: np.ndarray,
    initial_weights: np.ndarray,
) -> np.ndarray:
    """With the other rows fixed, softmax cross-entropy is a logistic regression with offsets."""

    def compute_loss_and_gradient(weight_delta: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = offsets + features @ weight_delta.astype(np.float32)
        cross_entropy = (np.logaddexp(0, log_odds) - target_scores * log_odds).sum(dtype=np.float64)
        gradient = (expit(log_odds) - target_scores) @ features
        return (
            cross_entropy + L2_PENALTY / 2 * weight_delta @ weight_delta,
            gradient + L2_PENALTY * weight_delta,
        )

    options = {"maxiter": 40, "ftol": 1e-6}
    return np.asarray(
        minimize(
            compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B", options=options
        ).x
    )

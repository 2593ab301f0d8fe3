"""The model variants of the paper's Tables 6 and 7. Each maps frame features to detections."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ce_core.detections import Detections
from ce_core.formats.model_file import Model
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_detector.detector import Detector, FrameFeatures
from ce_detector.patching.cache import Example
from ce_detector.patching.methods.paper import ClassWeights, fit_by_sgd

ModelVariant = Callable[[FrameFeatures], Detections]

_PRUNING_RATIO = 0.3  # The paper does not state its ratio.
_DISTILLATION_LEARNING_RATE, _DISTILLATION_STEP_COUNT = 0.05, 50


def fit_class_rows(
    model: Model,
    examples: Sequence[Example],
    class_names: Sequence[str],
    seed: int,
    **fit_options: bool,
) -> dict[int, ClassWeights]:
    """Return fitted weights by classifier row, for the `class_names` that occur in `examples`."""
    fits = (
        (name, fit_by_sgd(examples, model.classes, model.class_weights, name, seed, **fit_options))
        for name in class_names
    )
    return {1 + model.classes.index(name): rows for name, rows in fits if rows}


def create_fitted_variant(model: Model, fitted_rows: dict[int, ClassWeights]) -> ModelVariant:
    rows = model.class_weights.copy()
    for index, weights in fitted_rows.items():
        rows[index] = weights.score_row

    def detect_objects(frame_features: FrameFeatures) -> Detections:
        boxes = frame_features.candidates.boxes.copy()
        features = np.pad(frame_features.candidates.features, ((0, 0), (0, 1)), constant_values=1)
        best_rows = 1 + (features @ rows[1:].T).argmax(1)
        for index, weights in fitted_rows.items():
            class_boxes, shifts = (
                boxes[best_rows == index],
                features[best_rows == index] @ weights.box_rows.T,
            )
            centres = compute_centres(class_boxes) + shifts[:, :2] * compute_sizes(class_boxes)
            half_sizes = compute_sizes(class_boxes) * np.exp(shifts[:, 2:]) / 2
            boxes[best_rows == index] = np.hstack([centres - half_sizes, centres + half_sizes])
        return replace(frame_features.candidates, boxes=boxes).compute_detections(model, rows)

    return detect_objects


def distil_biases(teacher: Model, student_rows: dict[int, ClassWeights]) -> dict[int, ClassWeights]:
    """Train each student's bias on the squared difference between its logit and the teacher's.

    Teacher and student share their weights, so for any input that difference equals the difference
    of their biases.
    """
    trained = {}
    for index, student in student_rows.items():
        score_row = student.score_row.copy()
        for _ in range(_DISTILLATION_STEP_COUNT):
            score_row[-1] -= (
                _DISTILLATION_LEARNING_RATE * 2 * (score_row[-1] - teacher.class_weights[index, -1])
            )
        trained[index] = replace(student, score_row=score_row)
    return trained


def create_pruned_head_variant(detector: Detector) -> ModelVariant:
    """Zero the channels with the smallest L1 norms in both layers of the fast head."""
    tensors = dict(detector.model.tensors)
    for layer, norm_layer in (("appearance", "hidden.0"), ("hidden.2", "hidden.3")):
        norms = np.abs(tensors[f"body.{layer}.weight"].astype(np.float32)).sum(1)
        for part in ("weight", "bias"):
            tensors[f"body.{norm_layer}.{part}"] = tensors[f"body.{norm_layer}.{part}"] * (
                norms > np.quantile(norms, _PRUNING_RATIO)
            )
    return detector.with_model(Model.create(detector.model.spec, tensors)).decode_detections

"""Estimating each view's reliability from the objects that other views detect too.

Counting agreement would let three hazy views outvote a clear one. However, a clear view confirms
the hazy views' detections, while they miss many of its own, and its scores are more confident. An
object that only one view detects is ignored, so false positives do not raise reliability.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ce_core.detections import CONFIDENT_SCORE

# Evidence loses half its weight after this many objects.
_HALF_LIFE_OBJECTS = 96.0
# The prior equals one object that the view detected well.
_PRIOR_SUMS = np.array([[0.9, 1.0], [0.9, 1.0]])
_WEIGHT_EXPONENT, _MAP_WEIGHT_EXPONENT = 10, 4
_MIN_WEIGHT = 1e-4


def compute_relative_weights(reliability: np.ndarray) -> np.ndarray:
    """The most reliable view gets weight 1, and one that is 20% less reliable gets about 0.1."""
    return np.maximum((reliability / reliability.max()) ** _WEIGHT_EXPONENT, _MIN_WEIGHT)


def compute_absolute_weight(reliability: float) -> float:
    """Return a weight on a fixed scale, for evidence that is collected at different times.

    It is less steep than the relative weight, since the first view to pass has no reference.
    """
    return max(reliability, 0.05) ** _MAP_WEIGHT_EXPONENT


class ReliabilityEstimator:
    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
        self._model_ids: dict[str, str] = {}

    def get_reliability(self, view: str) -> float:
        """From 0 to 1: recall of other views' confident detections, times its own mean
        confidence."""
        numerators, denominators = (self._sums[view] + _PRIOR_SUMS).T
        return float((numerators / denominators).prod())

    def record_model(self, view: str, model_id: str) -> None:
        """Record the view's model. After a change, earlier evidence retains 10% of its weight."""
        if self._model_ids.setdefault(view, model_id) != model_id:
            self._model_ids[view] = model_id
            self._sums[view] *= 0.1

    def add_scene(
        self,
        views: Sequence[str],
        scores: np.ndarray,
        coverage_mask: np.ndarray,
        class_mask: np.ndarray,
    ) -> None:
        """Add one scene's (views, objects, classes) scores.

        `coverage_mask` is (views, objects): the objects within each view's footprint. `class_mask`
        is (views, classes): the classes that each view's model has.
        """
        shared_mask = scores.any(2).sum(0) > 1
        if not shared_mask.any():
            return
        scores, coverage_mask = scores[:, shared_mask], coverage_mask[:, shared_mask]
        second_highest, highest = np.partition(scores, -2, axis=0)[-2:]
        for view, view_scores, is_covered, is_known_class in zip(
            views, scores, coverage_mask, class_mask, strict=True
        ):
            # The highest score among the other views.
            reference_scores = np.where(view_scores == highest, second_highest, highest)[is_covered]
            self.record_scores(
                view,
                view_scores[is_covered],
                reference_scores * is_known_class,
                view_scores[view_scores >= CONFIDENT_SCORE],
            )

    def record_scores(
        self,
        view: str,
        own_scores: np.ndarray,
        reference_scores: np.ndarray,
        confident_scores: np.ndarray,
    ) -> None:
        """Update the view's reliability from its scores and the others' for the same objects.

        `confident_scores` are the scores of the view's own confident detections.
        """
        reference_mask = reference_scores >= CONFIDENT_SCORE
        recall_sums = (
            np.minimum(own_scores, reference_scores)[reference_mask].sum(),
            reference_scores[reference_mask].sum(),
        )
        confidence_sums = confident_scores.sum(), len(confident_scores)
        decay_factor = 0.5 ** (max(recall_sums[1], confidence_sums[1]) / _HALF_LIFE_OBJECTS)
        self._sums[view] = decay_factor * self._sums[view] + (recall_sums, confidence_sums)

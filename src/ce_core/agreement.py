"""Agreement between one view's detections and the labels fused from the other views."""

from collections import defaultdict, deque

import numpy as np

from ce_core.detections import CONFIDENT_SCORE, Detections
from ce_core.geometry.matching import MATCH_IOU, find_best_overlaps
from ce_core.protocols import AgreementCounts, Labels


def count_agreement(detections: Detections, labels: Labels) -> np.ndarray:
    """Return (classes, 3) counts of agreed, missed and extra objects.

    `detections` and `labels` must use the same classes.
    """
    confident = detections.filter_by_score(CONFIDENT_SCORE)
    reference = labels.objects.filter_by_score(CONFIDENT_SCORE)
    confident = confident[labels.get_coverage_mask(confident.boxes)]
    best_indices, ious = find_best_overlaps(confident.boxes, reference.boxes)
    has_match = ious >= MATCH_IOU
    matched = best_indices[has_match]
    matched = np.unique(matched[reference.labels[matched] == confident.labels[has_match]])
    agreed_counts, reference_counts, detection_counts = (
        np.bincount(classes, minlength=len(detections.classes))
        for classes in (reference.labels[matched], reference.labels, confident.labels)
    )
    return np.stack(
        [agreed_counts, reference_counts - agreed_counts, detection_counts - agreed_counts], 1
    )


def compute_agreement_ratio(counts: np.ndarray) -> np.ndarray:
    """Return agreed / total for (..., 3) counts, or NaN where the total is 0."""
    total = counts.sum(-1)
    return counts[..., 0] / np.where(total > 0, total, np.nan)


class AgreementWindow:
    """Agreement counts by view and class, summed over each view's last `scene_count` scenes."""

    def __init__(self, scene_count: int) -> None:
        self.classes: list[str] = []
        self.totals: dict[str, np.ndarray] = {}
        """Maps a view name to its (classes, 3) counts."""
        self._max_scene_count = scene_count
        self._history: dict[str, deque[np.ndarray]] = defaultdict(deque)

    def add_counts(self, agreement_counts: AgreementCounts) -> None:
        if new_classes := [name for name in agreement_counts.classes if name not in self.classes]:
            self.classes += new_classes
            self.totals = {
                view: np.pad(total, ((0, len(new_classes)), (0, 0)))
                for view, total in self.totals.items()
            }
        counts = np.zeros((len(agreement_counts.views), len(self.classes), 3), np.int64)
        counts[:, [self.classes.index(name) for name in agreement_counts.classes]] = (
            agreement_counts.counts
        )
        for view, scene_counts in zip(agreement_counts.views, counts, strict=True):
            self.totals[view] = self.totals.get(view, 0) + scene_counts
            self._history[view].append(scene_counts)
            if len(self._history[view]) > self._max_scene_count:
                oldest = self._history[view].popleft()
                self.totals[view][: len(oldest)] -= oldest

    def get_agreement_by_view(self) -> dict[str, float]:
        return {
            view: float(compute_agreement_ratio(total.sum(0)))
            for view, total in self.totals.items()
        }

"""An object's class scores, accumulated over passes.

A pass is a sequence of consecutive frames in which one view covers the object.
"""

from dataclasses import dataclass

import numpy as np

PASS_GAP_SECONDS = 10.0
"""After this gap between a view's frames of an object, the next frame starts a new pass."""
MAX_PASS_SECONDS = 30.0
# Errors within a pass are correlated, so a pass longer than this gains no further weight.
_PASS_SATURATION_SECONDS = 4.0
_MAX_PASSES = 12
# Old passes decay, since another aircraft may park at the same position.
_HALF_LIFE_SECONDS = 300.0
_MIN_DECAY_FACTOR = 0.05


@dataclass(frozen=True, eq=False)
class FrameEvidence:
    """The properties of a frame that determine its weight as evidence."""

    view: str
    time: float
    interval_seconds: float
    """Time since the view's previous frame, at most 1 s, so that frame rate does not add weight."""
    weight: float
    """Combines the view's reliability, its configured weight, and this frame's agreement with the
    map."""
    class_mask: np.ndarray
    """True for each class that the view's model has."""
    log_detail: float
    """Logarithm of the image's high-frequency contrast."""


@dataclass(eq=False)
class _PassEvidence:
    view: str
    start_time: float
    end_time: float
    sums: np.ndarray
    """(2, classes): weighted scores, and the weights."""
    observed_seconds: float = 0.0

    def compute_decayed_sums(self, time: float) -> np.ndarray:
        decay_factor = max(0.5 ** ((time - self.end_time) / _HALF_LIFE_SECONDS), _MIN_DECAY_FACTOR)
        return self.sums * (
            decay_factor
            * _PASS_SATURATION_SECONDS
            / max(self.observed_seconds, _PASS_SATURATION_SECONDS)
        )

    def is_other_pass(self, view: str, time: float) -> bool:
        return (
            view != self.view
            or not self.start_time - PASS_GAP_SECONDS < time < self.end_time + PASS_GAP_SECONDS
        )


class ClassEvidence:
    """An object's class scores are the weighted mean over the passes.

    A frame that covers the object but does not detect it votes zero.
    """

    def __init__(self, class_count: int) -> None:
        self._passes: list[_PassEvidence] = []
        self._zero_sums = np.zeros((2, class_count))

    def add_scores(
        self, frame_evidence: FrameEvidence, scores: np.ndarray | float, weight: float = 1.0
    ) -> None:
        current_pass = next(
            (
                pass_evidence
                for pass_evidence in reversed(self._passes)
                if pass_evidence.view == frame_evidence.view
            ),
            None,
        )
        if not current_pass or frame_evidence.time > min(
            current_pass.end_time + PASS_GAP_SECONDS, current_pass.start_time + MAX_PASS_SECONDS
        ):
            current_pass = _PassEvidence(
                frame_evidence.view,
                frame_evidence.time,
                frame_evidence.time,
                self._zero_sums.copy(),
            )
            self._limit_passes([*self._passes], frame_evidence.time)
            self._passes.append(current_pass)
        weights = (
            weight
            * frame_evidence.weight
            * frame_evidence.interval_seconds
            * frame_evidence.class_mask
        )
        current_pass.sums += (weights * scores, weights)
        current_pass.end_time = frame_evidence.time
        current_pass.observed_seconds = (
            current_pass.observed_seconds + frame_evidence.interval_seconds
        )

    def compute_scores(self) -> np.ndarray:
        return self._average_passes(self._passes)[0]

    def compute_scores_excluding_pass(self, view: str, time: float) -> tuple[np.ndarray, float]:
        """Return the scores and the highest weight of all passes except that of `view` at `time`.

        The weight is 0 if there is no other pass.
        """
        return self._average_passes(
            [
                pass_evidence
                for pass_evidence in self._passes
                if pass_evidence.is_other_pass(view, time)
            ]
        )

    @property
    def max_weight(self) -> float:
        return self._average_passes(self._passes)[1]

    @property
    def views(self) -> list[str]:
        return sorted(
            {pass_evidence.view for pass_evidence in self._passes if pass_evidence.sums[0].any()}
        )

    def merge_evidence(self, other: "ClassEvidence") -> None:
        passes = sorted(
            [*self._passes, *other._passes], key=lambda pass_evidence: pass_evidence.start_time
        )
        self._limit_passes(passes, passes[-1].end_time)

    def decay_weights(self, factor: float) -> None:
        for pass_evidence in self._passes:
            pass_evidence.sums *= factor

    def add_classes(self, new_class_count: int) -> None:
        """Append `new_class_count` classes without any evidence."""
        self._zero_sums = np.pad(self._zero_sums, ((0, 0), (0, new_class_count)))
        for pass_evidence in self._passes:
            pass_evidence.sums = np.pad(pass_evidence.sums, ((0, 0), (0, new_class_count)))

    def _limit_passes(self, passes: list[_PassEvidence], time: float) -> None:
        while len(passes) >= _MAX_PASSES:
            passes.remove(
                min(
                    passes,
                    key=lambda pass_evidence: pass_evidence.compute_decayed_sums(time)[1].max(),
                )
            )
        self._passes = passes

    def _average_passes(self, passes: list[_PassEvidence]) -> tuple[np.ndarray, float]:
        latest_time = max((pass_evidence.end_time for pass_evidence in passes), default=0.0)
        sums, weights = sum(
            (pass_evidence.compute_decayed_sums(latest_time) for pass_evidence in passes),
            self._zero_sums,
        )
        scores = sums / np.maximum(weights, 1e-300)
        max_weight = max(
            (
                pass_evidence.sums[1].max() / pass_evidence.observed_seconds
                for pass_evidence in passes
            ),
            default=0.0,
        )
        # Views may have different classes, so the scores can sum to more than 1.
        return scores / max(scores.sum(), 1), max_weight

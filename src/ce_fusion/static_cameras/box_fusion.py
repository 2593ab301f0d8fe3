"""Box fusion over successive scenes, and the factory that selects it for a preset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ce_core.protocols import MIN_REFERENCE_VIEWS
from ce_fusion.reliability import ReliabilityEstimator
from ce_fusion.static_cameras.voting import SceneVote, ViewEvidence


class BoxFusion(Protocol):
    def fuse_scene(self, evidence: Sequence[ViewEvidence]) -> SceneVote: ...


class PaperBoxFusion:
    """The paper's method: reliability is ignored, and a view's labels include its own vote."""

    def fuse_scene(self, evidence: Sequence[ViewEvidence]) -> SceneVote:
        return SceneVote(evidence, include_own_vote=True)


class ReliabilityWeightedBoxFusion:
    """Weights each view by its reliability, as estimated from earlier scenes."""

    def __init__(self) -> None:
        self._reliability, self._last_stamp_ns = ReliabilityEstimator(), 0

    def fuse_scene(self, evidence: Sequence[ViewEvidence]) -> SceneVote:
        observations = [entry.observation for entry in evidence]
        has_enough_views = len(observations) > MIN_REFERENCE_VIEWS
        if has_enough_views:
            stamp_ns = min(observation.stamp_ns for observation in observations)
            if stamp_ns < self._last_stamp_ns:
                # A bag has looped. Reset, so that every loop gives the same results.
                self._reliability = ReliabilityEstimator()
            self._last_stamp_ns = stamp_ns
        for observation in observations:
            self._reliability.record_model(observation.view, observation.model_id)
        vote = SceneVote(
            [
                replace(
                    entry, reliability=self._reliability.get_reliability(entry.observation.view)
                )
                for entry in evidence
            ]
        )
        if has_enough_views:
            vote.update_reliability(self._reliability)
        return vote


def create_box_fusion(preset: str = "default") -> BoxFusion:
    """Return the box fusion for `preset`, which is "default" or "paper"."""
    return PaperBoxFusion() if preset == "paper" else ReliabilityWeightedBoxFusion()

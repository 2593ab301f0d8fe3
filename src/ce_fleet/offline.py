"""Runs the pipeline in rounds over a fixed set of scenes from static cameras."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_core.image_statistics import compute_image_statistics
from ce_core.protocols import AgreementCounts, Observation
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.detector import Detector, FrameFeatures
from ce_detector.patching.location_index import Location
from ce_fleet.pipeline import Pipeline, ReportCallback
from ce_fusion.service import FusionService
from ce_fusion.static_cameras.voting import SceneVote
from ce_policy.rounds import BasePolicy


@dataclass(frozen=True)
class CachedFrame:
    """An image's features, stored so that later rounds need not run the backbone again."""

    location: Location
    frame_features: FrameFeatures
    image_statistics: np.ndarray


Scene = dict[str, CachedFrame]
"""Frames by view name. Fusing a scene updates its features in place for the current patches."""


class OfflineFleet:
    def __init__(
        self,
        detector: Detector,
        fusion_settings: Mapping[str, ViewFusionSettings],
        patch_directory: Path,
        *,
        guard_paths: Mapping[str, Path] | None = None,
        preset: str = "default",
        seed: int = 0,
    ) -> None:
        self.views = {
            view: AdaptiveView(
                view,
                detector,
                patch_directory / view,
                guard_path=(guard_paths or {}).get(view),
                preset=preset,
                seed=seed,
            )
            for view in fusion_settings
        }
        # Static cameras produce no map, so fusion writes nothing to its output directory.
        fusion_service = FusionService(fusion_settings, FusionSettings(), preset, patch_directory)
        self._pipeline = Pipeline(self.views, fusion_service)
        self._frame_ids = itertools.count(1)

    def extract_features(self, view: str, image: np.ndarray) -> CachedFrame:
        adaptive_view = self.views[view]
        features = adaptive_view.detector.extract_features(image)
        location = adaptive_view.location_index.locate_image(image)
        return CachedFrame(location, features, compute_image_statistics(features.pixels))

    def fuse_scene(self, scene: Scene) -> tuple[SceneVote, AgreementCounts]:
        """Fuse one scene, and deliver the resulting labels to its views."""
        frame_id = next(self._frame_ids)
        observations = [self._create_observation(scene, view, frame_id) for view in scene]
        fused_scene = self._pipeline.fuse_scene(observations)
        return fused_scene.vote, fused_scene.agreement_counts

    def adapt_views(
        self,
        scenes: list[Scene],
        policy: BasePolicy,
        max_rounds: int,
        report_callback: ReportCallback = lambda report: None,
    ) -> None:
        """Run up to `max_rounds` rounds with transfers, and a final one that only measures.

        Each scene must have been fused once before, to initialise the views' reliability.
        """
        for round_index in range(max_rounds + 1):
            should_decide = round_index < max_rounds
            if not self.run_round(scenes, policy, report_callback, should_decide=should_decide):
                break

    def run_round(
        self,
        scenes: list[Scene],
        policy: BasePolicy,
        report_callback: ReportCallback = lambda report: None,
        *,
        should_decide: bool = True,
    ) -> bool:
        """Fuse all scenes, then run the transfers that the policy requests.

        Returns whether another round could change a model.
        """
        # Training excludes the labels of earlier rounds, which came from less accurate models.
        first_frame_id = next(self._frame_ids)
        self._pipeline.policy = policy
        try:
            for scene in scenes:
                self.fuse_scene(scene)
            transfer_count = self._pipeline.close_round(first_frame_id, should_decide=should_decide)
            self._pipeline.run_transfers(report_callback)
        finally:
            self._pipeline.policy = None  # scenes that are fused between rounds must not count
        return transfer_count > 0 or not policy.has_converged

    def _create_observation(self, scene: Scene, view: str, frame_id: int) -> Observation:
        adaptive_view, frame = self.views[view], scene[view]
        detector = adaptive_view.detector
        features = detector.refresh_features(frame.frame_features)
        scene[view] = replace(frame, frame_features=features)
        adaptive_view.cache.add_frame(frame_id, frame.location, features)
        return Observation(
            view=view,
            frame_number=frame_id,
            stamp_ns=frame_id,
            width=features.width,
            height=features.height,
            detections=detector.suppress_duplicates(detector.decode_detections(features)),
            model_id=detector.model.identity,
            image_statistics=frame.image_statistics,
        )

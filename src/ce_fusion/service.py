"""Fusion without ROS: observations in; fused detections, the map, labels and agreement out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ce_core.agreement import AgreementWindow, compute_agreement_ratio
from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_core.detections import Detections
from ce_core.formats.object_map import ObjectMap
from ce_core.geometry.viewpoint import Viewpoint
from ce_core.protocols import MAP_VIEW_NAME, AgreementCounts, Labels, Observation
from ce_fusion.mapping.map_manager import BEFORE_LOOP_DIRECTORY, MapManager
from ce_fusion.static_cameras.box_fusion import create_box_fusion
from ce_fusion.static_cameras.scenes import SceneMatcher
from ce_fusion.static_cameras.voting import SceneVote, ViewEvidence

_AGREEMENT_WINDOW_SCENES = 32
_MAP_UPDATE_PERIOD_SECONDS = 0.5
_VIEW_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class FusedScene:
    """The result of fusing one scene: the simultaneous frames of the static cameras."""

    vote: SceneVote
    detections: Detections
    """The vote's detections with their output scores, filtered by `min_score`."""
    agreement_counts: AgreementCounts
    """Has no views if the scene has too few for a comparison."""


@dataclass(frozen=True, eq=False)
class MapUpdate:
    stamp_ns: int
    object_map: ObjectMap


@dataclass(frozen=True, eq=False)
class AgreementUpdate:
    agreement_counts: AgreementCounts
    recent_agreement: np.ndarray
    """(views, classes): the agreement ratio over each view's most recent scenes."""


type FusionOutput = FusedScene | MapUpdate | Labels | AgreementUpdate


class FusionService:
    """Adds observations with a viewpoint to the map, and groups the others into scenes.

    Methods return their outputs in publishing order. `now` is a monotonic time in seconds.
    `warning_callback` receives a deduplication key and a message.
    """

    def __init__(
        self,
        view_settings: Mapping[str, ViewFusionSettings],
        settings: FusionSettings,
        preset: str,
        output_directory: Path,
        warning_callback: Callable[[str, str], None] = lambda key, text: None,
    ) -> None:
        self._view_settings = view_settings
        self._settings = settings
        self._report_warning = warning_callback
        self._scene_matcher = SceneMatcher(view_settings, settings.tolerance, settings.deadline)
        self._box_fusion = create_box_fusion(preset)
        self._map_manager = MapManager(view_settings, settings, output_directory)
        self._reliability: dict[str, float] = {}
        self._recent_counts = AgreementWindow(_AGREEMENT_WINDOW_SCENES)
        self._scene_count = self._frame_count = self._object_count = 0
        self._is_map_update_pending = False
        self._last_map_update_time = -np.inf
        self._clock_skews: dict[str, float] = {}
        self._moving_view_receive_times: dict[str, float] = {}

    def add_observation(self, observation: Observation, now: float) -> list[FusionOutput]:
        view = observation.view
        offset_ns = round(self._view_settings[view].clock_offset * 1e9)
        observation = replace(observation, stamp_ns=observation.stamp_ns - offset_ns)
        if observation.viewpoint:
            return self._add_to_map(observation, observation.viewpoint, now)
        previous_late_count = self._scene_matcher.late_counts[view]
        outputs = self._fuse_scenes(self._scene_matcher.add_observation(observation, now))
        # The first late frame is not reported: one is expected when an inactive view resumes.
        if self._scene_matcher.late_counts[view] > previous_late_count > 0:
            self._report_warning(
                f"late {view}",
                f"view {view}: observations arrive after the fusion timeout "
                f"(deadline={self._settings.deadline:g} s)",
            )
        return outputs

    def fuse_scene(self, scene: Sequence[Observation]) -> list[FusionOutput]:
        """Fuse observations that are already grouped. The first output is the `FusedScene`."""
        evidence = [
            ViewEvidence.from_static_camera(observation, self._view_settings[observation.view])
            for observation in scene
        ]
        vote = self._box_fusion.fuse_scene(evidence)
        detections = vote.fused_detections.rescore_for_output(self._settings.min_score)
        labels, agreement_counts = vote.compute_agreement()
        self._scene_count += 1
        return [
            FusedScene(vote, detections, agreement_counts),
            *labels,
            *self._update_agreement(agreement_counts),
        ]

    def process_timeouts(self, now: float) -> list[FusionOutput]:
        """Fuse the scenes whose deadline has expired, and add a map update if one is due."""
        outputs = self._fuse_scenes(self._scene_matcher.expire_scenes(now))
        is_update_due = now - self._last_map_update_time >= _MAP_UPDATE_PERIOD_SECONDS
        if self._is_map_update_pending and is_update_due:
            self._last_map_update_time, self._is_map_update_pending = now, False
            object_map = self._map_manager.build_object_map()
            self._object_count = len(object_map.objects)
            outputs.append(MapUpdate(self._map_manager.stamp_ns, object_map))
        return outputs

    def save_map(self) -> None:
        self._map_manager.save_map()

    def get_status(self, now: float) -> dict[str, object]:
        """Return the diagnostic values, and warn about inactive and unsynchronised views."""
        self._check_views(now)
        status: dict[str, object] = {
            "scenes": self._scene_count,
            "late": self._scene_matcher.late_counts.total(),
        }
        if self._frame_count:
            status |= {"frames": self._frame_count, "objects": self._object_count}
        view_metrics = {
            "agreement": self._recent_counts.get_agreement_by_view(),
            "reliability": self._reliability,
            "clock_offset": self._map_manager.clock_offsets,
        }
        return status | {
            f"{metric_name}/{view}": f"{value:.3f}"
            for metric_name, values in view_metrics.items()
            for view, value in values.items()
            if view != MAP_VIEW_NAME
        }

    def _check_views(self, now: float) -> None:
        timed_out_views = [
            view
            for view, receive_time in self._moving_view_receive_times.items()
            if now - receive_time > _VIEW_TIMEOUT_SECONDS
        ]
        for view in [*self._scene_matcher.get_inactive_views(), *timed_out_views]:
            self._report_warning(
                f"inactive {view}", f"view {view}: no observations received; fusing without it"
            )
        for view in self._scene_matcher.get_unmatched_views():
            self._report_warning(
                f"unmatched {view}",
                f"view {view}: its stamps match no other view's within "
                f"tolerance={self._settings.tolerance:g} s; check the clock synchronisation",
            )
        # A skew must persist for two calls, because the views of a looping bag jump back at
        # slightly different times.
        previous_skews = self._clock_skews
        self._clock_skews = self._scene_matcher.get_clock_skews(now)
        for view in previous_skews.keys() & self._clock_skews.keys():
            self._report_warning(
                f"skew {view}",
                f"view {view}: stamps are skewed by {self._clock_skews[view]:+.1f} s "
                "relative to the other views",
            )

    def _add_to_map(
        self, observation: Observation, viewpoint: Viewpoint, now: float
    ) -> list[FusionOutput]:
        view = observation.view
        self._scene_matcher.remove_view(view)
        self._moving_view_receive_times[view] = now
        self._frame_count += 1
        self._is_map_update_pending = True
        if not viewpoint.gsd:
            self._report_warning(
                f"no ground {view}",
                f"view {view} sees no ground: check the parameters mount and elevation",
            )
        if not viewpoint.origin and len(self._moving_view_receive_times) > 1:
            self._report_warning(
                f"origin {view}",
                f"view {view} has no GNSS fix or origin; assuming its pose is in the map frame",
            )
        previous_loop_count = self._map_manager.loop_count
        outputs: list[FusionOutput] = []
        for labels, agreement_counts in self._map_manager.add_observation(observation, now):
            outputs += [labels, *self._update_agreement(agreement_counts)]
        if self._map_manager.loop_count > previous_loop_count:
            self._report_warning(
                "loop", f"time jumped backwards; the previous map is in {BEFORE_LOOP_DIRECTORY}"
            )
        return outputs

    def _fuse_scenes(self, scenes: list[list[Observation]]) -> list[FusionOutput]:
        return [output for scene in scenes for output in self.fuse_scene(scene)]

    def _update_agreement(self, counts: AgreementCounts | None) -> list[AgreementUpdate]:
        """Return one update, or none if no views were compared."""
        if not counts or not counts.views:
            return []
        self._recent_counts.add_counts(counts)
        self._reliability.update(zip(counts.views, counts.reliability, strict=True))
        class_indices = [self._recent_counts.classes.index(name) for name in counts.classes]
        totals = [self._recent_counts.totals[view][class_indices] for view in counts.views]
        return [AgreementUpdate(counts, compute_agreement_ratio(np.array(totals)))]

"""The DQN's state for one view, from the scenes since its imaging conditions last changed."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES
from ce_core.protocols import AgreementCounts

_WINDOW_SCENES = 128
_CHANGE_WINDOW_SCENES = 8
_MIN_STATISTICS_CHANGE = 0.3
_MIN_DEFICIT_CHANGE = 0.2
_MIN_CHANGE_Z_SCORE = 4.0


class ViewState(NamedTuple):
    agreement: float
    missed_fraction: float
    extra_fraction: float
    """The agreed, missed and extra objects are fractions of all objects, and sum to 1."""
    deficit: float
    """1 - reliability / reference reliability. The reference is the most reliable other view."""
    statistics_drift: tuple[float, ...]
    """The view's image statistics minus those of the reference view."""
    escalation_level: int
    """The number of `AUTOMATIC_PATCH_TYPES` that were already tried or skipped over."""

    def to_vector(self) -> list[float]:
        """The DQN's input. It omits the sign of the drift, to generalize to unseen fault types."""
        fractions = self.agreement, self.missed_fraction, self.extra_fraction, self.deficit
        # The square root gives small values more resolution.
        roots = np.sqrt(np.abs([*fractions, *self.statistics_drift]).clip(max=4))
        return [
            *roots.tolist(),
            *(float(self.escalation_level > index) for index in range(len(AUTOMATIC_PATCH_TYPES))),
        ]


STATE_SIZE = 4 + len(IMAGE_STATISTIC_NAMES) + len(AUTOMATIC_PATCH_TYPES)


class _SceneRecord(NamedTuple):
    counts: np.ndarray
    deficit: float
    drifts: dict[str, np.ndarray]
    """The difference in image statistics from each of the four most reliable other views."""
    reference_view: str


class SceneHistory:
    """A sliding window of the scenes in which one view had objects to compare."""

    def __init__(self) -> None:
        self._scenes: deque[_SceneRecord] = deque(maxlen=_WINDOW_SCENES)

    def __len__(self) -> int:
        return len(self._scenes)

    def add_scene(self, agreement_counts: AgreementCounts, view_index: int) -> None:
        if not agreement_counts.counts[view_index].any():
            return
        other_indices = [
            index
            for index in np.argsort(-agreement_counts.reliability, kind="stable")
            if index != view_index
        ]
        reference_reliability = max(agreement_counts.reliability[other_indices[0]], 1e-6)
        self._scenes.append(
            _SceneRecord(
                agreement_counts.counts[view_index].sum(0),
                float(1 - agreement_counts.reliability[view_index] / reference_reliability),
                {
                    agreement_counts.views[index]: agreement_counts.image_statistics[view_index]
                    - agreement_counts.image_statistics[index]
                    for index in other_indices[:4]
                },
                agreement_counts.views[other_indices[0]],
            )
        )

    def clear(self) -> None:
        self._scenes.clear()

    @property
    def object_count(self) -> int:
        return int(sum(scene.counts.sum() for scene in self._scenes))

    def compute_state(self, escalation_level: int) -> ViewState:
        counts = np.sum([scene.counts for scene in self._scenes], 0)
        agreed, missed, extra = (counts / max(counts.sum(), 1)).tolist()
        # Use medians, because the reliability estimate lags a change by several scenes.
        deficit = max(float(np.median([scene.deficit for scene in self._scenes])), 0.0)
        drift = np.median([scene.drifts[scene.reference_view] for scene in self._scenes], 0)
        return ViewState(agreed, missed, extra, deficit, tuple(drift.tolist()), escalation_level)

    def compute_recent_deficit(self, scene_count: int) -> float | None:
        """The median over the last `scene_count` scenes, or None if there are fewer."""
        if len(self._scenes) < scene_count:
            return None
        return float(np.median([scene.deficit for scene in self._scenes][-scene_count:]))

    def has_changed(self) -> bool:
        """Whether the image statistics shifted, or the deficit rose, in the latest scenes."""
        reference_view = self._scenes[-1].reference_view if self._scenes else ""
        rows = [
            (*scene.drifts[reference_view], scene.deficit)
            for scene in self._scenes
            if reference_view in scene.drifts
        ]
        if len(rows) < 2 * _CHANGE_WINDOW_SCENES:
            return False
        earlier, latest = np.split(np.array(rows), [-_CHANGE_WINDOW_SCENES])
        change = np.median(latest, 0) - np.median(earlier, 0)
        spread = 1.5 * np.median(np.abs(earlier - np.median(earlier, 0)), 0)
        noise_threshold = _MIN_CHANGE_Z_SCORE * spread / _CHANGE_WINDOW_SCENES**0.5
        statistics_changed = (np.abs(change) > np.maximum(noise_threshold, _MIN_STATISTICS_CHANGE))[
            :-1
        ].any()
        deficit_increased = change[-1] > max(noise_threshold[-1], _MIN_DEFICIT_CHANGE)
        return bool(statistics_changed or deficit_increased)

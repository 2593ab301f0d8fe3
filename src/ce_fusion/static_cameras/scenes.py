"""Grouping observations into scenes by stamp. Time is passed in, so replays are reproducible."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ce_core.protocols import Observation

# A view that misses this many consecutive scenes is inactive, and is no longer waited for.
_MAX_MISSED_SCENES = 3
_MAX_CLOSED_SCENES = 256
_WINDOW_SIZE = 16
_MAX_SKEW_SECONDS = 2.0


@dataclass(eq=False)
class _Scene:
    stamp_ns: int
    open_time: float
    observations: list[Observation] = field(default_factory=list)
    sequence_numbers: dict[str, int] = field(default_factory=dict)
    """The arrival sequence number of each view's observation."""


class SceneMatcher:
    """A scene closes once it has every active view, or `timeout_seconds` after it opened."""

    def __init__(
        self, views: Iterable[str], tolerance_seconds: float, timeout_seconds: float
    ) -> None:
        self._tolerance_ns, self._timeout_seconds = round(tolerance_seconds * 1e9), timeout_seconds
        self._missed_scene_counts = dict.fromkeys(views, 0)
        self._sequence_counter = itertools.count()
        self._open_scenes: list[_Scene] = []
        self._closed_scenes: deque[_Scene] = deque(maxlen=_MAX_CLOSED_SCENES)
        self._last_arrivals: dict[str, tuple[int, float]] = {}
        self._intervals_ns: deque[int] = deque(maxlen=_WINDOW_SIZE)
        self._unmatched_history = {
            view: deque[bool](maxlen=_WINDOW_SIZE) for view in self._missed_scene_counts
        }
        self.late_counts: Counter[str] = Counter()
        """Number of observations that arrived after their scene had closed, by view."""

    def add_observation(self, observation: Observation, now: float) -> list[list[Observation]]:
        """Return the scenes that this observation closes, oldest first. `now` is in seconds."""
        view, stamp_ns = observation.view, observation.stamp_ns
        if view in self._last_arrivals and stamp_ns < self._last_arrivals[view][0]:
            # The stamps jumped backwards, so those of the closed scenes will recur.
            self._closed_scenes.clear()
        elif view in self._last_arrivals and stamp_ns > self._last_arrivals[view][0]:
            self._intervals_ns.append(stamp_ns - self._last_arrivals[view][0])
        self._last_arrivals[view] = stamp_ns, now
        self._missed_scene_counts[view] = 0
        sequence_number = next(self._sequence_counter)

        # Beyond half the time between two frames, a stamp belongs to the neighbouring scene.
        tolerance_ns = min(
            [self._tolerance_ns, *((interval - 1) // 2 for interval in self._intervals_ns)]
        )
        candidates = [
            open_scene
            for open_scene in self._open_scenes
            if abs(open_scene.stamp_ns - stamp_ns) <= tolerance_ns
        ]
        candidates = [
            open_scene for open_scene in candidates if view not in open_scene.sequence_numbers
        ]
        scene = min(
            candidates, key=lambda open_scene: abs(open_scene.stamp_ns - stamp_ns), default=None
        )
        if scene is None:
            for closed_scene in reversed(self._closed_scenes):
                if (
                    view not in closed_scene.sequence_numbers
                    and abs(closed_scene.stamp_ns - stamp_ns) <= tolerance_ns
                ):
                    closed_scene.sequence_numbers[view] = sequence_number
                    self.late_counts[view] += 1
                    return []
            scene = _Scene(stamp_ns, now)
            self._open_scenes.append(scene)
        scene.observations.append(observation)
        scene.sequence_numbers[view] = sequence_number
        if any(
            view_name not in scene.sequence_numbers and number < _MAX_MISSED_SCENES
            for view_name, number in self._missed_scene_counts.items()
        ):
            return []
        # Every active view has reached this scene, so earlier scenes cannot gain observations.
        sequence_numbers = scene.sequence_numbers
        return self._close_scenes(
            [
                open_scene
                for open_scene in self._open_scenes
                if any(
                    number <= sequence_numbers.get(view_name, -1)
                    for view_name, number in open_scene.sequence_numbers.items()
                )
            ]
        )

    def remove_view(self, view: str) -> None:
        """Stop waiting for a view that does not take part in scenes."""
        self._missed_scene_counts.pop(view, None)

    def expire_scenes(self, now: float) -> list[list[Observation]]:
        return self._close_scenes(
            [
                open_scene
                for open_scene in self._open_scenes
                if now - open_scene.open_time >= self._timeout_seconds
            ]
        )

    def get_inactive_views(self) -> list[str]:
        return [
            view
            for view, missed_count in self._missed_scene_counts.items()
            if missed_count >= _MAX_MISSED_SCENES
        ]

    def get_unmatched_views(self) -> list[str]:
        """Return the views that are usually alone in their scenes while other views are active."""
        return [
            view
            for view, history in self._unmatched_history.items()
            if sum(history) > 0.75 * _WINDOW_SIZE
        ]

    def get_clock_skews(self, now: float) -> dict[str, float]:
        """Return each view's stamp offset from the fleet's median in seconds, if it is large."""
        stamp_offsets = {
            view_name: stamp_ns / 1e9 - receive_time
            for view_name, (stamp_ns, receive_time) in self._last_arrivals.items()
            if now - receive_time < 5
        }
        median_offset = statistics.median(stamp_offsets.values()) if stamp_offsets else 0.0
        max_skew_seconds = max(_MAX_SKEW_SECONDS, self._timeout_seconds)
        return {
            view: offset - median_offset
            for view, offset in stamp_offsets.items()
            if abs(offset - median_offset) > max_skew_seconds
        }

    def _close_scenes(self, scenes: list[_Scene]) -> list[list[Observation]]:
        scene_observations = [scene.observations for scene in scenes]
        for scene in scenes:
            self._open_scenes.remove(scene)
            self._closed_scenes.append(scene)
            active_view_count = len(self._missed_scene_counts) - len(self.get_inactive_views())
            for observation in scene.observations:
                self._unmatched_history[observation.view].append(
                    len(scene.observations) == 1 < active_view_count
                )
            scene.observations = []
            for view in self._missed_scene_counts.keys() - scene.sequence_numbers.keys():
                # A slow view misses scenes too, but stays active if it has sent since this scene
                # opened.
                if (
                    view not in self._last_arrivals
                    or self._last_arrivals[view][1] < scene.open_time
                ):
                    self._missed_scene_counts[view] += 1
        return scene_observations

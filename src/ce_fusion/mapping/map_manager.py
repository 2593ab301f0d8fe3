"""The life cycle of a fleet's map: its clock, its files, and its reset when a bag loops."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_core.formats.object_map import OBJECTS_FILE_NAME, PATHS_FILE_NAME, ObjectMap
from ce_core.outputs import rotate_output, rotate_outputs
from ce_core.protocols import Observation
from ce_fusion.mapping.clock import FleetClock
from ce_fusion.mapping.mapper import LabellingResult, Mapper

BEFORE_LOOP_DIRECTORY = "before_loop"
"""The directory in which the map is saved before a loop clears it."""
_MAX_LOOP_BACKUPS = 50


class MapManager:
    def __init__(
        self,
        view_settings: Mapping[str, ViewFusionSettings],
        settings: FusionSettings,
        output_directory: Path,
    ) -> None:
        self._view_settings = view_settings
        self._settings = settings
        self._output_directory = output_directory
        self._clock: FleetClock[Observation] = FleetClock()
        self._mapper = Mapper(view_settings, settings.origin)
        self._has_unsaved_changes = self._has_saved = False
        self.loop_count = 0

    @property
    def stamp_ns(self) -> int:
        return round(self._clock.time * 1e9)

    @property
    def clock_offsets(self) -> dict[str, float]:
        return self._clock.clock_offsets

    def add_observation(self, observation: Observation, now: float) -> list[LabellingResult]:
        has_looped, ready_observations = self._clock.add_item(
            observation.view, observation.stamp_ns / 1e9, now, observation
        )
        if has_looped:
            # The next `save_map` call reports the error.
            with suppress(OSError):
                # Keep earlier backups, since the reboot of a fleet's only drone looks like a loop.
                if self.loop_count < _MAX_LOOP_BACKUPS:
                    rotate_output(self._output_directory / BEFORE_LOOP_DIRECTORY)
                self.build_object_map().save(self._output_directory / BEFORE_LOOP_DIRECTORY)
            self._mapper = Mapper(self._view_settings, self._settings.origin)
            self.loop_count += 1
        self._has_unsaved_changes = True
        return [
            result
            for time, ready_observation in ready_observations
            for result in self._mapper.add_observation(ready_observation, time)
        ]

    def build_object_map(self) -> ObjectMap:
        return self._mapper.build_object_map(self._settings.min_score)

    def save_map(self) -> None:
        """Write the map if it has changed. An earlier run's files are renamed with a number."""
        if self._has_unsaved_changes:
            if not self._has_saved:
                rotate_outputs(
                    [
                        self._output_directory / OBJECTS_FILE_NAME,
                        self._output_directory / PATHS_FILE_NAME,
                    ]
                )
            self.build_object_map().save(self._output_directory)
            self._has_unsaved_changes, self._has_saved = False, True

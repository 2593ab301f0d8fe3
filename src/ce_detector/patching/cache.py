"""A bounded cache of a view's frames, both labelled and waiting for labels."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace

import numpy as np

from ce_core.detections import CONFIDENT_SCORE
from ce_core.protocols import Labels
from ce_detector.detector import FrameFeatures
from ce_detector.patching.location_index import Location

_MAX_PENDING_BYTES = 192 << 20  # a moving view's labels can be minutes late
_MAX_STATIC_PENDING_BYTES, _MAX_STATIC_LABELLED_BYTES = 40_000_000, 100_000_000
_MAX_PENDING_FRAMES = 4096
MAX_LABELLED_BYTES = 160 << 20
MAX_LABELLED_FRAMES = 128  # This also bounds a patch's training time.


@dataclass(frozen=True, eq=False)
class Example:
    location_id: int
    frame_features: FrameFeatures
    labels: Labels

    def contains_class(self, class_name: str) -> bool:
        return class_name in self.labels.objects.filter_by_score(CONFIDENT_SCORE).names

    @property
    def has_label_coverage(self) -> bool:
        """Whether the frame has labelled objects, or enough other views cover its centre."""
        frame_box = np.array([[0, 0, self.frame_features.width, self.frame_features.height]])
        return bool(len(self.labels.objects) or self.labels.get_coverage_mask(frame_box).any())


class _BoundedMap[T]:
    """A mapping that drops its oldest entries beyond a count or a total size."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._entries: OrderedDict[int, tuple[T, int]] = OrderedDict()
        self._max_entries, self._free_bytes = max_entries, max_bytes

    def put(self, key: int, value: T, size_bytes: int) -> None:
        self.pop(key)
        self._entries[key] = value, size_bytes
        self._free_bytes -= size_bytes
        while len(self._entries) > (1 if self._free_bytes < 0 else self._max_entries):
            self.pop(next(iter(self._entries)))

    def pop(self, key: int) -> T | None:
        value, size = self._entries.pop(key, (None, 0))
        self._free_bytes += size
        return value

    def values(self) -> list[T]:
        return [value for value, _ in self._entries.values()]


class FrameCache:
    """Keeps the newest labelled frame of each cell (see `Location`). Thread-safe."""

    def __init__(
        self,
        max_pending_bytes: int = _MAX_PENDING_BYTES,
        max_labelled_bytes: int = MAX_LABELLED_BYTES,
    ) -> None:
        self._lock = threading.Lock()
        self._pending: _BoundedMap[tuple[int, Location, FrameFeatures]]
        self._pending = _BoundedMap(_MAX_PENDING_FRAMES, max_pending_bytes)
        self._labelled: _BoundedMap[Example] = _BoundedMap(MAX_LABELLED_FRAMES, max_labelled_bytes)
        # Separate, so that a long flight over empty ground does not evict frames with objects.
        self._background: _BoundedMap[Example] = _BoundedMap(
            MAX_LABELLED_FRAMES // 4, max_labelled_bytes // 4
        )
        self.latest_frame_id = 0
        """The id of the newest frame. Ids increase monotonically."""

    @classmethod
    def for_live_view(cls, *, is_moving: bool) -> "FrameCache":
        """A static view's labels arrive within fusion's deadline, so a smaller cache suffices."""
        return cls() if is_moving else cls(_MAX_STATIC_PENDING_BYTES, _MAX_STATIC_LABELLED_BYTES)

    def add_frame(self, frame_id: int, location: Location, frame_features: FrameFeatures) -> None:
        features = frame_features.candidates.features.astype(np.float16)
        compact_features = replace(
            frame_features, candidates=replace(frame_features.candidates, features=features)
        )
        with self._lock:
            self._pending.put(
                frame_id, (frame_id, location, compact_features), compact_features.size_bytes
            )
            self.latest_frame_id = frame_id

    def add_labels(self, labels: Labels) -> None:
        with self._lock:
            if pending := self._pending.pop(labels.frame_number):
                _, location, frame_features = pending
                self._labelled.pop(location.cell_id)
                self._background.pop(location.cell_id)
                destination = self._labelled if len(labels.objects) else self._background
                destination.put(
                    location.cell_id,
                    Example(location.location_id, frame_features, labels),
                    frame_features.size_bytes,
                )

    def get_examples(self, min_frame_id: int = 0) -> list[Example]:
        with self._lock:
            examples = [*self._labelled.values(), *self._background.values()]
        return sorted(
            (example for example in examples if example.labels.frame_number >= min_frame_id),
            key=lambda example: example.labels.frame_number,
        )

    def get_unlabelled_frames(self, min_frame_id: int) -> list[FrameFeatures]:
        """The newest unlabelled frame of each cell."""
        with self._lock:
            pending = self._pending.values()
        return list(
            {
                location.cell_id: frame_features
                for frame_id, location, frame_features in pending
                if frame_id >= min_frame_id
            }.values()
        )

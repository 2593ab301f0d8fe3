"""Compares the results of two runs, with tolerances for rounding differences between CPUs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from vision_msgs.msg import Detection2D, Detection2DArray

from ce_core.errors import InputError
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_core.geometry.geodesy import to_degrees, to_metres
from ce_fleet.replay.recorder import RECORDING_DIRECTORY_NAME
from ce_ros.messages import to_nanoseconds
from ce_sources.bags.reader import Bag, is_bag

_SCORE_TOLERANCE = 0.05
_TOLERANCE_PIXELS = 2.0
_TOLERANCE_METRES = 0.5
_UNMATCHED_COST = 1e12


@dataclass(frozen=True)
class _ScoredBox:
    class_name: str
    score: float
    box: tuple[float, ...]
    """Centre x, centre y, width and height."""

    def __str__(self) -> str:
        return f"{self.class_name} ({self.score:.2f}) at {self.box[0]:.1f}, {self.box[1]:.1f}"


type _FrameDetections = dict[str, dict[tuple[int, int], list[_ScoredBox]]]
"""By topic, then by stamp in nanoseconds and the number of earlier frames with that stamp."""


@dataclass(frozen=True)
class RunResults:
    object_map: ObjectMap | None
    frame_detections: _FrameDetections | None
    """None if the run has no recording."""

    @classmethod
    def load(cls, path: Path) -> RunResults:
        """`path` is a run's output directory, its recording, or its objects.geojson."""
        if path.is_file() and not is_bag(path):
            return cls(ObjectMap.load(path), None)
        path.stat()  # raises FileNotFoundError with the path
        bag_path = path if is_bag(path) else path / RECORDING_DIRECTORY_NAME
        recording_directories = (
            directory
            for directory in (bag_path, *bag_path.parents)
            if directory.name == RECORDING_DIRECTORY_NAME
        )
        map_path = next(recording_directories, bag_path).with_name(OBJECTS_FILE_NAME)
        if not bag_path.exists() and not map_path.exists():
            raise InputError(
                f"{path}: contains neither {OBJECTS_FILE_NAME} nor {RECORDING_DIRECTORY_NAME}/"
            )
        return cls(
            ObjectMap.load(map_path) if map_path.exists() else None,
            _read_frame_detections(Bag(bag_path)) if bag_path.exists() else None,
        )


def find_differences(expected: RunResults, actual: RunResults, min_score: float) -> Iterator[str]:
    """Yield one line for each difference.

    An object whose score is within the tolerance of `min_score` may be absent from either run.
    """
    for difference in _compare_maps(expected.object_map, actual.object_map, min_score):
        yield f"map: {difference}"
    if expected.frame_detections is None or actual.frame_detections is None:
        return
    for topic in sorted(expected.frame_detections.keys() | actual.frame_detections.keys()):
        expected_frames = expected.frame_detections.get(topic, {})
        actual_frames = actual.frame_detections.get(topic, {})
        missing_count = len(expected_frames.keys() - actual_frames.keys())
        new_count = len(actual_frames.keys() - expected_frames.keys())
        if missing_count or new_count:
            yield f"{topic}: {missing_count} frames are missing, and {new_count} are new"
        for frame_key in sorted(expected_frames.keys() & actual_frames.keys()):
            boxes = expected_frames[frame_key], actual_frames[frame_key]
            for difference in _compare_boxes(*boxes, _TOLERANCE_PIXELS, "px", min_score):
                yield f"{topic} at {frame_key[0] / 1e9:.3f} s: {difference}"


def _read_frame_detections(bag: Bag) -> _FrameDetections:
    topics = [topic for topic in bag.topics if topic.endswith(("/detections", "/fused"))]
    frames: _FrameDetections = defaultdict(dict)
    stamp_counts: Counter[tuple[str, int]] = Counter()
    for topic, _, data in bag.read_messages(topics):
        message = bag.decode_message(topic, data, Detection2DArray)
        stamp_ns = to_nanoseconds(message.header.stamp)
        frames[topic][stamp_ns, stamp_counts[topic, stamp_ns]] = [
            _convert_detection(detection) for detection in message.detections if detection.results
        ]
        stamp_counts[topic, stamp_ns] += 1
    return frames


def _convert_detection(detection: Detection2D) -> _ScoredBox:
    hypothesis, box = detection.results[0].hypothesis, detection.bbox
    coordinates = box.center.position.x, box.center.position.y, box.size_x, box.size_y
    return _ScoredBox(hypothesis.class_id, hypothesis.score, coordinates)


def _convert_map_objects(object_map: ObjectMap, origin: tuple[float, ...]) -> list[_ScoredBox]:
    """Positions are in metres from `origin` if both it and the map are georeferenced."""
    positions = np.array([map_object.position for map_object in object_map.objects]).reshape(-1, 2)
    if origin and object_map.origin:
        positions = to_metres(origin, to_degrees(object_map.origin, positions))
    return [
        _ScoredBox(map_object.class_name, map_object.score, (*position, *map_object.size))
        for map_object, position in zip(object_map.objects, positions.tolist(), strict=True)
    ]


def _compare_maps(
    expected: ObjectMap | None, actual: ObjectMap | None, min_score: float
) -> Iterator[str]:
    if not expected:
        if actual:
            yield "the expected run has no map"
        return
    if actual and bool(expected.origin) != bool(actual.origin):
        yield f"only the {'expected' if expected.origin else 'new'} map is georeferenced"
    expected_boxes = _convert_map_objects(expected, expected.origin)
    actual_boxes = _convert_map_objects(actual, expected.origin) if actual else []
    yield from _compare_boxes(expected_boxes, actual_boxes, _TOLERANCE_METRES, "m", min_score)


def _compare_boxes(
    expected: list[_ScoredBox],
    actual: list[_ScoredBox],
    tolerance: float,
    unit: str,
    min_score: float,
) -> Iterator[str]:
    """Match the boxes one-to-one by centre distance. `tolerance` is in `unit`."""
    expected_array = np.array([scored_box.box for scored_box in expected]).reshape(-1, 4)
    actual_array = np.array([scored_box.box for scored_box in actual]).reshape(-1, 4)
    distances = np.linalg.norm(expected_array[:, None, :2] - actual_array[:, :2], axis=2)
    can_match = distances <= expected_array[:, 2:].max(1, keepdims=True) / 2 + tolerance
    rows, columns = linear_sum_assignment(np.where(can_match, distances, _UNMATCHED_COST))
    is_match = can_match[rows, columns]
    rows, columns = rows[is_match], columns[is_match]
    for row, column in zip(rows, columns, strict=True):
        expected_box, actual_box = expected[row], actual[column]
        size_change = np.abs(expected_array[row, 2:] - actual_array[column, 2:]).max()
        if expected_box.class_name != actual_box.class_name:
            yield f"{expected_box} is now {actual_box.class_name} ({actual_box.score:.2f})"
        elif distances[row, column] > tolerance:
            yield f"{expected_box} has moved by {distances[row, column]:.1f} {unit}"
        elif size_change > 2 * tolerance:
            yield f"{expected_box} has changed in size by {size_change:.1f} {unit}"
        elif abs(expected_box.score - actual_box.score) > _SCORE_TOLERANCE:
            yield f"{expected_box} now scores {actual_box.score:.2f}"
    for boxes, matched_indices, state in ((expected, rows, "missing"), (actual, columns, "new")):
        for index in np.setdiff1d(range(len(boxes)), matched_indices).astype(int):
            if boxes[index].score > min_score + _SCORE_TOLERANCE:
                yield f"{boxes[index]} is {state}"

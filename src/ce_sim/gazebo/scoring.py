"""Evaluates a flight's map and detections against the simulator's ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ce_core.detections import Detections
from ce_core.formats.object_map import ObjectMap
from ce_core.geometry.geodesy import to_degrees, to_metres
from ce_core.geometry.viewpoint import Viewpoint
from ce_data.metrics import GroundTruth, evaluate_detections
from ce_sim.aircraft import CLASSES
from ce_sim.gazebo.flight import ORIGIN
from ce_sim.gazebo.site import Site

_MIN_VISIBLE_FRACTION = 0.98  # less visible aircraft are ignored in the evaluation of a frame


@dataclass(frozen=True)
class MapScore:
    mapped_once: float
    """Fraction of aircraft matched by exactly one map object, within half the aircraft's size."""
    median_error: float | None
    """Median position error of those aircraft, in metres."""
    type_accuracy: float
    """Fraction of all aircraft whose nearest matched object has the correct class."""
    false_objects: int
    """Number of map objects that match no aircraft."""


def score_map(object_map: ObjectMap, site: Site) -> MapScore:
    if not object_map.objects:
        return MapScore(0.0, None, 0.0, 0)
    points = to_metres(
        ORIGIN,
        to_degrees(
            object_map.origin, np.array([map_object.position for map_object in object_map.objects])
        ),
    )
    distances = np.linalg.norm(points[:, None] - site.centres, axis=2)
    match_radii = np.array(
        [np.ptp(vertices[:, :2], axis=0).max() / 2 for vertices in site.aircraft_vertices]
    )
    is_match = (distances < match_radii) & (distances == distances.min(1, keepdims=True))
    is_mapped_once, nearest_indices = (
        is_match.sum(0) == 1,
        np.where(is_match, distances, np.inf).argmin(0),
    )
    is_class_correct = [
        object_map.objects[index].class_name == CLASSES[label]
        for index, label in zip(nearest_indices, site.labels, strict=True)
    ]
    errors = distances[nearest_indices, np.arange(len(nearest_indices))][is_mapped_once]
    return MapScore(
        float(is_mapped_once.mean()),
        float(np.median(errors)) if is_mapped_once.any() else None,
        float((is_class_correct & is_match.any(0)).mean()),
        int((~is_match.any(1)).sum()),
    )


def compute_frame_ground_truth(site: Site, viewpoint: Viewpoint) -> GroundTruth:
    """Aircraft that the image border truncates are marked as ignored."""
    boxes, visibility = site.project_boxes(viewpoint)
    return GroundTruth(
        boxes[visibility > 0],
        site.labels[visibility > 0],
        visibility[visibility > 0] < _MIN_VISIBLE_FRACTION,
    )


def compute_map50(detections: Sequence[Detections], ground_truths: Sequence[GroundTruth]) -> float:
    return evaluate_detections(
        [frame_detections.with_classes(CLASSES) for frame_detections in detections],
        ground_truths,
        CLASSES,
    ).map50

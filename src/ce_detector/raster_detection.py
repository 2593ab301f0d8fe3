"""Detection in a GeoTIFF of any size, tile by tile, with results in geographic coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.formats.object_map import create_feature
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_detector.backends.base import DUPLICATE_IOU, apply_nms
from ce_detector.detector import Detector
from ce_detector.tiling import PADDING_VALUE, TILE_CORE_SIZE, plan_tiles
from ce_sources.geotiff import GeoTiff, open_geotiff

_MAX_SCALE = 4.0


@dataclass(frozen=True, eq=False)
class RasterDetections:
    width: int
    height: int
    detections: Detections
    corners_degrees: np.ndarray
    """(N, 4, 2) longitude and latitude of each box's corners."""

    def create_geojson_features(self, image_name: str) -> Iterator[dict[str, Any]]:
        """One polygon for each detection, anticlockwise as RFC 7946 requires."""
        detections = self.detections
        for corners, class_name, score, box in zip(
            self.corners_degrees,
            detections.names,
            detections.scores.tolist(),
            detections.boxes.tolist(),
            strict=True,
        ):
            (ax, ay), (bx, by) = corners[1] - corners[0], corners[3] - corners[0]
            ring = corners[[0, 1, 2, 3, 0] if ax * by > ay * bx else [0, 3, 2, 1, 0]]
            polygon = {"type": "Polygon", "coordinates": [ring.round(8).tolist()]}
            properties = {"class": class_name, "score": round(score, 3), "image": image_name}
            yield create_feature(polygon, properties | {"pixels": [round(x, 1) for x in box]})


def detect_geotiff(
    detector: Detector, path: Path, min_score: float, *, use_detector_scale: bool
) -> RasterDetections:
    """The input scale follows from the raster's ground sample distance (GSD), unless
    `use_detector_scale` is set or the model's own GSD is unknown."""
    with open_geotiff(path) as raster:
        axis_gsds = raster.measure_axis_gsds()
        gsd = float(np.sqrt(axis_gsds.prod()))
        scale = detector.scale
        if not use_detector_scale:
            scale = detector.model.spec.compute_scale(gsd) or scale
            if scale > _MAX_SCALE:
                raise InputError(
                    f"{path}: gsd={gsd:.1f} m per pixel is too coarse for this model; "
                    f"it needs scale={scale:.1f}, and the maximum is {_MAX_SCALE}"
                )
        detections = _detect_tiles(detector, raster, scale * axis_gsds / gsd)
        detections = detections.rescore_for_output(min_score)
        corners = raster.convert_to_degrees(detections.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        return RasterDetections(raster.width, raster.height, detections, corners)


def _detect_tiles(detector: Detector, raster: GeoTiff, axis_scales: np.ndarray) -> Detections:
    """`axis_scales` is the number of network pixels per raster pixel, along x and y."""
    raster_size = np.array([raster.width, raster.height])
    scaled_size = np.maximum(np.rint(axis_scales * raster_size), 1).astype(int)
    axis_scales = scaled_size / raster_size
    width, height = scaled_size.tolist()
    tile_results = [Detections.create_empty(detector.classes)]
    for tile in plan_tiles(width, height, detector.model.spec.largest, TILE_CORE_SIZE):
        origin = np.array([tile.x.start, tile.y.start])
        size = np.array([tile.x.stop, tile.y.stop]) - origin
        image, is_nodata = raster.read_window(
            origin / axis_scales, size / axis_scales, size, PADDING_VALUE
        )
        if is_nodata.all():
            continue
        detections = detector.decode_detections(detector.extract_features(image, 1.0))
        boxes, is_in_core = tile.to_image_coordinates(detections.boxes)
        x, y = compute_centres(detections.boxes).astype(int).clip(0, size - 1).T
        boxes = (boxes / np.tile(axis_scales, 2)).astype(np.float32)
        detections = replace(detections, boxes=boxes)
        tile_results.append(detections[is_in_core & ~is_nodata[y, x]])
    detections = Detections.concatenate(tile_results)
    return apply_nms(detections[compute_sizes(detections.boxes).min(1) > 0], DUPLICATE_IOU)

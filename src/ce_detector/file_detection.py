"""Detection in image files and GeoTIFFs, and the result files made from it."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ce_core.detections import Detections
from ce_core.drawing import encode_drawing
from ce_core.files import write_atomically
from ce_core.formats.object_map import encode_feature_collection
from ce_core.images import read_image
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_detector.detector import Detector
from ce_detector.raster_detection import detect_geotiff
from ce_sources.geotiff import is_georeferenced


@dataclass(frozen=True)
class _ImageResult:
    coco_image: CocoImage
    geojson_features: list[dict[str, Any]]
    """Empty unless the image is georeferenced."""


@dataclass(kw_only=True)
class FileDetector:
    """Accumulates the detections of many files, for output as COCO or GeoJSON."""

    detector: Detector
    min_score: float
    use_detector_scale: bool
    """Use the detector's scale for GeoTIFFs too, whatever their ground sample distance."""
    output_path: Path | None
    """With the extension .geojson, every input must be georeferenced."""
    drawing_paths: dict[str, Path]
    """Where to write each annotated image, by image name. Empty to write none."""
    results: list[_ImageResult] = field(default_factory=list)

    def detect_file(self, name: str, path: Path) -> Detections:
        """The result is recorded before drawing, so it remains if the drawing fails."""
        if self._writes_geojson or is_georeferenced(path):
            raster = detect_geotiff(
                self.detector, path, self.min_score, use_detector_scale=self.use_detector_scale
            )
            detections, width, height = raster.detections, raster.width, raster.height
            image, features = None, list(raster.create_geojson_features(name))
        else:
            image, features = read_image(path), []
            detections, (height, width) = self.detector(image, self.min_score), image.shape[:2]
        coco_image = CocoImage(
            name, width, height, detections.boxes, detections.labels, detections.scores
        )
        self.results.append(_ImageResult(coco_image, features))
        if drawing_path := self.drawing_paths.get(name):
            image = read_image(path) if image is None else image
            write_atomically(drawing_path, encode_drawing(image, detections))
        return detections

    def write_results(self) -> dict[str, Any]:
        """Write `output_path` if it is set and there are results. Returns the COCO document."""
        coco_images = [result.coco_image for result in self.results]
        document = create_coco_document(self.detector.classes, coco_images)
        if self.output_path and self.results:
            features = (feature for result in self.results for feature in result.geojson_features)
            data = (
                encode_feature_collection(features)
                if self._writes_geojson
                else json.dumps(document).encode()
            )
            write_atomically(self.output_path, data)
        return document

    @property
    def _writes_geojson(self) -> bool:
        return self.output_path is not None and self.output_path.suffix.lower() == ".geojson"


def get_drawing_paths(drawing_directory: Path, image_names: Collection[str]) -> dict[str, Path]:
    """A JPEG keeps its name. a.png becomes a.png.jpg, with `.jpg` repeated on a name collision."""
    paths = {
        name: drawing_directory / name
        for name in image_names
        if name.lower().endswith((".jpg", ".jpeg"))
    }
    for name in set(image_names) - set(paths):
        drawing_name = f"{name}.jpg"
        while drawing_name in image_names:
            drawing_name += ".jpg"
        paths[name] = drawing_directory / drawing_name
    return paths

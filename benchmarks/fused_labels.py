"""Labels images with the fused detections of four rotated views, without any ground truth.

Usage: python benchmarks/fused_labels.py MODEL IMAGE_DIRECTORY OUTPUT_DIRECTORY
"""

import json
import sys
import tempfile
from pathlib import Path

from ce_core.detections import CONFIDENT_SCORE
from ce_core.images import list_images, read_image
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_detector import Detector
from ce_experiments.rotated_views import ROTATED_VIEWS, rotate_image
from ce_fleet.offline import OfflineFleet


def main(model_path: Path, image_directory: Path, output_directory: Path) -> None:
    detector, coco_images = Detector.load(model_path), []
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        fleet = OfflineFleet(detector, ROTATED_VIEWS, Path(temporary_directory))
        for path in list_images(image_directory):
            image = read_image(path)
            vote, _ = fleet.fuse_scene(
                {
                    view: fleet.extract_features(view, rotate_image(image, view))
                    for view in ROTATED_VIEWS
                }
            )
            detections = vote.fused_detections.filter_by_score(CONFIDENT_SCORE)
            height, width = image.shape[:2]
            coco_images.append(
                CocoImage(
                    path.name, width, height, detections.boxes, detections.labels, detections.scores
                )
            )
            (output_directory / path.name).symlink_to(path.absolute())
    (output_directory / "annotations.json").write_text(
        json.dumps(create_coco_document(detector.classes, coco_images))
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

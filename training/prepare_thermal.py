"""Convert HIT-UAV to COCO train, val and test directories. DontCare becomes `iscrowd`."""

import argparse
import shutil
from pathlib import Path

from coco_output import write_annotations
from PIL import Image
from sources import THERMAL_CLASSES, Frame, read_hit_uav

from ce_data.datasets.coco import CocoImage


def copy_frame(frame: Frame, output_directory: Path) -> CocoImage:
    shutil.copyfile(frame.path, output_directory / frame.path.name)
    with Image.open(frame.path) as image:
        return CocoImage(frame.path.name, image.width, image.height, frame.boxes, frame.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--hit-uav", type=Path, required=True, help="HIT-UAV's normal_json")
    arguments = parser.parse_args()
    splits = {split: read_hit_uav(arguments.hit_uav, split) for split in ("train", "val", "test")}
    if not any(splits.values()):
        parser.error(f"no HIT-UAV frames in {arguments.hit_uav}")
    for split, frames in splits.items():
        if frames:
            split_directory = arguments.output_directory / split
            split_directory.mkdir(parents=True, exist_ok=True)
            entries = [copy_frame(frame, split_directory) for frame in frames]
            write_annotations(split_directory, THERMAL_CLASSES, entries)


if __name__ == "__main__":
    main()

"""Measures how well `ce teach` learns an unseen class from ten boxes.

A base model is trained without the images that contain the class, unless WORK_DIRECTORY already has
one. The boxes come from random training images, at most two from each. The other boxes of the class
in those images are marked as crowds.

Usage: python benchmarks/new_class.py DATA WORK_DIRECTORY CLASS...
DATA contains `train` and `val`, in COCO format.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

CE_EXECUTABLE = str(Path(sys.prefix) / "bin" / "ce")
BOX_COUNT, MAX_BOXES_PER_IMAGE, TRAINING_STEPS = 10, 2, 1200


def write_subset(training_directory: Path, output_directory: Path, document: dict) -> Path:
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    image_ids = {annotation["image_id"] for annotation in document["annotations"]}
    images = [image for image in document["images"] if image["id"] in image_ids]
    for image in images:
        (output_directory / image["file_name"]).symlink_to(
            training_directory.absolute() / image["file_name"]
        )
    (output_directory / "annotations.json").write_text(json.dumps(document | {"images": images}))
    return output_directory


def prepare_few_shot_task(
    training_directory: Path, work_directory: Path, class_name: str
) -> tuple[Path, Path]:
    """Return the paths of the model without the class, and of the data set with ten boxes."""
    document = json.loads(next(training_directory.glob("*.json")).read_text())
    [category_id] = (
        category["id"] for category in document["categories"] if category["name"] == class_name
    )
    boxes = [box for box in document["annotations"] if box["category_id"] == category_id]
    image_ids = sorted({box["image_id"] for box in boxes})

    model = work_directory / f"no_{class_name}.safetensors"
    if not model.exists():
        other_classes = {
            "annotations": [
                box for box in document["annotations"] if box["image_id"] not in image_ids
            ],
            "categories": [
                category for category in document["categories"] if category["id"] != category_id
            ],
        }
        data = write_subset(
            training_directory, work_directory / f"no_{class_name}", document | other_classes
        )
        subprocess.run(
            [CE_EXECUTABLE, "train", data, "--out", model, f"--steps={TRAINING_STEPS}"], check=True
        )

    rng, few_shot_data, remaining_count = random.Random(0), [], BOX_COUNT
    for image in rng.sample(image_ids, len(image_ids)):
        image_boxes = [box for box in boxes if box["image_id"] == image]
        rng.shuffle(image_boxes)
        if selected_count := min(remaining_count, MAX_BOXES_PER_IMAGE, len(image_boxes)):
            few_shot_data += [
                box | {"iscrowd": int(index >= selected_count)}
                for index, box in enumerate(image_boxes)
            ]
            remaining_count -= selected_count
    return model, write_subset(
        training_directory,
        work_directory / f"ten_{class_name}",
        document | {"annotations": few_shot_data},
    )


def main(data: Path, work_directory: Path, class_names: list[str]) -> None:
    for class_name in class_names:
        model, few_shot_data = prepare_few_shot_task(data / "train", work_directory, class_name)
        patch, taught_model = (
            work_directory / f"{class_name}.{kind}.safetensors" for kind in ("patch", "model")
        )
        start_time = time.monotonic()
        subprocess.run([CE_EXECUTABLE, "teach", model, few_shot_data, "--out", patch], check=True)
        seconds = time.monotonic() - start_time
        subprocess.run(
            [CE_EXECUTABLE, "patch", "apply", model, patch, "--out", taught_model], check=True
        )
        scores = []
        for evaluated_model in (model, taught_model):
            output = subprocess.check_output(
                [CE_EXECUTABLE, "eval", evaluated_model, data / "val", "--json"]
            )
            scores.append(
                {
                    key: 100 * metrics["ap50"]
                    for key, metrics in json.loads(output)["classes"].items()
                }
            )
        _, new_class_ap50 = (ap50_by_class.pop(class_name) for ap50_by_class in scores)
        before, after = (
            sum(ap50_by_class.values()) / len(ap50_by_class) for ap50_by_class in scores
        )
        print(
            f"{class_name}: {new_class_ap50:.1f} AP50 in {seconds:.1f} s; "
            f"other classes {before:.1f} -> {after:.1f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])

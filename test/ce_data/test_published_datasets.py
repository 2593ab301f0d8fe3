from pathlib import Path

import pytest

from ce_data.datasets import load_dataset

DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"


@pytest.mark.parametrize(
    ("directory", "split", "label_format", "image_count", "object_count"),
    [
        ("nwpu-vhr10", None, "coco", 520, 3210),
        ("airbus-aircraft", "train", "coco", 24, 734),
        ("airbus-aircraft", "val", "coco", 8, 217),
        ("fair1m-sample", None, "fair1m", 29, 133),
        ("formats/dota", None, "dota", 3, 660),
        ("formats/gaofen-contest", None, "fair1m", 1, 5),
        ("formats/mar20", "train", "voc", 1, 3),
        ("formats/sar-aircraft", None, "voc", 9, 26),
        ("formats/torchgeo-fair1m-stub", None, "fair1m", 12, 12),
        ("formats/torchgeo-fair1m-stub", "train", "fair1m", 8, 8),
        ("formats/yolo-hbb", "val", "yolo", 2, 72),
        ("formats/yolo-obb", None, "yolo", 0, 4),
    ],
)
def test_published_sets_load_with_every_object_accounted_for(
    directory: str, split: str | None, label_format: str, image_count: int, object_count: int
) -> None:
    if not (DATA_DIRECTORY / directory).is_dir():
        pytest.skip(f"../shared/data/{directory} is absent")
    dataset = load_dataset(DATA_DIRECTORY / directory, split)
    assert (dataset.format, len(dataset.samples)) == (label_format, image_count)
    assert (
        sum(dataset.count_objects_by_class().values()) + dataset.dropped_box_count == object_count
    )

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ce_core.errors import InputError
from ce_core.images import read_image
from ce_data.datasets import Dataset, list_splits, load_dataset
from ce_data.datasets.coco import CocoImage, create_coco_document
from samples import (
    BOX,
    DOTA_LABELS,
    FAIR1M_XML,
    MAR20_BOX_XML,
    VOC_XML,
    YOLO_LABELS,
    YOLO_NAMES_YAML,
    make_bndbox_xml,
    make_coco_json,
    make_voc_xml,
    write_dataset_files,
)


def get_image_stems(dataset: Dataset) -> list[str]:
    return [sample.path.stem for sample in dataset.samples]


FORMATS = {
    "coco": {"annotations/all.json": make_coco_json("C:\\Users\\li\\a.jpg")},
    "voc": {"Annotations/a.xml": VOC_XML},
    "voc size 0": {"a.XML": make_voc_xml(make_bndbox_xml(*BOX), image_size=(0, 0))},
    "voc mar20": {"Annotations/a.xml": make_voc_xml(MAR20_BOX_XML)},
    "voc rolabelimg": {
        "a.xml": make_voc_xml(
            "<robndbox><cx>20</cx><cy>30</cy><w>14.14214</w><h>14.14214</h>"
            "<angle>0.785398</angle></robndbox>"
        )
    },
    "fair1m": {"labelXml/a.xml": FAIR1M_XML},
    "dota": {"labelTxt/a.txt": DOTA_LABELS},
    "yolo": {
        "labels/a.txt": YOLO_LABELS,
        "data.yaml": YOLO_NAMES_YAML + "train: /home/li/images/train",
    },
    "yolo classes.txt": {"labels/a.txt": YOLO_LABELS, "labels/classes.txt": "jet\n"},
    "yolo oriented": {"labels/a.txt": "0 .2 .4 .3 .6 .2 .8 .1 .6", "set.yml": "names: {0: jet}"},
}
UNRELATED_FILES = {
    "README.txt": "2024 release\n",
    "labels/notes.txt": "checked\n",
    "settings.json": "{broken",
    "images/a.PNG.aux.xml": "<PAMDataset/>",
    "labels/._a.txt": "\0\5",
    "__MACOSX/a.xml": "\0\5",
}


@pytest.mark.parametrize("has_noise", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_box(tmp_path: Path, kind: str, has_noise: bool) -> None:
    files = FORMATS[kind]
    if has_noise:
        files = {
            name: "\ufeff" + text.replace("\n", "\r\n\r\n") for name, text in files.items()
        } | UNRELATED_FILES
    dataset = load_dataset(write_dataset_files(tmp_path, files, "images/a.PNG"), "train")
    (sample,) = dataset.samples
    assert (dataset.format, dataset.count_objects_by_class(), dataset.notes) == (
        kind.split()[0],
        {"jet": 1},
        (),
    )
    assert (sample.path, sample.width, sample.height) == (tmp_path / "images/a.PNG", 100, 50)
    assert sample.boxes.tolist() == [pytest.approx(BOX, abs=1e-3)]
    assert (sample.boxes.dtype, sample.labels.dtype, sample.crowd.dtype) == ("f4", "i8", "?")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "x.json",
            make_coco_json("a.png", bbox=[1, 2, -3, 4]),
            "annotation 1 of a.png: .*negative size",
        ),
        ("x.json", make_coco_json("a.png", bbox=[1, 2, 3]), "annotation 1 of a.png: bbox must be"),
        ("x.json", make_coco_json("a.png", bbox=[1, 2, 3, np.nan]), "annotation 1 .*found nan"),
        ("x.json", make_coco_json("a.png", category_id=9), "annotation 1 .*category_id 9"),
        ("x.json", make_coco_json("a.png", image_id=9), "annotation 1: image_id 9"),
        ("x.json", make_coco_json("a.png")[:-20], "not valid JSON"),
        (
            "a.xml",
            make_voc_xml(make_bndbox_xml(*BOX), make_bndbox_xml(1, 2, "3,5", 4)),
            r"object 2 \(jet\): <xmax>.*'3,5'",
        ),
        ("a.xml", make_voc_xml(make_bndbox_xml(30, 20, 10, 40)), "object 1 .*negative size"),
        ("a.xml", make_voc_xml(""), "object 1 .*no <bndbox>"),
        ("a.xml", make_voc_xml(make_bndbox_xml(*BOX), class_name=" "), "object 1: no class name"),
        (
            "a.xml",
            make_voc_xml(make_bndbox_xml(*BOX), image_size=(200, 100)),
            "the labels are for a 200x100 image",
        ),
        ("a.xml", VOC_XML[:-5], "not valid XML"),
        ("a.txt", YOLO_LABELS + "0 20 30 20 20", "line 2: .*from 0 to 1"),
        ("a.txt", YOLO_LABELS + "1 .5 .5 .1 .1", "line 2: class 1 is not among"),
        ("a.txt", "0 .5 .5 .1", "line 1: expected YOLO"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "line 1: expected a number"),
        ("a.txt", DOTA_LABELS + "1 2 3 4 5 6 jet 0", "line 4: expected DOTA"),
    ],
)
def test_invalid_labels_are_reported_with_file_and_object(
    tmp_path: Path, name: str, text: str, message: str
) -> None:
    with pytest.raises(InputError, match=f"{name}: {message}") as error:
        load_dataset(
            write_dataset_files(tmp_path, {name: text, "data.yaml": YOLO_NAMES_YAML}, "a.png")
        )
    assert "\n" not in str(error.value)


def test_path_without_labels_is_rejected(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="found no COCO"):
        load_dataset(write_dataset_files(tmp_path, {}, "a.png"))
    with pytest.raises(InputError, match="no such file"):
        load_dataset(tmp_path / "missing")


def test_boxes_past_the_edge_are_clipped_or_dropped_and_counted(tmp_path: Path) -> None:
    shapes = [
        make_bndbox_xml(-5, 10, 20, 60),
        make_bndbox_xml(100, 0, 120, 9),
        make_bndbox_xml(5, 5, 5, 9),
        make_bndbox_xml(*BOX),
    ]
    files = {"a.xml": make_voc_xml(*shapes), "b.xml": make_voc_xml()}
    dataset = load_dataset(write_dataset_files(tmp_path, files, "a.png", "b.png"))
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[[0, 10, 20, 50], BOX], []]
    assert (
        dataset.clipped_box_count,
        dataset.dropped_box_count,
        dataset.count_objects_by_class(),
    ) == (1, 2, {"jet": 2})


def test_coco_crowd_flag_and_loosely_typed_ids_are_parsed(tmp_path: Path) -> None:
    files = {"x.json": make_coco_json("a.png", iscrowd=1, image_id="1", category_id=1.0)}
    assert load_dataset(write_dataset_files(tmp_path, files, "a.png")).samples[
        0
    ].crowd.tolist() == [True]


def test_horizontal_labels_are_preferred_to_oriented_labels(tmp_path: Path) -> None:
    write_dataset_files(
        tmp_path,
        {
            "labels/a/1.xml": make_voc_xml(MAR20_BOX_XML),
            "labels/b/1.xml": make_voc_xml(make_bndbox_xml(1, 2, 3, 4)),
        },
    )
    assert load_dataset(tmp_path).count_objects_by_class() == {"jet": 1}
    dataset = load_dataset(
        write_dataset_files(tmp_path, {}, "JPEGImages/1.png", "SegmentationClass/1.png")
    )
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[[1, 2, 3, 4]]]
    assert dataset.samples[0].path.parent.name == "JPEGImages"


def test_conflicting_labels_are_rejected_unless_one_file_is_selected(tmp_path: Path) -> None:
    write_dataset_files(
        tmp_path,
        {"v1.json": make_coco_json("a.png"), "v2.json": make_coco_json("a.png", class_name="ship")},
        "a.png",
    )
    with pytest.raises(InputError, match=r"v1\.json and .*v2\.json label it differently"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path / "v2.json").count_objects_by_class() == {"ship": 1}


def test_detections_saved_beside_the_labels_do_not_replace_them(tmp_path: Path) -> None:
    files = {
        "a.xml": VOC_XML,
        "detections.json": make_coco_json("a.png", class_name="ship", score=0.9),
    }
    assert load_dataset(write_dataset_files(tmp_path, files, "a.png")).count_objects_by_class() == {
        "jet": 1
    }


def test_labels_without_images_are_counted_but_not_usable(tmp_path: Path) -> None:
    dataset = load_dataset(
        write_dataset_files(tmp_path, {"a.txt": YOLO_LABELS, "b.txt": YOLO_LABELS * 2})
    )
    assert (dataset.samples, dataset.count_objects_by_class()) == ((), {"0": 3})
    with pytest.raises(InputError, match=r"a\.txt: found no image"):
        dataset.require_images()
    dataset = load_dataset(write_dataset_files(tmp_path, {}, "a.png"))
    assert "whose 2 objects" in dataset.notes[0]
    assert dataset.require_images().count_objects_by_class() == {"0": 1}


@pytest.mark.parametrize(
    "files",
    [
        {
            "p1/labels/0.xml": VOC_XML,
            "p2/labels/0.xml": make_voc_xml(make_bndbox_xml(*BOX), class_name="ship"),
        },
        {"x.json": make_coco_json("p2/images/0.png", "p1/images/0.png", bbox=[1, 1, 1, 1])},
    ],
)
def test_labels_of_a_missing_image_are_not_applied_to_another_with_the_same_name(
    tmp_path: Path, files: dict[str, str]
) -> None:
    dataset = load_dataset(write_dataset_files(tmp_path, files, "p1/images/0.png"))
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[BOX]]
    assert (
        len(dataset.missing_images),
        dataset.require_images().count_objects_by_class()["jet"],
    ) == (1, 1)


def test_two_images_for_one_label_file_are_rejected(tmp_path: Path) -> None:
    with pytest.raises(InputError, match=r"a\.xml: matches both .*a\.jpg and .*a\.png"):
        load_dataset(write_dataset_files(tmp_path, {"a.xml": VOC_XML}, "a.jpg", "a.png"))


def test_only_yolo_treats_unlabelled_images_as_background(tmp_path: Path) -> None:
    images = ["images/train/a.png", "images/train/b.png", "images/test/c.png", "runs/d.png"]
    yolo = load_dataset(
        write_dataset_files(tmp_path / "y", {"labels/train/a.txt": YOLO_LABELS}, *images)
    )
    assert (get_image_stems(yolo), yolo.samples[1].boxes.shape) == (["a", "b"], (0, 4))
    dota = load_dataset(
        write_dataset_files(tmp_path / "d", {"labels/train/a.txt": DOTA_LABELS}, *images)
    )
    assert get_image_stems(dota) == ["a"]
    assert dota.notes[0].startswith("images with no labels, skipped: 3")


def test_withheld_test_labels_are_not_empty_images(tmp_path: Path) -> None:
    files = {"train/a.xml": VOC_XML, "test/b.xml": make_voc_xml()}
    write_dataset_files(tmp_path, files, "train/a.png", "test/b.png")
    assert (get_image_stems(load_dataset(tmp_path)), list_splits(tmp_path)) == (["a"], {"train"})


SPLIT_LAYOUTS = {
    "directories": (
        {"train/a.xml": VOC_XML, "Validation/b.xml": VOC_XML},
        "train/a.png",
        "Validation/b.png",
    ),
    "coco 2017": (
        {
            "annotations/instances_train2017.json": make_coco_json("a.png"),
            "annotations/instances_val2017.json": make_coco_json("b.png"),
            "annotations/captions_val2017.json": '{"images":[],"annotations":[{"caption":""}]}',
        },
        "train2017/a.png",
        "val2017/b.png",
    ),
    "coco re-partitioned": (
        {"train.json": make_coco_json("a.png"), "val.json": make_coco_json("b.png")},
        "train/a.png",
        "train/b.png",
    ),
    "image sets": (
        {
            "Annotations/a.xml": VOC_XML,
            "Annotations/b.xml": VOC_XML,
            "ImageSets/Main/trainval.txt": "a\r\nb\r\n\r\n",
            "ImageSets/Main/val.txt": "b",
            "ImageSets/Main/jet_val.txt": "a -1",
            "ImageSets/Segmentation/val.txt": "a",
        },
        "JPEGImages/a.png",
        "JPEGImages/b.png",
    ),
    "roboflow": (
        {
            "data.yaml": YOLO_NAMES_YAML
            + "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
            "train/labels/a.txt": YOLO_LABELS,
            "valid/labels/b.txt": YOLO_LABELS,
        },
        "train/images/a.png",
        "valid/images/b.png",
    ),
    "data.yaml": (
        {
            "data.yaml": YOLO_NAMES_YAML + "path: D:\\sets\ntrain: [images\\day]\nval: held.txt",
            "held.txt": "/home/li/images/night/b.png",
            "labels/day/a.txt": YOLO_LABELS,
            "labels/night/b.txt": YOLO_LABELS,
        },
        "images/day/a.png",
        "images/night/b.png",
    ),
}


@pytest.mark.parametrize("kind", SPLIT_LAYOUTS)
def test_splits_load_separately_and_together(tmp_path: Path, kind: str) -> None:
    write_dataset_files(tmp_path, *SPLIT_LAYOUTS[kind])
    assert list_splits(tmp_path) == {"train", "val"}
    loaded = [
        sorted(get_image_stems(load_dataset(tmp_path, split))) for split in ("train", "val", None)
    ]
    assert loaded == [["a"], ["b"], ["a", "b"]]
    with pytest.raises(InputError, match="no labelled 'test' split; it has train, val"):
        load_dataset(tmp_path, "test")


def test_subdirectory_or_config_resolves_the_rest_of_the_dataset(tmp_path: Path) -> None:
    files = {
        "data.yaml": YOLO_NAMES_YAML,
        "labels/train/0.txt": YOLO_LABELS,
        "labels/val/0.txt": YOLO_LABELS * 2,
    }
    write_dataset_files(tmp_path / "y", files, "images/train/0.png", "images/val/0.png")
    assert load_dataset(tmp_path / "y/images/val", "train").count_objects_by_class() == {"jet": 2}
    write_dataset_files(
        tmp_path,
        {"cfg/y.yaml": YOLO_NAMES_YAML + "path: ../y\ntrain: images/train\nval: images/val"},
    )
    assert load_dataset(
        tmp_path / "cfg/y.yaml", "val"
    ).require_images().count_objects_by_class() == {"jet": 2}
    write_dataset_files(tmp_path / "c", *SPLIT_LAYOUTS["coco 2017"])
    assert get_image_stems(
        load_dataset(tmp_path / "c/annotations/instances_val2017.json", "val")
    ) == ["b"]


def test_splits_merge_classes_by_name(tmp_path: Path) -> None:
    files = {
        "train/x.json": make_coco_json("0.png", class_name="Cargo Ship"),
        "val/x.json": make_coco_json("0.png"),
    }
    dataset = load_dataset(write_dataset_files(tmp_path, files, "train/0.png", "val/0.png"))
    assert dataset.classes == ("Cargo Ship", "jet")
    assert [sample.labels.tolist() for sample in dataset.samples] == [[0], [1]]


def test_split_word_inside_a_directory_name_is_not_a_split(tmp_path: Path) -> None:
    files = {"train_station/a.xml": VOC_XML, "latest/test.xml": VOC_XML}
    assert (
        list_splits(write_dataset_files(tmp_path, files, "train_station/a.png", "latest/test.png"))
        == set()
    )


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_exif_rotation_stay_on_the_object(
    tmp_path: Path, orientation: int
) -> None:
    stored = np.zeros((50, 100), np.uint8)
    stored[20:40, 10:30] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    (sample,) = load_dataset(write_dataset_files(tmp_path, {"a.xml": VOC_XML})).samples
    ys, xs = np.nonzero(read_image(sample.path)[..., 0])
    assert sample.boxes.tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


def test_coco_document_stores_boxes_as_xywh_with_scores() -> None:
    image = CocoImage("a.png", 100, 50, np.array([BOX]), np.array([1]), np.array([0.5], "f4"))
    document = json.loads(json.dumps(create_coco_document(("jet", "ship"), [image])))
    assert document["images"] == [{"id": 1, "file_name": "a.png", "width": 100, "height": 50}]
    assert document["categories"] == [{"id": 1, "name": "jet"}, {"id": 2, "name": "ship"}]
    box = {"bbox": [10, 20, 20, 20], "area": 400, "iscrowd": 0, "score": 0.5}
    assert document["annotations"] == [{"id": 1, "image_id": 1, "category_id": 2, **box}]

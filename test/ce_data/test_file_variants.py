"""Labels, images and fleet files in the encodings and layouts that users' tools produce."""

import json
import os
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image

from ce_core.errors import InputError
from ce_core.images import read_image
from ce_data.datasets import load_dataset
from samples import (
    BOX,
    DOTA_LABELS,
    FAIR1M_XML,
    FLEET_YAML,
    VOC_XML,
    YOLO_LABELS,
    load_fleet_text,
    make_bndbox_xml,
    make_coco_json,
    make_voc_xml,
    write_dataset_files,
)

CLASS_NAME = "Düse A"
COCO = json.dumps(json.loads(make_coco_json("a.png", class_name=CLASS_NAME)), ensure_ascii=False)
XML = '<?xml version="1.0" encoding="{}"?>' + make_voc_xml(
    make_bndbox_xml(*BOX), class_name=CLASS_NAME
)


def load_encoded(directory, name, text, encoding):
    write_dataset_files(
        directory, {"a.txt": YOLO_LABELS} if name.startswith(("data", "classes")) else {}, "a.png"
    )
    (directory / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return load_dataset(directory)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("all.JSON", COCO, "utf-16"),
        ("a.xml", XML.format("UTF-16"), "utf-16"),
        ("a.xml", XML.format("windows-1252"), "cp1252"),
        ("data.YAML", f"names:\n- {CLASS_NAME}\n", "utf-16"),
        (
            "a.TXT",
            DOTA_LABELS.replace("jet", unicodedata.normalize("NFD", CLASS_NAME)),
            "utf-8-sig",
        ),
    ],
)
def test_labels_with_a_declared_encoding_or_bom_are_decoded(tmp_path, name, text, encoding):
    dataset = load_encoded(tmp_path, name, text, encoding)
    assert dataset.count_objects_by_class() == {CLASS_NAME: 1}
    assert dataset.samples[0].boxes.tolist() == [pytest.approx(BOX)]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("all.json", COCO, "cp1252"),
        ("a.xml", XML.format("GBK").replace(CLASS_NAME, "飞机"), "gbk"),
        ("a.txt", YOLO_LABELS, "utf-16"),
        ("data.yaml", f"names: [{CLASS_NAME}]", "cp1252"),
        ("classes.txt", CLASS_NAME, "cp1252"),
    ],
)
def test_undeclared_encodings_are_rejected_rather_than_guessed(tmp_path, name, text, encoding):
    with pytest.raises(InputError, match=f"{name}: .*save it as UTF-8"):
        load_encoded(tmp_path, name, text, encoding)


@pytest.mark.parametrize("stem", ["机场 1", "Zürich", os.fsdecode(b"\xbb\xfa")])
@pytest.mark.parametrize(
    ("suffix", "text"), [(".XML", VOC_XML), (".TXT", DOTA_LABELS), (".json", "")]
)
def test_non_ascii_file_and_directory_names_are_resolved(tmp_path, stem, suffix, text):
    text = text or make_coco_json(f"D:\\мои данные\\{stem}.jpeg")
    image = f"все снимки/{unicodedata.normalize('NFD', stem)}.PNG"
    files = {f"my labels/{stem}{suffix}": text, "Thumbs.db": "\0", "run.json": "[" * 5000}
    os.mkfifo(write_dataset_files(tmp_path / "my data", files, image) / "pipe.txt")
    (sample,) = load_dataset(tmp_path / "my data").samples
    assert (sample.path, sample.boxes.tolist()) == (tmp_path / "my data" / image, [BOX])


def test_fair1m_loads_with_spaces_in_its_classes_and_a_tif_name_for_a_jpg(tmp_path):
    write_dataset_files(
        tmp_path, {"labelXml/other.xml": FAIR1M_XML.replace("jet", "Dry Cargo Ship")}
    )
    Image.new("RGB", (100, 50)).save(tmp_path / "a.jpg")
    dataset = load_dataset(tmp_path)
    assert (dataset.count_objects_by_class(), dataset.samples[0].path.name) == (
        {"Dry Cargo Ship": 1},
        "a.jpg",
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "RGBA", "I;16"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_boxes_stay_on_the_object_in_any_kind_of_image(
    tmp_path, suffix, mode, orientation, quarter_turns
):
    upright = np.zeros((50, 100), np.uint8)
    upright[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    stored, exif = np.rot90(upright, quarter_turns).copy(), Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(stored.astype(np.uint16) * 16 if mode == "I;16" else stored)
    image.convert(mode).save(
        write_dataset_files(tmp_path, {"a.txt": YOLO_LABELS}) / f"a{suffix}", exif=exif
    )
    (sample,) = load_dataset(tmp_path).samples
    x, y, width, height = cv2.boundingRect(read_image(sample.path)[..., 0].copy())
    assert sample.boxes.tolist() == [pytest.approx([x, y, x + width, y + height])]
    assert [x, y, x + width, y + height] == BOX


def test_fleet_file_accepts_non_ascii_paths_and_windows_separators(tmp_path):
    text = FLEET_YAML.replace("models/", "мои модели\\").replace("east images", "a\\b")
    (tmp_path / "a\\b").mkdir()
    fleet = load_fleet_text(tmp_path, text)
    assert fleet.model == tmp_path / "мои модели" / "m.safetensors"
    assert fleet.views["east"].folder == tmp_path / "a\\b"
    with pytest.raises(InputError, match=r"fleet\.yaml: not UTF-8"):
        load_fleet_text(tmp_path, text, "cp1251")


def test_views_share_settings_through_aliases(tmp_path):
    text = (
        "views:\n a: &a {weight: 2}\n b: &b {weight: 3, rotation: 9}\n"
        " c: {<<: [*a, *b]}\n d: {<<: *b, rotation: 1}"
    )
    views = load_fleet_text(tmp_path, text).views
    assert [(views[name].weight, views[name].rotation) for name in "cd"] == [(2, 9), (3, 1)]

"""Minimal valid sample files for each format that the readers accept."""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.config.fleet import load_fleet
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model, ModelSpec
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, Patch
from ce_core.images import encode_image
from ce_data.datasets.coco import CocoImage, create_coco_document

PNG_BYTES = encode_image(np.zeros((50, 100, 3), np.uint8), ".png")
BOX = [10, 20, 30, 40]
YOLO_LABELS = "0 0.2 0.6 0.2 0.4\n"
DOTA_LABELS = "imagesource:GoogleEarth\ngsd:null\n20 20 30 30 20 40 10 30 jet 1\n"
YOLO_NAMES_YAML = "names: [jet]\n"
MAR20_BOX_XML = (
    "<robndbox><x_left_top>20</x_left_top><y_left_top>20</y_left_top>"
    "<x_right_top>30</x_right_top><y_right_top>30</y_right_top>"
    "<x_right_bottom>20</x_right_bottom><y_right_bottom>40</y_right_bottom>"
    "<x_left_bottom>10</x_left_bottom><y_left_bottom>30</y_left_bottom></robndbox>"
)
FAIR1M_XML = (
    "<annotation><source><filename>a.tif</filename></source><objects><object>"
    "<possibleresult><name>jet</name></possibleresult><points><point>20,20</point>"
    "<point>30.0, 30.0</point><point>20,40</point><point>10,30</point></points>"
    "</object></objects></annotation>"
)


def make_bndbox_xml(*box: Any) -> str:
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(
        *box
    )


def make_voc_xml(
    *shapes: str, class_name: str = "jet", image_size: tuple[int, int] = (100, 50)
) -> str:
    objects = "\n".join(f"<object><name>{class_name}</name>{shape}</object>" for shape in shapes)
    size_element = f"<size><width>{image_size[0]}</width><height>{image_size[1]}</height></size>"
    return f"<annotation>\n<filename>stale.jpg</filename>{size_element}{objects}</annotation>"


def make_coco_json(*file_names: str, class_name: str = "jet", **annotation_overrides: Any) -> str:
    images = [CocoImage(file, 100, 50, np.array([BOX]), np.array([0])) for file in file_names]
    document = create_coco_document([class_name], images)
    document["annotations"][0].update(annotation_overrides)
    return json.dumps(document, indent=1)


VOC_XML = make_voc_xml(make_bndbox_xml(*BOX))


def write_dataset_files(root: Path, files: dict[str, str], *image_names: str) -> Path:
    contents = {name: text.encode() for name, text in files.items()} | dict.fromkeys(
        image_names, PNG_BYTES
    )
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


FLEET_YAML = """\
model: models/m.safetensors
views:
  no:
    topic: /cam/image_raw
  east: {folder: east images, rotation: 90}
  mast:
    homography: [[2, 0, 0], [0, 2, 0], [0, 0, 1]]
    weight: 2
  plain:
fusion:
  deadline: 2
"""


def load_fleet_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
    return load_fleet(tmp_path / "fleet.yaml")


def make_png_header(width: int, height: int) -> bytes:
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    header = struct.pack(">I", 13) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return b"\x89PNG\r\n\x1a\n" + header + b"\0\0\0\0IDAT"


def make_model(seed=0):
    rng = np.random.default_rng(seed)
    spec = ModelSpec("fast", 3, ("jet", "Boeing 747"), 0.5, (20.0, 40.0, 80.0), 100.0)
    tensors = {
        CLASS_WEIGHTS_KEY: rng.random((3, 5), np.float32),
        "w": rng.random((2, 2)).astype(np.float16),
    }
    return Model.create(spec, tensors | {"limit": np.array(3, np.float32)})


def make_class_patch(model, class_name="jet", value=1.0):
    return Patch(
        CLASS_PATCH_TYPE,
        model.base_id,
        model.backbone_id,
        {CLASS_ROW_KEY: np.full(5, value, np.float32)},
        class_name,
    )

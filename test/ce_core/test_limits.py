"""Input that exceeds a limit is rejected by a process with a tight memory limit."""

import array
import json
import os
import subprocess
import sys

import pytest

from ce_core.errors import InputError
from ce_data.datasets import labels, load_dataset, xml_labels
from samples import (
    BOX,
    YOLO_LABELS,
    make_bndbox_xml,
    make_coco_json,
    make_png_header,
    make_voc_xml,
    write_dataset_files,
)

MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
from pathlib import Path

import psutil
from sensor_msgs.msg import CompressedImage, Image

from ce_core.formats.object_map import ObjectMap
from ce_data.datasets import load_dataset
from ce_data.datasets.classification import load_classification_splits
from ce_core.errors import InputError
from ce_core.config.fleet import load_fleet
from ce_core.images import read_image
from ce_core.formats.model_file import Model
from ce_ros.images import to_rgb

readers = {
    "fleet": load_fleet,
    "data": load_dataset,
    "test_batch": load_classification_splits,
    "image": read_image,
    "model": Model.load,
    "map": ObjectMap.load,
    "compressed": lambda path: to_rgb(CompressedImage(data=path.read_bytes())),
    "raw": lambda path: to_rgb(Image(**json.loads(path.read_text()))),
}
limit = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in map(Path, sys.argv[1:]):
    try:
        print(json.dumps(f"read as {readers[path.stem](path)!r:.80}"))
    except Exception as error:
        print(json.dumps(str(error) if isinstance(error, InputError) else type(error).__name__))
"""
YAML_ALIAS_BOMB = "a0: &a0 x\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)
)
XML_ENTITY_BOMB = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 9}">' for n in range(20))
FRAME = {"encoding": "rgb8", "step": 2**32 - 1}
# The file's stem selects the reader. An integer content is the size of a sparse file.
CASES = {
    "large fleet": ("fleet.yaml", 1 << 33, "1,048,576 bytes"),
    "deep fleet": ("fleet.yaml", "views: " + "[" * 100_000, ":1: is nested over 32"),
    "alias bomb": ("fleet.yaml", YAML_ALIAS_BOMB + "? *a20\n: 1", "100,000 values"),
    "many views": ("fleet.yaml", json.dumps({"views": {f"v{n}": {} for n in range(257)}}), "256"),
    "large data.yaml": ("data.yaml", 1 << 33, "1,048,576 bytes"),
    "deep data.yaml": ("data.yaml", "names:\n" + "- " * 100_000, ":2: is nested over 32"),
    "data.yaml bomb": ("data.yaml", YAML_ALIAS_BOMB + "names: [a]\npath: *a20", "100,000 values"),
    "aliased text": ("data.yaml", f"a: &a {'x' * 20_000}\nnames: [{'*a,' * 50_000}]", "values"),
    "large JSON": ("data.json", 1 << 33, "2,147,483,648 bytes"),
    "JSON exceeding memory": ("data.json", 1 << 30, "memory"),
    "deep JSON": ("data.json", "[" * 1_000_000, "nested too deeply"),
    "long number": ("data.json", "9" * 1_000_000, "too many digits"),
    "large XML": ("data.xml", 1 << 33, "67,108,864 bytes"),
    "deep XML": ("data.xml", "<a>" * 3_000_000, "32 levels"),
    "XML bomb": (
        "data.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "x">{XML_ENTITY_BOMB}]><a>&e20;</a>',
        "Forbidden",
    ),
    "large text": ("data.txt", 1 << 33, "67,108,864 bytes"),
    "many lines": ("data.txt", YOLO_LABELS * 200_000, "100,000 objects"),
    "large batch": ("test_batch.bin", 1 << 33, "1,073,741,824 bytes"),
    "large image": ("image.png", make_png_header(30_000, 30_000), "400,000,000 pixels"),
    "long image": ("image.png", make_png_header(1, 300_000_000), "1,000,000 on a side"),
    "image exceeding memory": ("image.png", make_png_header(20_000, 20_000), "memory"),
    "large compressed frame": ("compressed", make_png_header(15_000, 15_000), "160,000,000 pixels"),
    "large frame": ("raw", json.dumps(FRAME | {"width": 10**5, "height": 10**5}), "160,000,000"),
    "frame without data": ("raw", json.dumps(FRAME | {"width": 9, "height": 9}), "and has 0"),
    "large model": ("model", 1 << 33, "4,294,967,296 bytes"),
    "large header": ("model", array.array("Q", [1 << 60]).tobytes() + b"{}", "not a complete"),
    "large map": ("map.geojson", 1 << 33, "268,435,456 bytes"),
    "deep map": ("map.geojson", "[" * 1_000_000, "not a map"),
}


@pytest.fixture(scope="module")
def error_messages(tmp_path_factory):
    paths = []
    for name, content, _ in CASES.values():
        paths.append(path := tmp_path_factory.mktemp("limit") / name)
        if isinstance(content, int):
            path.touch()
            os.truncate(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    lines = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths], timeout=120
    )
    for path in paths:
        path.unlink()
    return dict(zip(CASES, map(json.loads, lines.splitlines()), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_input_over_a_limit_is_rejected_with_bounded_memory(error_messages, case):
    assert CASES[case][2] in error_messages[case] and "\n" not in error_messages[case]


@pytest.mark.parametrize(
    ("module", "limit", "name", "text"),
    [
        (labels, "MAX_OBJECTS", "a.json", make_coco_json("a.png")),
        (labels, "MAX_OBJECTS", "a.xml", make_voc_xml(make_bndbox_xml(*BOX))),
        (xml_labels, "MAX_ELEMENTS", "a.xml", make_voc_xml()),
    ],
    ids=["coco", "voc", "elements"],
)
def test_counts_are_limited_in_every_format(tmp_path, monkeypatch, module, limit, name, text):
    monkeypatch.setattr(module, limit, 0)
    with pytest.raises(InputError, match=f"{name}: .*over the limit"):
        load_dataset(write_dataset_files(tmp_path, {name: text}, "a.png"))


def test_declared_path_of_any_depth_is_matched_by_its_suffix(tmp_path):
    dataset = load_dataset(
        write_dataset_files(tmp_path, {"a.json": make_coco_json("x/" * 200_000 + "a.png")}, "a.png")
    )
    assert len(dataset.samples) == 1

"""A parser reads valid input exactly. On mutated input it returns something usable, or raises a
one-line `InputError` that names the file."""

import io
import json
import pickle
import re

import numpy as np
import pytest
import yaml
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from PIL import Image

from ce_core.config.deployment import create_node_specs
from ce_core.config.fleet import load_fleet
from ce_core.errors import InputError, format_error
from ce_core.formats.classifier_file import ClassifierModel, ClassifierSpec
from ce_core.formats.model_file import Model
from ce_core.formats.object_map import OBJECTS_FILE_NAME, MapObject, ObjectMap
from ce_core.formats.patch_file import Patch
from ce_core.formats.tensor_file import read_tensors, translate_format_errors, write_tensors
from ce_core.images import decode_image
from ce_data.datasets import cifar, load_dataset
from samples import (
    BOX,
    DOTA_LABELS,
    FAIR1M_XML,
    FLEET_YAML,
    MAR20_BOX_XML,
    VOC_XML,
    YOLO_LABELS,
    YOLO_NAMES_YAML,
    make_class_patch,
    make_coco_json,
    make_model,
    make_voc_xml,
    write_dataset_files,
)

EDGE_CASE_STRINGS = [
    "",
    "-1",
    "1e999",
    "nan",
    "9" * 5000,
    "\0",
    "~x",
    "../..",
    "<<",
    "*a",
    "&a",
    '"\\Uffffffff"',
]
SCALARS = st.sampled_from(
    [*EDGE_CASE_STRINGS, "\ud800", None, True, 0, -1, 10**400, 1e308, np.nan, np.inf]
)
VALUES = st.recursive(
    SCALARS | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(EDGE_CASE_STRINGS), inner)
    ),
    max_leaves=4,
)


@st.composite
def mutate_document(draw, document):
    """Replace or delete one value at any depth."""
    document = json.loads(json.dumps(document))

    def iterate_entries(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from iterate_entries(node[key])

    entries = list(iterate_entries(document))
    parent, key = entries[draw(st.integers(0, len(entries) - 1))]
    if draw(st.integers(0, 4)):
        parent[key] = draw(VALUES)
    else:
        del parent[key]
    return document


@st.composite
def mutate_text(draw, text):
    words = re.findall(r"[\w.]+|\W", text)
    for _ in range(draw(st.integers(1, 2))):
        words[draw(st.integers(0, len(words) - 1))] = draw(
            st.sampled_from([*EDGE_CASE_STRINGS, *words])
        )
    return "".join(words)


@st.composite
def corrupt_bytes(draw, data):
    """Overwrite bytes in the header, which defines the structure, and optionally truncate."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        data[draw(st.integers(0, min(len(data), 200) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


def fuzz_parser(parse, check_invariants, valid_input, mutations, file_name):
    """Return the result for `valid_input`, for the caller to compare with the expected one.

    The mutations must reach both outcomes, so a parser that rejects all of them fails, and so
    does one that accepts all of them.
    """

    def is_accepted(mutation):
        try:
            result = parse(mutation)
        except InputError as error:
            assert re.match(rf".*{file_name}.*: \S", format_error(error))
            return False
        check_invariants(result)
        return True

    @given(mutations)
    def check_mutation(mutation):
        is_accepted(mutation)

    check_mutation()
    search_settings = settings(max_examples=2000, phases=[Phase.generate])
    find(
        mutations,
        lambda mutation: mutation != valid_input and is_accepted(mutation),
        settings=search_settings,
    )
    find(mutations, lambda mutation: not is_accepted(mutation), settings=search_settings)
    check_invariants(result := parse(valid_input))
    return result


def mutate_json(text):
    return mutate_document(json.loads(text)).map(json.dumps)


DATA_YAML = json.dumps({"path": ".", "val": ["."], "names": ["jet"]})
LABELS = {
    "coco": ("a.json", make_coco_json("a.png"), mutate_json),
    "coco text": ("a.json", make_coco_json("a.png"), mutate_text),
    "voc": ("a.xml", VOC_XML, mutate_text),
    "fair1m": ("a.xml", FAIR1M_XML, mutate_text),
    "mar20": ("a.xml", make_voc_xml(MAR20_BOX_XML), mutate_text),
    "dota": ("a.txt", DOTA_LABELS, mutate_text),
    "yolo": ("a.txt", YOLO_LABELS, mutate_text),
    "data.yaml": ("data.yaml", DATA_YAML, mutate_json),
}


@pytest.mark.parametrize("kind", LABELS)
def test_label_parsers_handle_mutated_input(tmp_path, kind):
    name, text, mutate = LABELS[kind]
    # A valid label file of another format would be read in place of the mutated one.
    companion_files = (
        {"a.txt": YOLO_LABELS, "data.yaml": YOLO_NAMES_YAML}
        if kind in ("yolo", "data.yaml")
        else {}
    )

    def parse(text):
        return load_dataset(write_dataset_files(tmp_path, companion_files | {name: text}, "a.png"))

    def check_invariants(dataset):
        assert all(name.encode() for name in dataset.classes)
        for sample in dataset.samples:
            boxes = sample.boxes
            assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= (100, 50)).all()
            assert (boxes[:, :2] < boxes[:, 2:]).all()
            assert len(sample.labels) == len(boxes)
            assert set(sample.labels) <= set(range(len(dataset.classes)))

    dataset = fuzz_parser(parse, check_invariants, text, mutate(text), tmp_path.name)
    assert dataset.classes == ("jet",) and len(dataset.samples) == 1
    np.testing.assert_allclose(dataset.samples[0].boxes, [BOX], atol=1e-4)


PRUNING = "pruning: {edges: 2, data: d, uavs: {a: {}, b: {}}}"
FLEET_JSON = json.dumps(yaml.load(FLEET_YAML + PRUNING, yaml.BaseLoader))


@pytest.mark.parametrize(
    ("text", "mutate"),
    [(FLEET_YAML, mutate_text), (FLEET_JSON, mutate_json)],
    ids=["text", "structure"],
)
def test_fleet_parser_handles_mutated_input(tmp_path, text, mutate):
    def parse(text):
        return load_fleet(write_dataset_files(tmp_path, {"fleet.yaml": text}) / "fleet.yaml")

    def check_invariants(fleet):
        assert all(re.fullmatch(r"\w+", name) for name in fleet.views)
        assert not fleet.views or create_node_specs(fleet, list(fleet.views), include_ground=True)

    fleet = fuzz_parser(parse, check_invariants, text, mutate(text), "fleet.yaml")
    assert list(fleet.views) == ["no", "east", "mast", "plain"]
    assert (fleet.views["east"].rotation, fleet.fusion.deadline) == (90, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
def test_image_decoder_handles_corrupt_input(kind):
    exif, stream, color = Image.Exif(), io.BytesIO(), (200, 100, 50)
    exif[274] = 6
    Image.new("RGB", (9, 5), color).save(stream, kind, exif=exif)
    data = stream.getvalue()

    def parse(data):
        return decode_image(data, "frame", max_pixels=10**5)

    def check_invariants(pixels):
        assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
        assert 0 < pixels.size <= 3 * 10**5

    pixels = fuzz_parser(parse, check_invariants, data, corrupt_bytes(data), "frame")
    assert pixels.shape[:2] == ((5, 9) if kind == "BMP" else (9, 5))  # BMP has no orientation.
    np.testing.assert_allclose(pixels, np.broadcast_to(color, pixels.shape), atol=4)


def test_cifar_reader_handles_corrupt_input(tmp_path):
    planes = np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(1024, 1)
    data = pickle.dumps({"labels": [1, 2], "data": planes}, 2)

    def parse(data):
        return cifar.read_batch(data, tmp_path / "test_batch")

    def check_invariants(batch):
        pixels, labels = batch
        assert pixels.shape == (len(labels), 32, 32, 3) and set(labels) <= set(range(10))

    pixels, labels = fuzz_parser(parse, check_invariants, data, corrupt_bytes(data), "test_batch")
    assert list(labels) == [1, 2] and pixels[:, 7, 9].tolist() == [[0, 1, 2], [3, 4, 5]]


def fuzz_tensor_file(path, kind, load, check_invariants):
    """Mutate the description or one tensor's shape, and store the result with a valid checksum."""
    description, tensors = read_tensors(path, kind)

    def parse(mutation):
        description, shapes = mutation
        write_tensors(path, kind, description, tensors | {n: np.zeros(s) for n, s in shapes})
        return load(path)

    shape = st.tuples(st.sampled_from(sorted(tensors)), st.lists(st.integers(1, 5), max_size=3))
    shapes = st.tuples(st.just(description), st.lists(shape, min_size=1, max_size=1))
    mutations = st.tuples(mutate_document(description), st.just([])) | shapes
    return fuzz_parser(parse, check_invariants, (description, []), mutations, path.name)


def test_detector_loader_handles_mutated_files_with_a_valid_checksum(tmp_path):
    expected = make_model().with_patch(make_class_patch(make_model()))
    expected.save(path := tmp_path / "stored")

    def check_invariants(model):
        assert len(model.class_weights) == 1 + len(model.spec.classes) and model.spec.scale > 0

    model = fuzz_tensor_file(path, "detector", Model.load, check_invariants)
    assert model.identity == expected.identity


def test_patch_loader_handles_mutated_files_with_a_valid_checksum(tmp_path):
    base = make_model()
    make_class_patch(base).save(path := tmp_path / "stored")

    def apply_patch(path):
        patch = Patch.load(path)
        with translate_format_errors(path, "patch"):
            return base.with_patch(patch)

    def check_invariants(model):
        assert (
            model.class_weights.shape == base.class_weights.shape
            and np.isfinite(model.class_weights).all()
        )

    model = fuzz_tensor_file(path, "patch", apply_patch, check_invariants)
    assert model.identity == base.with_patch(make_class_patch(base)).identity


def test_classifier_loader_handles_mutated_files_with_a_valid_checksum(tmp_path):
    expected = ClassifierModel(
        ClassifierSpec("alexnet", ("a", "b"), 64), {"output.bias": np.ones(2)}
    )
    expected.save(path := tmp_path / "stored")

    def check_invariants(model):
        assert {type(name) for name in model.spec.classes} == {str} and model.spec.size > 0
        assert model.tensors["output.bias"].shape == (len(model.spec.classes),)

    model = fuzz_tensor_file(path, "classifier", ClassifierModel.load, check_invariants)
    assert model.identity == expected.identity


@given(corrupt_bytes(make_class_patch(make_model()).encode()))
def test_corrupt_patch_is_rejected_or_unchanged(data):
    expected = make_class_patch(make_model())
    assert Patch.decode(expected.encode()).id == expected.id
    try:
        patch = Patch.decode(data)
    except InputError:
        assert data != expected.encode()
    else:
        assert patch.id == expected.id


def test_map_loader_handles_mutated_input(tmp_path):
    path = tmp_path / OBJECTS_FILE_NAME
    expected = MapObject(1, "jet", 0.9, (1, 2), (3, 4), (0, 0), 1, 2, ("a",), 5)
    ObjectMap((47, 8), (expected,), {"a": np.zeros((2, 3))}).save(tmp_path)
    text = json.dumps(json.loads(path.read_text()))

    def parse(text):
        path.write_text(text)
        return ObjectMap.load(path)

    def check_invariants(object_map):
        assert np.isfinite(object_map.origin).all() and len(object_map.origin) != 1

    object_map = fuzz_parser(parse, check_invariants, text, mutate_json(text), OBJECTS_FILE_NAME)
    assert (object_map.origin, object_map.objects, list(object_map.paths)) == (
        (47, 8),
        (expected,),
        ["a"],
    )

import os
import pickle
import tarfile

import numpy as np
import pytest

from builders import save_image
from ce_core.errors import InputError
from ce_data.datasets import cifar, classification
from ce_data.datasets.classification import (
    find_classification_splits,
    load_classification_splits,
    select_split,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3072), np.uint8)
LABELS = [3, 0, 9, 9, 1, 3]


def make_pickled_batch(protocol):
    batch = {"batch_label": "batch 1", "labels": LABELS, "data": PIXELS, "filenames": ["a"] * 6}
    return pickle.dumps(batch, protocol)


def create_archive(directory, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(directory, "cifar")
    return path


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_binary_and_python_cifar_batches_give_the_same_data(tmp_path, protocol, is_archived):
    data = make_pickled_batch(protocol) if protocol else np.column_stack([np.uint8(LABELS), PIXELS])
    (directory := tmp_path / "batches").mkdir()
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        (directory / (name if protocol else f"{name}.bin")).write_bytes(bytes(data))
    (directory / "batches.meta.txt").write_text("\n".join(cifar.CLASSES))
    splits = find_classification_splits(
        create_archive(directory, tmp_path / "c.tar.gz") if is_archived else directory
    )
    test_split = splits["test"]
    assert len(splits["train"]) == 12
    assert [test_split.classes[label] for label in test_split.labels] == [
        cifar.CLASSES[label] for label in LABELS
    ]
    assert test_split.image_readers[2]()[0, 1].tolist() == PIXELS[2, [1, 1025, 2049]].tolist()


def test_pickle_is_never_executed(tmp_path):
    class CodeOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for data in (pickle.dumps({"labels": CodeOnUnpickle()}), make_pickled_batch(2)[:-900], b""):
        (tmp_path / "test_batch").write_bytes(data)
        with pytest.raises(InputError, match="test_batch: not a complete CIFAR-10 batch"):
            load_classification_splits(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a/1.png b/1.JPG b/deep/2.png .hidden/1.png", {"": {"a": 1, "b": 2}}),
        ("bus/1.png train/1.png", {"": {"bus": 1, "train": 1}}),
        ("x/Train/a/1.png x/valid/a/1.png x/test/1.png", {"train": {"a": 1}, "val": {"a": 1}}),
        ("train/1.png val/1.png", {}),
        ("train/a/1.png unlabelled/1.png", {"train": {"a": 1}}),
        ("fast_train/1.png slow_train/1.png", {"": {"fast_train": 1, "slow_train": 1}}),
        ("cat/1.png", {"": {"cat": 1}}),
    ],
)
def test_class_directories_are_found_with_and_without_splits(tmp_path, files, expected):
    for name in files.split():
        save_image(tmp_path / "d" / name, np.zeros((8, 8, 3), np.uint8))
    for path in (tmp_path / "d", create_archive(tmp_path / "d", tmp_path / "d.tgz")):
        assert {
            split: dataset.count_images_by_class()
            for split, dataset in find_classification_splits(path).items()
        } == expected


def test_detection_dataset_has_no_classification_splits(airports):
    assert find_classification_splits(airports) == {}


def test_classes_are_matched_to_the_model_by_name(stripes):
    test_split = select_split(load_classification_splits(stripes), stripes)
    assert test_split.with_classes(("Rings", "x", "DOWN", "across"), stripes).labels[0] == 3
    with pytest.raises(InputError, match="the model has no class 'rings'"):
        test_split.with_classes(("across", "down"), stripes)


def test_truncated_and_oversized_archives_are_rejected(stripes, tmp_path, monkeypatch):
    archive_path = create_archive(stripes, tmp_path / "complete.tgz")
    (tmp_path / "truncated.tgz").write_bytes(archive_path.read_bytes()[:9000])
    with pytest.raises(InputError, match="not a complete tar archive"):
        load_classification_splits(tmp_path / "truncated.tgz")
    monkeypatch.setattr(classification, "MAX_ARCHIVE_BYTES", 10_000)
    with pytest.raises(InputError, match="unpack it"):
        load_classification_splits(archive_path)

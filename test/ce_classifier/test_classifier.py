import json

import numpy as np
import pytest

from builders import run_ce, write_stripe_dataset
from ce_classifier.batches import BatchLoader
from ce_classifier.classifier import Classifier
from ce_core.images import read_image
from ce_data.datasets.classification import load_classification_splits


def test_eval_and_inspect_report_a_trained_classifier(classifier, stripes):
    scores = json.loads(run_ce("eval", classifier, stripes, "--json").stdout)
    assert scores["accuracy"] > 0.9 and scores["images"] == 45
    class_accuracies = [metrics["accuracy"] for metrics in scores["classes"].values()]
    assert sum(class_accuracies) / 3 == pytest.approx(scores["accuracy"])
    description = json.loads(run_ce("inspect", classifier, "--json").stdout)
    assert (description["filters"], description["classes"]) == (1152, ["across", "down", "rings"])
    description = json.loads(run_ce("inspect", stripes, "--json").stdout)
    assert (description["images"], description["objects"]["down"]) == (195, 65)


def test_int8_predictions_match_float32(classifier, stripes):
    images = list(map(read_image, sorted(stripes.glob("test/*/*.png"))))
    int8_classifier, float32_classifier = (
        Classifier.load(classifier, device=device) for device in ("cpu", "reference")
    )
    assert sum(int8_classifier(image) != float32_classifier(image) for image in images) <= 1


def test_eval_rejects_a_detection_dataset(classifier, airports):
    assert (
        "the model has no class" in run_ce("eval", classifier, airports, expected_status=1).stderr
    )


def test_batch_loader_skips_and_logs_a_corrupt_image(tmp_path, caplog):
    write_stripe_dataset(tmp_path, 2, seed=0)
    (tmp_path / "across/1.png").write_bytes(b"truncated")
    batch = BatchLoader(load_classification_splits(tmp_path)[""], 64, 1 << 20).load_batch(
        np.arange(6)
    )
    assert batch.labels.tolist() == [0, 1, 1, 1, 2, 2] and "across/1.png" in caplog.text

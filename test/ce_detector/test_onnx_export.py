import json

import numpy as np
import onnxruntime
import pytest
import torch

from builders import run_ce
from ce_core.errors import InputError
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY
from ce_core.formats.patch_file import (
    CLASS_PATCH_TYPE,
    CLASS_ROW_KEY,
    CLASS_SUPPRESSION_KEY,
    COLOUR_MATRIX_KEY,
    KERNEL_KEY,
    STATISTICS_PATCH_TYPE,
    TAUGHT_PATCH_TYPE,
    TONE_CURVE_KEY,
    Patch,
)
from ce_detector import BUNDLED_MODEL, Detector
from ce_detector.onnx_export import export_onnx
from ce_detector.torchvision_import import ImportSettings, import_model
from checkpoints import RESIZE_LIMITS, assert_same_detections, make_small_network


def detect_confident_objects(session, image):
    boxes, scores, labels = session.run(None, {"image": image})
    assert (np.diff(scores) <= 0).all()
    return boxes[scores >= 0.3], scores[scores >= 0.3], labels[scores >= 0.3]


def test_onnx_detections_match_the_detector(tmp_path, detector, airport):
    run_ce("export", BUNDLED_MODEL, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == detector.classes
    reference = Detector(detector.model, device="reference")
    for image in airport.image, airport.image[:333, 100:]:
        actual = detect_confident_objects(session, image)
        assert_same_detections(
            reference(image, 0.3), *actual, box_tolerance=3, score_tolerance=0.05
        )
    assert not len(detect_confident_objects(session, np.zeros((1, 5, 3), np.uint8))[0])


def test_export_includes_patches_and_scale(detector, airport):
    scale = 0.35  # selects area interpolation; the bundled model's scale selects bilinear
    base_model = detector.model
    correction = {
        KERNEL_KEY: np.array([[0, -0.1, 0], [-0.2, 1.3, 0], [0, 0, 0]], np.float32),
        TONE_CURVE_KEY: (255 * np.linspace(0, 1, 256) ** 1.1).astype(np.float16),
        COLOUR_MATRIX_KEY: np.array(
            [[0, -1, 0, 255], [-1, 0, 0, 255], [0, 0, -1, 250]], np.float32
        ),
    }
    model = base_model.with_patch(
        Patch(STATISTICS_PATCH_TYPE, base_model.base_id, base_model.base_backbone_id, correction)
    )
    class_name = base_model.classes[airport.labels[0]]
    row = {CLASS_ROW_KEY: 0.5 * base_model.class_weights[1 + airport.labels[0]]}
    model = model.with_patch(
        Patch(CLASS_PATCH_TYPE, base_model.base_id, model.backbone_id, row, class_name)
    )
    image = np.kron(255 - airport.image[:601], np.ones((2, 2, 1), np.uint8))
    session = onnxruntime.InferenceSession(export_onnx(model, scale))
    expected = Detector(model, scale, device="reference")(image, 0.3)
    assert_same_detections(
        expected, *detect_confident_objects(session, image), box_tolerance=0.5, score_tolerance=0.02
    )


def test_export_of_imported_model_matches_the_detector(tmp_path, airport):
    torch.save(make_small_network(airport.image).state_dict(), tmp_path / "checkpoint.pth")
    model = import_model(
        tmp_path / "checkpoint.pth", ImportSettings(size_limits=RESIZE_LIMITS), [airport.image]
    )
    session = onnxruntime.InferenceSession(export_onnx(model, None))
    for image in airport.image, airport.image[:200, :500]:
        assert_same_detections(
            Detector(model, device="reference")(image), *session.run(None, {"image": image})
        )


def test_export_rejects_a_taught_class(detector):
    base_model = detector.model
    rows = np.concatenate([base_model.class_weights, base_model.class_weights[:1]])
    tensors = {
        CLASS_WEIGHTS_KEY: rows,
        CLASS_SUPPRESSION_KEY: np.zeros(len(base_model.classes), np.float32),
    }
    model = base_model.with_patch(
        Patch(
            TAUGHT_PATCH_TYPE,
            base_model.base_id,
            base_model.base_backbone_id,
            tensors,
            "helicopter",
        )
    )
    with pytest.raises(InputError, match="taught class helicopter"):
        export_onnx(model, None)

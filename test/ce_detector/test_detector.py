import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ce_core.errors import InputError
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, CLASS_ROW_KEY, Patch
from ce_core.geometry.boxes import compute_iou
from ce_core.images import read_image
from ce_data.datasets import load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector import Detector
from ce_detector.backends import create_backend
from ce_models.runtimes.eager import EagerRuntime
from ce_sim.airport import generate_airport


def compute_map50(detector, dataset_directory, image_count=24):
    dataset = load_dataset(dataset_directory)
    samples = dataset.samples[:image_count]
    return evaluate_detections(
        [detector(read_image(sample.path)) for sample in samples], samples, dataset.classes
    ).map50


def test_bundled_model_is_accurate_on_unseen_scenes_in_int8_and_float32(detector, airports):
    int8_map50, reference = (
        compute_map50(detector, airports),
        compute_map50(Detector.load(device="reference"), airports),
    )
    assert int8_map50 > 0.85
    assert int8_map50 == pytest.approx(reference, abs=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_equals_the_reference(airports):
    reference = compute_map50(Detector.load(device="reference"), airports)
    assert compute_map50(Detector.load(device="cuda"), airports) == pytest.approx(
        reference, abs=0.005
    )


def test_queued_tiles_run_as_one_batch_with_the_same_outputs(detector, airport):
    runtime = EagerRuntime(
        create_backend(detector.model).create_program(), "cpu", 0, use_float16=False
    )
    tiles = [airport.image[top : top + 256, : 256 + 32 * (top > 200)] for top in range(0, 300, 60)]
    expected_outputs, batch_sizes, run_batch = list(map(runtime, tiles)), [], runtime.run_batch
    runtime.run_batch = lambda stacked: batch_sizes.append(len(stacked)) or run_batch(stacked)
    with ThreadPoolExecutor(len(tiles)) as pool:
        with runtime._inference_lock:
            batched_outputs = pool.map(runtime, tiles)
            while len(runtime._pending_requests) < len(tiles):
                time.sleep(0.01)
        for actual, expected in zip(batched_outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual[0][:5], expected[0][:5], atol=0.01)
    assert sorted(batch_sizes) == [1, 4]


def test_float16_detections_match_float32(airport):
    """Runs the GPU code path on the CPU."""
    float32_detector, float16_detector = (
        Detector.load(device="reference"),
        Detector.load(device="reference"),
    )
    float16_detector._runtime = EagerRuntime(
        create_backend(float16_detector.model).create_program(), "cpu", 0, use_float16=True
    )
    top, left = airport.boxes[0, 1::-1].astype(int).clip(0, 320)
    actual, expected = (
        detector(airport.image[top : top + 320, left : left + 320], 0.5)
        for detector in (float16_detector, float32_detector)
    )
    assert sorted(actual.names) == sorted(expected.names) != []
    assert compute_iou(actual.boxes[:, None], expected.boxes).max(0).min() > 0.97


def test_objects_on_tile_seams_are_detected_once_and_untruncated(detector):
    airport = generate_airport(2_000_001, 4000, aircraft=450)
    ious = compute_iou(detector(airport.image, 0.4).boxes[:, None], airport.boxes)
    assert (ious.max(0) > 0.7).mean() > 0.97
    assert (ious > 0.5).sum(0).max() == 1
    assert (ious.max(1) < 0.5).sum() <= 4


def test_boxes_are_in_image_coordinates_at_any_scale(detector, airport):
    doubled = airport.image.repeat(2, 0).repeat(2, 1)
    detections = Detector.load(scale=detector.scale / 2)(doubled, 0.4)
    assert compute_iou(detections.boxes[:, None], airport.boxes * 2).max(0).min() > 0.7


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (700, 700)])
def test_blank_image_of_any_shape_has_no_detections(detector, shape):
    detections = detector(np.full((*shape, 3), 90, np.uint8), 0.25)
    assert (detections.boxes.shape, detections.scores.shape, detections.labels.shape) == (
        (0, 4),
        (0,),
        (0,),
    )


def test_read_only_and_strided_arrays_are_accepted(airport):
    detector = Detector.load(scale=1.0)
    mirrored = airport.image[:, ::-1]
    read_only = mirrored.copy()
    read_only.flags.writeable = False
    assert np.array_equal(detector(mirrored).boxes, detector(read_only).boxes)


def test_non_uint8_image_is_rejected(detector):
    with pytest.raises(InputError, match=r"\(H, W, 3\) uint8, not \(8, 8, 3\) float64"):
        detector(np.zeros((8, 8, 3)))


def test_with_model_applies_a_class_patch_without_changing_the_original(detector, airport):
    model, class_name = detector.model, detector(airport.image).names[0]
    suppressing_row = np.append(np.zeros(model.class_weights.shape[1] - 1), -99).astype(np.float32)
    patch = Patch(
        CLASS_PATCH_TYPE,
        model.base_id,
        model.backbone_id,
        {CLASS_ROW_KEY: suppressing_row},
        class_name,
    )
    assert class_name not in detector.with_model(model.with_patch(patch))(airport.image).names
    assert class_name in detector(airport.image).names


@pytest.mark.usefixtures("detector")  # it puts the compiled graph in the cache
def test_detection_with_a_cached_graph_does_not_import_torch():
    script = (
        "import sys, numpy, ce_detector\n"
        "ce_detector.Detector.load(device='cpu')(numpy.zeros((64, 64, 3), 'uint8'))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"

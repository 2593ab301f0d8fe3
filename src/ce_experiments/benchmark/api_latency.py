"""Benchmarks of the Python API and of whole commands."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice

import cv2
import numpy as np

from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.images import encode_image
from ce_detector import Detector
from ce_experiments.benchmark import worker
from ce_experiments.benchmark.runner import INPUT_COUNT, BenchmarkResult, BenchmarkRunner
from ce_experiments.benchmark.worker import CLASS_NAMES, FRAME_SIDE_PIXELS, SCENE_SIDE_PIXELS

ResultTables = Iterator[tuple[str, list[BenchmarkResult]]]
"""Pairs of title and rows. The first row is the reference for the ratios of the others."""

_OBJECTS_PER_SCENE = 100
_LARGE_SCENE_SIDES_PIXELS = (2500, 5000, 10_000)
_CALIBRATION_FRAME_COUNT = 4


def create_input_frames(
    runner: BenchmarkRunner, size: tuple[int, int] = (FRAME_SIDE_PIXELS, FRAME_SIDE_PIXELS)
) -> list[np.ndarray]:
    return [cv2.resize(image, size) for image in islice(cycle(runner.images), INPUT_COUNT)]


def generate_scene_detections(view_count: int) -> np.ndarray:
    """Noisy detections of shape (INPUT_COUNT, views, objects, 6): box, score and class index.

    A tenth of the class indices are random.
    """
    rng, shape = np.random.default_rng(0), (INPUT_COUNT, view_count, _OBJECTS_PER_SCENE)
    centres = rng.uniform(100, SCENE_SIDE_PIXELS - 100, (INPUT_COUNT, 1, _OBJECTS_PER_SCENE, 2))
    half_sizes = rng.uniform(15, 40, centres.shape)
    boxes = np.concatenate([centres - half_sizes, centres + half_sizes], 3) + rng.normal(
        0, 2, (*shape, 4)
    )
    true_labels, random_labels = (
        rng.integers(len(CLASS_NAMES), size=size) for size in (centres.shape[:3], shape)
    )
    labels = np.where(rng.random(shape) < 0.9, true_labels, random_labels)
    return np.concatenate([boxes, np.stack([rng.uniform(0.5, 1, shape), labels], 3)], 3).astype("f")


def benchmark_detection(runner: BenchmarkRunner) -> ResultTables:
    inputs, model = runner.save_inputs(create_input_frames(runner)), runner.model_path
    create_detector = worker.create_detector_workload
    cases = [runner.start_case("cloud_edge, int8", create_detector, inputs, model, 1.0)]
    has_backbone_case = not Model.load(model).spec.is_imported
    if has_backbone_case:
        cases.append(
            runner.start_case("backbone only", worker.create_backbone_workload, inputs, model)
        )
    # Export in a separate process, so that its memory does not count towards the timed case.
    create_yolo = worker.create_yolo_workload
    with runner.start_case("exporting YOLO11n", create_yolo, inputs, True, is_baseline=True):
        pass
    rows = runner.run_cases(
        *cases,
        runner.start_case("int8, at the model's scale", create_detector, inputs, model, None),
        runner.start_case(
            "float32 torch", create_detector, inputs, model, 1.0, "reference", runs_per_round=2
        ),
        runner.start_case("YOLO11n predict", create_yolo, inputs, False, is_baseline=True),
        runner.start_case(
            "YOLO11n predict on OpenVINO", create_yolo, inputs, True, is_baseline=True
        ),
        runner.start_case(
            "torchvision ResNet-50 FPN",
            worker.create_torchvision_workload,
            inputs,
            None,
            runs_per_round=1,
        ),
    )
    if has_backbone_case:
        rows[1].peak_megabytes = None  # Not comparable: that process also imports torch.
    yield f"{FRAME_SIDE_PIXELS}x{FRAME_SIDE_PIXELS} frame to detections, at scale 1", rows


def benchmark_imported_model(runner: BenchmarkRunner) -> ResultTables:
    import torch
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    from ce_detector.torchvision_import import ImportSettings, import_model, read_state_dict

    torch.manual_seed(0)
    state = fasterrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    if runner.checkpoint_path:
        checkpoint_state = {
            name: tensor.float() for name, tensor in read_state_dict(runner.checkpoint_path).items()
        }
        if mismatched_names := [
            name for name in checkpoint_state.keys() ^ state.keys() if "num_batches" not in name
        ]:
            raise InputError(
                f"{runner.checkpoint_path}: not a fasterrcnn_resnet50_fpn checkpoint; "
                f"tensor {min(mismatched_names)} is missing or unexpected"
            )
        state = checkpoint_state
    torch.save(state, checkpoint := runner.work_directory / "checkpoint.pth")
    images, path = create_input_frames(runner), runner.work_directory / "imported.safetensors"
    import_model(checkpoint, ImportSettings(), images[:_CALIBRATION_FRAME_COUNT]).save(path)
    Detector.load(path, device="cpu")
    inputs = runner.save_inputs(images)
    rows = runner.run_cases(
        runner.start_case(
            "imported, int8",
            worker.create_detector_workload,
            inputs,
            path,
            None,
            runs_per_round=4,
        ),
        runner.start_case(
            "torchvision, eager",
            worker.create_torchvision_workload,
            inputs,
            checkpoint,
            runs_per_round=2,
        ),
    )
    yield f"fasterrcnn_resnet50_fpn at {FRAME_SIDE_PIXELS}x{FRAME_SIDE_PIXELS}", rows


def benchmark_fusion(runner: BenchmarkRunner) -> ResultTables:
    for view_count in 4, 16, 64:
        inputs = runner.save_inputs(list(generate_scene_detections(view_count)))
        rows = runner.run_cases(
            runner.start_case("cloud_edge", worker.create_fusion_workload, inputs),
            runner.start_case(
                "weighted_boxes_fusion",
                worker.create_weighted_boxes_workload,
                inputs,
                is_baseline=True,
            ),
        )
        yield f"Fusing {view_count} views of {_OBJECTS_PER_SCENE} objects", rows


def benchmark_large_scenes(runner: BenchmarkRunner) -> ResultTables:
    rows, images, scale = [], create_input_frames(runner), Model.load(runner.model_path).spec.scale
    for side in _LARGE_SCENE_SIDES_PIXELS:
        tiles_per_side = -(-side // FRAME_SIDE_PIXELS)
        tiles = np.arange(tiles_per_side**2).reshape(tiles_per_side, tiles_per_side) % INPUT_COUNT
        mosaic = np.vstack([np.hstack([images[index] for index in row]) for row in tiles])
        inputs = runner.save_inputs([mosaic[:side, :side]])
        with runner.start_case(
            f"{side}x{side}", worker.create_detector_workload, inputs, runner.model_path, scale
        ) as case:
            assert case.time_inputs
            run_count = 1 + min(runner.round_count, 2)  # The first run is a warm-up.
            case.result.durations_ms = case.time_inputs([0] * run_count)[1:]
        shutil.rmtree(inputs)
        rows.append(case.result)
    yield "A large scene, at the model's scale", rows


def benchmark_startup(runner: BenchmarkRunner) -> ResultTables:
    image_path = runner.work_directory / "frame.jpg"
    image_path.write_bytes(encode_image(create_input_frames(runner)[0], ".jpg"))
    rows = [BenchmarkResult("ce --help"), BenchmarkResult("ce detect, one frame")]
    argument_lists = (
        ["--help"],
        ["detect", "--model", str(runner.model_path), "--device", "cpu", str(image_path)],
    )
    for row, arguments in zip(rows, argument_lists, strict=True):
        command = [sys.executable, "-m", "ce_cli.main", *arguments]
        for _ in range(runner.round_count):
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            row.durations_ms.append(1000 * (time.perf_counter() - start_time))
    yield "A whole command, with a warm cache", rows

"""A process that times one benchmark case, so that its peak memory covers that case only.

The baselines' Python also runs this file, so NumPy is its only top-level dependency. Its argument
is a JSON list: the workload factory's name, the input directory, the thread count, and the
factory's arguments. Each line on standard input lists input indices, and is answered by a line of
durations in milliseconds.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Workload = tuple[Callable[[np.ndarray], Any], Callable[[Any], Any]]
"""An untimed function that prepares an input, and the timed function that processes it."""

FRAME_SIDE_PIXELS = 800
SCENE_SIDE_PIXELS, CLASS_NAMES = 2000, tuple("abcdefghij")


def create_detector_workload(
    thread_count: int, model_path: str, scale: float | None, device: str = "cpu"
) -> Workload:
    from ce_detector import Detector

    return np.asarray, Detector.load(model_path, scale, device=device, threads=thread_count)


def create_backbone_workload(thread_count: int, model_path: str) -> Workload:
    from ce_core.formats.model_file import Model
    from ce_models.runtimes import open_runtime
    from ce_pruning.tasks.detection import create_backbone_program

    model = Model.load(Path(model_path))
    return np.asarray, open_runtime(
        create_backbone_program(model.spec, model.weights), "cpu", thread_count
    )


def create_torchvision_workload(thread_count: int, checkpoint_path: str | None) -> Workload:
    """Random weights yield the usual 1,000 proposals, and therefore a realistic run time."""
    import torch
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    torch.set_num_threads(thread_count)
    state = torch.load(checkpoint_path, weights_only=True) if checkpoint_path else {}
    class_count = len(state.get("roi_heads.box_predictor.cls_score.bias", range(91)))
    network = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=class_count).eval()
    if state:
        network.load_state_dict(state)

    @torch.inference_mode()
    def run_workload(rgb: np.ndarray) -> Any:
        return network([torch.from_numpy(rgb).permute(2, 0, 1) / 255])

    return np.asarray, run_workload


def create_yolo_workload(thread_count: int, use_openvino: bool) -> Workload:
    """Random weights need no download. They detect nothing, so NMS time is not included.

    With `use_openvino`, the first process exports the model to the working directory, and later
    processes reuse it.
    """
    import torch
    from ultralytics import YOLO

    source, exported = "yolo11n.yaml", "yolo11n_openvino_model"
    if use_openvino and not Path(exported).exists():
        import openvino  # noqa: F401

        YOLO(source).export(format="openvino", imgsz=FRAME_SIDE_PIXELS)
    network = YOLO(exported if use_openvino else source, task="detect")

    def run_workload(bgr: np.ndarray) -> Any:
        torch.set_num_threads(thread_count)  # The first prediction overrides the thread count.
        return network.predict(bgr, imgsz=FRAME_SIDE_PIXELS, device="cpu", verbose=False)

    return lambda rgb: rgb[..., ::-1].copy(), run_workload


def create_fusion_workload(_thread_count: int) -> Workload:
    """An input is (views, objects, 6): a box, a score and a class."""
    from ce_fusion.static_cameras.voting import SceneVote, ViewEvidence

    def create_evidence(scene: np.ndarray) -> list[ViewEvidence]:
        return [
            ViewEvidence(observation, np.eye(3)) for observation in create_observations(scene, 0)
        ]

    return create_evidence, lambda scene: SceneVote(scene).fused_detections


def create_observations(scene: np.ndarray, stamp_ns: int) -> list[Any]:
    from ce_core.detections import Detections
    from ce_core.protocols import Observation

    scores = scene[..., 4:5] * (scene[..., 5:] == np.arange(len(CLASS_NAMES)))
    view_detections = (
        Detections(*pair, CLASS_NAMES) for pair in zip(scene[..., :4], scores, strict=True)
    )
    return [
        Observation(
            f"view{index}",
            stamp_ns // 10**6,
            stamp_ns,
            SCENE_SIDE_PIXELS,
            SCENE_SIDE_PIXELS,
            detections,
        )
        for index, detections in enumerate(view_detections)
    ]


def create_weighted_boxes_workload(_thread_count: int) -> Workload:
    from ensemble_boxes import weighted_boxes_fusion

    def convert_to_lists(scene: np.ndarray) -> list[Any]:
        return [
            array.tolist()
            for array in (scene[..., :4] / SCENE_SIDE_PIXELS, scene[..., 4], scene[..., 5])
        ]

    return convert_to_lists, lambda scene: weighted_boxes_fusion(*scene, iou_thr=0.5)


def main(factory_name: str, input_directory: str, thread_count: int, *arguments: Any) -> None:
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Baselines print to standard output, which would corrupt the responses.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        prepare_input, run_workload = globals()[factory_name](thread_count, *arguments)
    except ModuleNotFoundError as error:
        print(json.dumps(f"{error.name} is not installed"), file=responses)
        return
    print(json.dumps(""), file=responses)
    for line in sys.stdin:
        durations_ms = []
        for index in json.loads(line):
            prepared_input = prepare_input(np.load(f"{input_directory}/{index}.npy"))
            start_time = time.perf_counter()
            run_workload(prepared_input)
            durations_ms.append(1000 * (time.perf_counter() - start_time))
            del prepared_input
        print(json.dumps(durations_ms), file=responses)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

"""Times the int8 backbone and the whole detector on 800x800 frames, before and after pruning.

Usage: python benchmarks/pruned_speed.py IMAGE_DIRECTORY ORIGINAL PRUNED...
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from ce_core.formats.model_file import Model
from ce_core.images import list_images, read_image
from ce_detector import Detector
from ce_models.runtimes import open_runtime
from ce_pruning.tasks.detection import create_backbone_program

ROUND_COUNT, FRAMES_PER_ROUND = 8, 10


def main(image_directory: Path, *model_paths: Path) -> None:
    frames = [
        cv2.resize(read_image(path), (800, 800))
        for path in list_images(image_directory)[: ROUND_COUNT * FRAMES_PER_ROUND]
    ]
    workloads: dict[tuple[str, Path], Callable[[np.ndarray], object]] = {}
    for path, model in zip(model_paths, map(Model.load, model_paths), strict=True):
        workloads["backbone", path] = open_runtime(
            create_backbone_program(model.spec, model.weights), "cpu", 0
        )
        workloads["detector, scale 1.0", path] = Detector(model, 1.0, device="cpu")
        workloads["detector, model scale", path] = Detector(model, device="cpu")
    durations_ms: dict[tuple[str, Path], list[float]] = {key: [] for key in workloads}
    # Interleave the cases, so that drift in CPU speed affects all equally.
    for start in range(0, len(frames), FRAMES_PER_ROUND):
        for key, workload in workloads.items():
            workload(frames[start - 1])
            for frame in frames[start : start + FRAMES_PER_ROUND]:
                start_time = time.perf_counter()
                workload(frame)
                durations_ms[key].append(1000 * (time.perf_counter() - start_time))
    for (part, path), durations in durations_ms.items():
        median, original_median = (
            np.median(durations),
            np.median(durations_ms[part, model_paths[0]]),
        )
        print(f"{path.name:30} {part:20} {median:6.1f} ms {original_median / median:5.2f}x")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

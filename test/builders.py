"""Builders of small test inputs, and helpers that run `ce`."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from ce_cli.main import app
from ce_core.detections import Detections
from ce_core.images import encode_image, read_image
from ce_core.protocols import AgreementCounts, Observation
from ce_sim.faults import add_haze

CLASSES = ("jet", "prop", "glider")
CE_EXECUTABLE = str(Path(sys.prefix) / "bin" / "ce")


def run_ce(*arguments, expected_status=0, timeout_seconds=600):
    command = [CE_EXECUTABLE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout_seconds)
    assert result.returncode == expected_status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def call_ce(*arguments):
    """Run a command in this process, which avoids the start-up time. Returns the exit status."""
    return app(list(map(str, arguments)), "ce", standalone_mode=False) or 0


def make_detections(*objects, classes=CLASSES):
    """Each object is (box, class name, score)."""
    scores = np.zeros((len(objects), len(classes)), np.float32)
    for row, (_, name, score) in enumerate(objects):
        scores[row, classes.index(name)] = score
    boxes = np.array([box for box, _, _ in objects], np.float32).reshape(-1, 4)
    return Detections(boxes, scores, classes)


def make_observation(view, *objects, stamp_ns=0, image_size=(400, 400), frame_number=0):
    return Observation(view, frame_number, stamp_ns, *image_size, make_detections(*objects))


def make_agreement_counts(agreed_count, *, frame_number=0, drift=0.0, classes=("jet",)):
    """Of ten objects per class, view c detects `agreed_count`, and views a and b detect all."""
    counts = np.array([[[10, 0, 0]], [[10, 0, 0]], [[agreed_count, 10 - agreed_count, 0]]])
    image_statistics = np.zeros((3, 6), np.float32)
    image_statistics[2, 1] = drift
    reliability = np.array([0.9, 0.9, 0.09 * agreed_count])
    counts = counts.repeat(len(classes), 1)
    return AgreementCounts(
        0, ("a", "b", "c"), classes, counts, (frame_number,) * 3, image_statistics, reliability
    )


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(np.ascontiguousarray(image), path.suffix))
    return path


def write_views(output_directory, airport_directory, views, hazy_view):
    """Write the centre crop of each scene for every view. Returns the directories by view."""
    for path in sorted(airport_directory.glob("*.jpg")):
        image = read_image(path)[96:-96, 96:-96]
        for view in views:
            save_image(
                output_directory / view / path.name,
                add_haze(image, 0.9) if view == hazy_view else image,
            )
    return {view: output_directory / view for view in views}


def write_stripe_dataset(output_directory, images_per_class, seed):
    """Write noisy images of three stripe patterns, one directory per class."""
    rng, (rows, columns) = np.random.default_rng(seed), np.mgrid[:32, :32]
    patterns = {"across": rows, "down": columns, "rings": np.hypot(rows - 16, columns - 16)}
    for name, pattern in patterns.items():
        for number in range(images_per_class):
            wave = np.sin(pattern * rng.uniform(0.5, 0.9) + rng.uniform(0, 7))[..., None]
            image = 128 + wave * rng.uniform(30, 80, 3) + rng.normal(0, 15, (32, 32, 3))
            save_image(
                output_directory / name / f"{number}.png", image.clip(0, 255).astype(np.uint8)
            )

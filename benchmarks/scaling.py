"""Measures the CPU seconds of each job at its usual size and at ten times that size.

Usage: python benchmarks/scaling.py NEW_DIRECTORY [JOB...]
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CompressedImage

from ce_console.flight_report import write_flight_report
from ce_core.config.settings import PruningSettings
from ce_core.formats.object_map import MapObject, ObjectMap
from ce_data.datasets import load_dataset
from ce_detector import BUNDLED_MODEL
from ce_fleet.replay.recorder import open_recorder
from ce_policy.run_log import RunLog
from ce_pruning.data_partition import partition_indices
from ce_pruning.local import create_local_fleet, run_local_round
from ce_pruning.session import PruningSession
from ce_pruning.tasks import load_task
from ce_ros.messages import make_header
from ce_sim.export import write_airports

SCENE_COUNT, SIDE_PIXELS, VIEWS = 12, 384, "abc"
Job = Callable[[], object]


def run_ce(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "ce_cli.main", *map(str, arguments)], check=True, capture_output=True
    )


def write_dataset(directory: Path, count: int) -> Path:
    """Write a data set of `count` hard links, which cycle through the generated scenes."""
    document = json.loads((directory.parent / "scenes/annotations.json").read_text())
    images, boxes = [], []
    directory.mkdir()
    for index in range(count):
        image = document["images"][index % SCENE_COUNT]
        (directory / f"{index:06}.jpg").hardlink_to(
            directory.parent / "scenes" / image["file_name"]
        )
        images.append(image | {"id": index, "file_name": f"{index:06}.jpg"})
        image_boxes = (box for box in document["annotations"] if box["image_id"] == image["id"])
        boxes += [box | {"image_id": index} for box in image_boxes]
    boxes = [box | {"id": index} for index, box in enumerate(boxes)]
    document |= {"images": images, "annotations": boxes}
    (directory / "annotations.json").write_text(json.dumps(document))
    return directory


def create_load_job(directory: Path, size_factor: int) -> Job:
    """2,000 images."""
    return partial(load_dataset, write_dataset(directory, 2000 * size_factor))


def create_train_job(directory: Path, size_factor: int) -> Job:
    """20 steps on 400 images."""
    return partial(
        run_ce,
        "train",
        write_dataset(directory, 400 * size_factor),
        "--out",
        directory / "m",
        "--steps",
        20,
    )


def create_adapt_job(directory: Path, size_factor: int) -> Job:
    """Three healthy views of 24 scenes."""
    views = [
        write_dataset(directory.with_name(f"{directory.name}{view}"), 24 * size_factor)
        for view in VIEWS
    ]
    return partial(run_ce, "adapt", BUNDLED_MODEL, *views, "--out", directory)


def create_replay_job(directory: Path, size_factor: int) -> Job:
    """Three cameras with 24 frames each, in lockstep."""
    frames = [path.read_bytes() for path in sorted((directory.parent / "scenes").glob("*.jpg"))]
    with open_recorder(directory / "bag") as bag:
        for index in range(24 * size_factor):
            header = make_header(stamp := (5 + index) * 200_000_000, "camera")
            data = serialize_message(
                CompressedImage(header=header, data=frames[index % SCENE_COUNT])
            )
            for view in VIEWS:
                bag.write_message(f"/{view}/image/compressed", CompressedImage, stamp, data)
    return partial(run_ce, "replay", directory / "bag", "--lockstep", "--out", directory / "out")


def create_prune_job(directory: Path, size_factor: int) -> Job:
    """One ranking round with 2 sequential UAVs, each on 8 of its 40 images."""
    task, count = load_task(BUNDLED_MODEL, "cpu", 0), 2 * size_factor
    data = task.load_data(write_dataset(directory, 40 * count), for_evaluation=False)
    edges = create_local_fleet(
        data, partition_indices(data.labels, count, 0, 0), 2, directory, device="cpu"
    )
    names, settings = [uav.name for edge in edges for uav in edge], PruningSettings(sample=1)
    session = PruningSession(task, settings, names, partial(run_local_round, edges), directory)
    return partial(session.collect_ranks, "rank", 8 * count)


def create_report_job(directory: Path, size_factor: int) -> Job:
    """A map of 200 objects, and a run log of 1,000 rows."""
    positions, run_log = (
        np.random.default_rng(0).uniform(0, 2000, (200 * size_factor, 2)).tolist(),
        RunLog(),
    )
    other_fields = (40, 40), (0, 0), 1.0, 9, ("a",), 0.0
    objects = tuple(
        MapObject(index, "A320", 0.9, (x, y), *other_fields)
        for index, (x, y) in enumerate(positions)
    )
    for index in range(250 * size_factor):
        run_log.record_round(index, 8 * index, dict.fromkeys("abcd", 0.9))

    def write_outputs() -> None:
        ObjectMap((48.0, 11.0), objects, {}).save(directory)
        run_log.save(directory / "result.xlsx")
        write_flight_report(directory, "scaling")

    return write_outputs


def main(directory: Path, names: list[str]) -> None:
    write_airports(directory / "scenes", range(SCENE_COUNT), SIDE_PIXELS)
    job_factories = {
        "load": create_load_job,
        "train": create_train_job,
        "adapt": create_adapt_job,
        "replay": create_replay_job,
        "prune": create_prune_job,
        "report": create_report_job,
    }
    for name, create_job in job_factories.items():
        cells = []
        for size_factor in (1, 10) if name in names or not names else ():
            job = create_job(directory / f"{name}{size_factor}", size_factor)
            start_cpu_seconds = sum(os.times()[:4])
            job()
            cells.append(f"{sum(os.times()[:4]) - start_cpu_seconds:7.2f}")
        print(f"{name:7}", *cells, create_job.__doc__, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

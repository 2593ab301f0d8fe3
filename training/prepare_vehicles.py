"""Build the vehicles data set at 0.1 m per pixel, from real frames and composite scenes."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from coco_output import Scene, write_annotations, write_scenes
from sources import SourceDirectories, add_source_arguments, parse_source_directories
from vehicle_scenes import generate_composite_scene, sample_real_scene

from ce_sim.randomisation import simulate_varied_sensor


def generate_real_scene(directories: SourceDirectories, source: str, seed: int) -> Scene:
    rng = np.random.default_rng(seed)
    scene = sample_real_scene(rng, directories, source)
    return (
        scene._replace(image=simulate_varied_sensor(rng, scene.image))
        if rng.random() < 0.5
        else scene
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    add_source_arguments(parser)
    parser.add_argument("--kit-count", type=int, default=500)
    parser.add_argument("--avdc-count", type=int, default=100)
    parser.add_argument("--hit-uav-count", type=int, default=800)
    parser.add_argument("--composite-count", type=int, default=5000)
    arguments = parser.parse_args()
    directories = parse_source_directories(parser, arguments)
    batches = {
        "kit": (partial(generate_real_scene, directories, "kit"), arguments.kit_count),
        "avdc": (partial(generate_real_scene, directories, "avdc"), arguments.avdc_count),
        "hit_uav": (partial(generate_real_scene, directories, "hit_uav"), arguments.hit_uav_count),
        "composite": (partial(generate_composite_scene, directories), arguments.composite_count),
    }
    entries = write_scenes(arguments.output_directory, batches)
    write_annotations(arguments.output_directory, ("vehicle",), entries)


if __name__ == "__main__":
    main()

"""Build the aircraft data set: generated and rendered airports, and ground without aircraft."""

import argparse
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from backgrounds import build_mosaic, colourise_thermal, generate_terrain
from coco_output import Scene, write_annotations, write_scenes
from PIL import Image
from sources import (
    SourceDirectories,
    add_source_arguments,
    parse_source_directories,
    read_hit_uav,
    read_vehicle_frames,
)

from ce_data.datasets.coco import CocoImage, read_coco
from ce_sim.aircraft import CLASSES
from ce_sim.aircraft_paint import paint_aircraft
from ce_sim.airport import (
    create_labelled_airport,
    generate_airport,
    generate_occupied_layout,
    paint_site,
)
from ce_sim.canvas import Canvas, choose_random, make_unit_vector
from ce_sim.randomisation import (
    generate_varied_airport,
    sample_varied_livery,
    sample_varied_sun,
    simulate_varied_sensor,
)

SIZE = 640


def generate_plain_scene(seed: int) -> Scene:
    airport = generate_airport(seed, SIZE)
    return Scene(airport.image, airport.boxes, airport.labels)


def generate_varied_scene(seed: int) -> Scene:
    airport = generate_varied_airport(seed, SIZE)
    return Scene(airport.image, airport.boxes, airport.labels)


def sample_ground(rng: np.random.Generator, directories: SourceDirectories) -> np.ndarray:
    """Return real frames at 0.025 to 0.4 m per pixel, or generated terrain."""
    source = choose_random(rng, ("hit_uav",) * 5 + ("kit",) * 3 + ("avdc", "terrain"))
    if source == "terrain":
        return generate_terrain(rng, SIZE)
    gsd = float(np.exp(rng.uniform(np.log(0.025), np.log(0.15 if source == "avdc" else 0.4))))
    if source != "hit_uav":
        return build_mosaic(rng, read_vehicle_frames(directories)[source], gsd, SIZE, SIZE).image
    image = build_mosaic(rng, read_hit_uav(directories.hit_uav, "train"), gsd, SIZE, SIZE).image
    return colourise_thermal(rng, image) if rng.random() < 0.5 else image


def generate_negative_scene(directories: SourceDirectories, seed: int) -> Scene:
    rng = np.random.default_rng(seed)
    image = sample_ground(rng, directories)
    if rng.random() < 0.6:
        image = simulate_varied_sensor(rng, image)
    return Scene(image, np.empty((0, 4)), np.empty(0, int))


def generate_composite_scene(directories: SourceDirectories, seed: int) -> Scene:
    """Paint aircraft on the negative scenes' backgrounds, so that texture does not predict them."""
    rng = np.random.default_rng(seed)
    canvas = Canvas(SIZE, rng.uniform(0.47, 0.53), make_unit_vector(rng.uniform(0, 2 * np.pi)))
    _, stands = generate_occupied_layout(rng, canvas, int(rng.integers(2, 7)))
    sun = sample_varied_sun(rng)
    image = paint_site(sample_ground(rng, directories), canvas, [], stands, sun)
    for stand in stands:
        paint_aircraft(image, canvas, stand, sample_varied_livery(rng), sun)
    airport = create_labelled_airport(simulate_varied_sensor(rng, image), canvas, stands)
    return Scene(airport.image, airport.boxes, airport.labels)


def copy_rendered_scenes(input_directory: Path, output_directory: Path) -> list[CocoImage]:
    output_directory.mkdir(parents=True, exist_ok=True)
    entries = []
    for entry in read_coco(input_directory / "annotations.json"):
        path = input_directory / entry.image_names[0]
        file_name = f"rendered_{path.name}"
        shutil.copyfile(path, output_directory / file_name)
        boxes = np.array([instance.box for instance in entry.objects])
        labels = np.array([CLASSES.index(instance.class_name) for instance in entry.objects])
        with Image.open(path) as image:
            entries.append(CocoImage(file_name, image.width, image.height, boxes, labels))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    add_source_arguments(parser)
    parser.add_argument("--rendered", type=Path, help="a COCO directory from `ce generate`")
    parser.add_argument("--plain-count", type=int, default=2000)
    parser.add_argument("--varied-count", type=int, default=4000)
    parser.add_argument("--negative-count", type=int, default=1500)
    parser.add_argument("--composite-count", type=int, default=800)
    arguments = parser.parse_args()
    directories = parse_source_directories(parser, arguments)
    output_directory = arguments.output_directory
    batches = {
        "plain": (generate_plain_scene, arguments.plain_count),
        "varied": (generate_varied_scene, arguments.varied_count),
        "negative": (partial(generate_negative_scene, directories), arguments.negative_count),
        "composite": (partial(generate_composite_scene, directories), arguments.composite_count),
    }
    entries = []
    if arguments.rendered:
        entries += copy_rendered_scenes(arguments.rendered, output_directory)
    entries += write_scenes(output_directory, batches)
    write_annotations(output_directory, CLASSES, entries)


if __name__ == "__main__":
    main()

"""The sequence of scenes in a generated data set."""

import itertools
from collections.abc import Iterator

from ce_sim.airport import Airport, generate_airport
from ce_sim.gazebo.install import CondaGazebo
from ce_sim.gazebo.training_images import render_training_images
from ce_sim.randomisation import generate_varied_airport


def generate_scenes(
    scene_counts: tuple[int, int, int], side_pixels: int, first_seed: int
) -> Iterator[Airport]:
    """Plain, domain-randomised and Gazebo-rendered scenes, in that order, with consecutive seeds.

    Scenes are generated lazily, but a missing Gazebo installation raises an error immediately.
    """
    boundaries = itertools.accumulate(scene_counts, initial=first_seed)
    plain_seeds, varied_seeds, rendered_seeds = itertools.starmap(
        range, itertools.pairwise(boundaries)
    )
    return itertools.chain(
        (generate_airport(seed, side_pixels) for seed in plain_seeds),
        (generate_varied_airport(seed, side_pixels) for seed in varied_seeds),
        render_training_images(CondaGazebo.require_installation(), rendered_seeds, side_pixels)
        if rendered_seeds
        else (),
    )

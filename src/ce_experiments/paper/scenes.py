"""The paper's six training scenes, the test scenes, and each view's image of them."""

import numpy as np

from ce_experiments.rotated_views import rotate_image
from ce_sim import faults
from ce_sim.airport import Airport, generate_airport

SIDE_PIXELS_BY_AIRCRAFT_COUNT = {6: 800, 8: 800, 12: 800, 14: 800, 22: 1000, 33: 1200}
"""One entry for each training scene."""
_FIRST_SEED, _TEST_SCENE_COUNT = 4_000_000, 60


def generate_scenes(seed: int) -> tuple[list[Airport], list[Airport]]:
    """Return the training airports and the test airports."""
    first_seed = _FIRST_SEED + 100 * seed
    training_airports = [
        generate_airport(first_seed + count, side, count)
        for count, side in SIDE_PIXELS_BY_AIRCRAFT_COUNT.items()
    ]
    return training_airports, [
        generate_airport(first_seed + 40 + index) for index in range(_TEST_SCENE_COUNT)
    ]


def render_view_image(view: str, airport: Airport) -> np.ndarray:
    """Two views get a fault, since four healthy views of the bundled model already agree."""
    image = airport.image
    if view == "west":
        image = faults.add_haze(image, 0.9)
    if view == "east":
        image = faults.apply_gains(image, 0.1)
    return rotate_image(image, view)

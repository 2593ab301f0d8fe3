"""The fault types that the DQN is trained on, and the held-out types that it is tested on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ce_policy.training import NO_FAULT
from ce_sim import faults

WRONG_SCENE_FAULT = "wrong ground"
"""The view shows different scenes than the other views, so no patch can help."""

FaultFunction = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
"""Takes an image, and a severity from 0 to 1."""

FAULTS: dict[str, FaultFunction] = {
    NO_FAULT: lambda image, severity, rng: image,
    WRONG_SCENE_FAULT: lambda image, severity, rng: image,
    "haze": lambda image, severity, rng: faults.add_noise(
        faults.add_haze(image, 0.6 + 0.33 * severity), 2 * severity, rng
    ),
    "blur": lambda image, severity, rng: faults.add_noise(
        faults.apply_gaussian_blur(image, 1 + 2.5 * severity), 4, rng
    ),
    "low light": lambda image, severity, rng: faults.add_noise(
        faults.apply_gains(image, 0.5 - 0.4 * severity), 5, rng
    ),
    "grey": lambda image, severity, rng: faults.convert_to_greyscale(image, 1 + 4 * severity),
    "glare": lambda image, severity, rng: faults.apply_gains(image, 1.2 + 1.2 * severity),
    "smear": lambda image, severity, rng: faults.apply_motion_blur(
        image, 5 + 2 * round(8 * severity), 180 * severity
    ),
    "band": lambda image, severity, rng: faults.apply_gains(
        faults.simulate_thermal_band(image), 1.1 - severity
    ),
    "cast": lambda image, severity, rng: faults.apply_gains(
        image, (1 + severity, 1 - 0.5 * severity, 0.7 - 0.65 * severity)
    ),
    "compression": lambda image, severity, rng: faults.apply_jpeg_compression(
        image, round(16 - 14 * severity)
    ),
    "noise": lambda image, severity, rng: faults.add_noise(image, 12 + 40 * severity, rng),
}
_TRAINING_SCENARIO_COUNTS = {
    NO_FAULT: 3,
    WRONG_SCENE_FAULT: 2,
    "haze": 6,
    "blur": 6,
    "low light": 6,
    "grey": 4,
    "glare": 5,
}
_TEST_SCENARIO_COUNTS = {
    NO_FAULT: 3,
    "smear": 3,
    "band": 2,
    "cast": 3,
    "compression": 3,
    "noise": 3,
}


class FaultScenario(NamedTuple):
    is_test: bool
    fault_name: str
    severity: float

    @property
    def name(self) -> str:
        return f"{'test' if self.is_test else 'train'} {self.fault_name} {self.severity:.2f}"


FAULT_SCENARIOS = [
    FaultScenario(is_test, fault, (index + 0.5) / count)
    for is_test, counts in ((False, _TRAINING_SCENARIO_COUNTS), (True, _TEST_SCENARIO_COUNTS))
    for fault, count in counts.items()
    for index in range(count)
]

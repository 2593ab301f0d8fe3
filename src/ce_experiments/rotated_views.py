"""The paper's fleet, which the experiments share: one image, rotated in steps of 90 degrees."""

import numpy as np

from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import Detections

ROTATED_VIEWS = {
    view: ViewFusionSettings(rotation=90 * quarter_turns)
    for quarter_turns, view in enumerate(("north", "west", "south", "east"))
}


def rotate_image(image: np.ndarray, view: str) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(image, round(ROTATED_VIEWS[view].rotation / 90)))


def unrotate_detections(detections: Detections, view: str, width: int, height: int) -> Detections:
    """Map a view's detections back to the unrotated image, of `width` x `height` pixels."""
    settings = ROTATED_VIEWS[view]
    size = (height, width) if settings.rotation % 180 else (width, height)
    return detections.apply_homography(settings.view_transform.compute_homography(*size))

"""Six inexpensive, rotation-invariant image statistics that indicate sensor drift."""

import cv2
import numpy as np

IMAGE_STATISTIC_NAMES = ("brightness", "contrast", "detail", "grain", "colour", "polarity")
_WINDOW_PIXELS = 384  # Side of a central crop, so that the cost is independent of the frame size.


def compute_image_statistics(image: np.ndarray) -> np.ndarray:
    """Return the statistics of an RGB image at the network's scale.

    A difference of 0.3 in any of them is clearly visible. They also depend on the terrain, so only
    differences between views of one scene are meaningful.
    """
    top, left = (max(side - _WINDOW_PIXELS, 0) // 2 for side in image.shape[:2])
    window = np.ascontiguousarray(image[top : top + _WINDOW_PIXELS, left : left + _WINDOW_PIXELS])
    grey = cv2.cvtColor(window, cv2.COLOR_RGB2GRAY).astype(np.float32)
    blurred = cv2.GaussianBlur(grey, (3, 3), 0)
    band_pass = blurred - cv2.GaussianBlur(blurred, (7, 7), 0)
    chroma = cv2.subtract(window[::4, ::4, 0], window[::4, ::4, 2], dtype=cv2.CV_32F)
    # The offset of 0.2 keeps the ratios of a uniform frame finite.
    contrast, detail, grain, colour = (
        0.2 + cv2.meanStdDev(component)[1].item()
        for component in (grey, band_pass, grey - blurred, chroma)
    )
    ratios = np.log([contrast / 40, detail / contrast, grain / detail, 0.03 + colour / contrast])
    skewness = (
        cv2.mean(band_pass * band_pass * band_pass)[0] / detail**3
    )  # Small objects tend to be bright.
    return np.array([cv2.mean(grey)[0] / 100, *ratios, np.tanh(skewness) / 2], np.float32)

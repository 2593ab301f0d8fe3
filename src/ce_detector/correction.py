"""The image correction that a statistics or sensor patch applies before the network.

It is not folded into the first convolution, for two reasons: int8 weights cannot resolve a weak
signal on a large offset, and the padding of a tile would contrast with a dark or hazy image.
"""

import cv2
import numpy as np

from ce_core.formats.patch_file import COLOUR_MATRIX_KEY, KERNEL_KEY, TONE_CURVE_KEY
from ce_core.formats.tensor_file import Tensors


def apply_correction(image: np.ndarray, correction: Tensors) -> np.ndarray:
    if KERNEL_KEY in correction:
        image = cv2.filter2D(image, -1, correction[KERNEL_KEY].astype(np.float32))
    if TONE_CURVE_KEY in correction:
        image = cv2.LUT(image, correction[TONE_CURVE_KEY].clip(0, 255).round().astype(np.uint8))
    if COLOUR_MATRIX_KEY in correction:
        image = cv2.transform(image, correction[COLOUR_MATRIX_KEY].astype(np.float32))
    return image

"""Draws detections on an image."""

import colorsys

import cv2
import numpy as np

from ce_core.detections import Detections
from ce_core.images import encode_image

DRAWING_COMMENT = b"cloud_edge: drawn detections"
"""The JPEG comment that distinguishes a drawing from a photo."""

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_HUE_STEP = 0.381966  # The golden angle, which spreads the hues of any number of classes evenly.


def get_colour(index: int) -> tuple[float, float, float]:
    """Return the red, green and blue components, each from 0 to 1."""
    return colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.7, 1.0)


def draw_detections(image: np.ndarray, detections: Detections) -> np.ndarray:
    """Return a copy of an RGB image with each object's box, class name and score drawn on it."""
    canvas = image.copy()
    font_scale = float(np.clip(min(image.shape[:2]) / 1500, 0.35, 0.7))
    ascending = detections[np.argsort(detections.scores)]
    for box, label, score in zip(ascending.boxes, ascending.labels, ascending.scores, strict=True):
        left, top, right, bottom = (round(float(value)) for value in box)
        colour = [255 * channel for channel in get_colour(label)]
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, 2)
        text = f"{detections.classes[label]} {score:.2f}"
        (width, height), descent = cv2.getTextSize(text, _FONT, font_scale, 1)
        x, y = max(min(left - 1, image.shape[1] - width - 4), 0), max(top, height + descent + 2)
        cv2.rectangle(canvas, (x, y - height - descent - 2), (x + width + 4, y), colour, cv2.FILLED)
        cv2.putText(
            canvas, text, (x + 2, y - descent), _FONT, font_scale, (0, 0, 0), 1, cv2.LINE_AA
        )
    return canvas


def encode_drawing(image: np.ndarray, detections: Detections) -> bytes:
    """Return the drawing as JPEG data, with `DRAWING_COMMENT` in a COM segment."""
    jpeg = encode_image(draw_detections(image, detections), ".jpg")
    segment = b"\xff\xfe" + (2 + len(DRAWING_COMMENT)).to_bytes(2) + DRAWING_COMMENT
    offset = 4 + int.from_bytes(jpeg[4:6])  # JFIF requires its APP0 segment to come first.
    return jpeg[:offset] + segment + jpeg[offset:]

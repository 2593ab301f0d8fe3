"""Converts between image messages and RGB arrays. cv_bridge fails to import under NumPy 2."""

import cv2
import numpy as np
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from ce_core.errors import InputError
from ce_core.images import check_image_size, decode_image, to_uint8

MAX_PIXELS = 160_000_000
MAX_BYTES = 1 << 30

# Layout -> (channel count, conversion to RGB). OpenCV names a Bayer pattern by its second row.
_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
# Encoding -> (bytes per value, channel count, conversion to RGB).
_ENCODINGS = {
    f"{name}{8 * depth}": (depth, *layout) for name, layout in _LAYOUTS.items() for depth in (1, 2)
} | {
    "yuv422": (1, 2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (1, 2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (1, 2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (1, 2, cv2.COLOR_YUV2RGB_YUY2),
}


def to_rgb(message: Image | CompressedImage) -> np.ndarray:
    """Return (H, W, 3) uint8 RGB. The array may share memory with `message`."""
    if len(message.data) > MAX_BYTES:
        raise InputError(
            f"a frame of {len(message.data):,} bytes is over the limit of {MAX_BYTES:,} bytes"
        )
    if isinstance(message, CompressedImage):
        name = f"compressed frame ({message.format!r:.60})"
        return decode_image(message.data.tobytes(), name, MAX_PIXELS)
    if message.encoding not in _ENCODINGS:
        raise InputError(
            f"encoding {message.encoding!r:.60} is not supported: use rgb, bgr, rgba, bgra, "
            "mono or Bayer at 8 or 16 bits, yuv422 or yuv422_yuy2"
        )
    value_bytes, channel_count, conversion = _ENCODINGS[message.encoding]
    height, width, step = message.height, message.width, message.step
    description = f"a {width}x{height} {message.encoding} frame"
    check_image_size(width, height, "a frame", MAX_PIXELS)
    if not height or not width or step < width * channel_count * value_bytes:
        raise InputError(f"{description} cannot have rows of {step} bytes (`step`)")
    if len(message.data) < height * step:
        raise InputError(f"{description} needs {height * step} bytes, and has {len(message.data)}")
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}u{value_bytes}")
    strides = (step, channel_count * value_bytes, value_bytes)
    strided_pixels: np.ndarray = np.ndarray(
        (height, width, channel_count), dtype, message.data, strides=strides
    )
    pixels = to_uint8(np.ascontiguousarray(strided_pixels, f"u{value_bytes}"))
    try:
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
    except cv2.error as error:
        raise InputError(f"{description} has a size that this encoding does not allow") from error


def to_image_message(rgb: np.ndarray, header: Header) -> Image:
    height, width = rgb.shape[:2]
    message = Image(header=header, height=height, width=width, encoding="rgb8", step=3 * width)
    message.data.frombytes(rgb.tobytes())  # assigning an array takes a thousand times as long
    return message

import subprocess
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sensor_msgs.msg import Image

from ce_core.errors import InputError
from ce_ros import images
from ce_ros.images import to_rgb
from ros_harness import JAZZY_PREFIX, get_environment

RGB = cv2.GaussianBlur(
    np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype="u1"), (5, 5), 1
)


def make_image_message(pixels, encoding, padding=0):
    rows = np.pad(
        np.ascontiguousarray(pixels).reshape(len(pixels), -1).view("u1"), ((0, 0), (0, padding))
    )
    height, width = pixels.shape[:2]
    image = Image(height=height, width=width, encoding=encoding, step=rows.shape[1])
    image.is_bigendian = int(pixels.dtype.byteorder == ">")
    image.data.frombytes(rows.tobytes())
    return image


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", ["rgb8", "bgr8", "rgba8", "bgra8"])
def test_colour_orders_and_padded_rows_decode_to_the_same_image(encoding, padding):
    planes = dict(zip("rgb", RGB.transpose(2, 0, 1), strict=True)) | {"a": RGB[..., 0] * 0}
    pixels = np.dstack([planes[letter] for letter in encoding[:-1]])
    assert np.array_equal(to_rgb(make_image_message(pixels, encoding, padding)), RGB)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("bits", [12, 16])
def test_mono16_equals_mono8_in_either_byte_order(byte_order, bits):
    grey = RGB[..., 0]
    pixels_16_bit = (grey.astype("u2") << (bits - 8)).astype(f"{byte_order}u2")
    assert np.array_equal(
        to_rgb(make_image_message(pixels_16_bit, "mono16", 3)),
        to_rgb(make_image_message(grey, "mono8")),
    )


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_decode_to_the_expected_colour(pattern):
    colour = dict(zip("rgb", (200, 120, 40), strict=True))
    mosaic = np.tile(np.array([colour[c] for c in pattern], "u1").reshape(2, 2), (8, 8))
    assert to_rgb(make_image_message(mosaic, f"bayer_{pattern}8"))[8, 8].tolist() == [200, 120, 40]


@pytest.mark.parametrize(
    ("encoding", "pair"), [("yuv422", [90, 81, 240, 81]), ("yuv422_yuy2", [81, 90, 81, 240])]
)
def test_both_yuv_layouts_decode_to_red(encoding, pair):
    pixels = np.tile(np.array(pair, "u1").reshape(2, 2), (4, 2, 1))
    assert to_rgb(make_image_message(pixels, encoding))[0, 0] == pytest.approx([255, 0, 0], abs=2)


def test_unsupported_encodings_and_truncated_buffers_are_rejected():
    with pytest.raises(InputError, match="'32FC1'"):
        to_rgb(make_image_message(RGB, "32FC1"))
    truncated = make_image_message(RGB, "rgb8")
    truncated.data.pop()
    with pytest.raises(InputError, match="needs 2304 bytes, and has 2303"):
        to_rgb(truncated)
    truncated.step = 10
    with pytest.raises(InputError, match="rows of 10 bytes"):
        to_rgb(truncated)


def test_frame_over_the_byte_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 2000)
    with pytest.raises(InputError, match="over the limit of 2,000 bytes"):
        to_rgb(make_image_message(RGB, "rgb8"))


@pytest.mark.parametrize("encoding", ["rgb8", "bgra16", "mono16", "bayer_rggb8", "yuv422"])
@given(*[st.integers(0, 9) | st.just(2**32 - 1)] * 2, st.integers(0, 90), st.integers(0, 255))
def test_any_header_decodes_to_its_size_or_raises_input_error(
    encoding, height, width, step, byte_order
):
    frame = Image(height=height, width=width, encoding=encoding, step=step, is_bigendian=byte_order)
    frame.data.frombytes(RGB.tobytes()[:400])
    with suppress(InputError):
        assert to_rgb(frame).shape == (height, width, 3)


CV_BRIDGE_COMPARISON_SCRIPT = """
import numpy as np
from cv_bridge import CvBridge
from sensor_msgs.msg import Image
from ce_ros.images import to_rgb

print(np.__version__[0])
for encoding in "rgb8 bgr8 mono8 bayer_rggb8 bayer_bggr8 bayer_gbrg8".split():
    step = 32 * (3 if len(encoding) == 4 else 1)
    image = Image(height=24, width=32, step=step, encoding=encoding)
    image.data.frombytes(np.random.default_rng(0).bytes(24 * step))
    print(np.array_equal(to_rgb(image), CvBridge().imgmsg_to_cv2(image, "rgb8")))
"""


def test_decoding_matches_cv_bridge_under_numpy_1():
    command = [JAZZY_PREFIX / "bin" / "python", "-c", CV_BRIDGE_COMPARISON_SCRIPT]
    lines = subprocess.check_output(command, env=get_environment(JAZZY_PREFIX))
    assert lines.split() == [b"1"] + [b"True"] * 6

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ce_core.errors import InputError
from ce_core.images import (
    decode_image,
    encode_image,
    list_images,
    read_image,
    read_image_size,
    to_uint8,
)
from samples import make_png_header

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize("name", ["飞机.png", "самолёт.TIF", "a.bmp"])
def test_lossless_files_read_back_exactly(tmp_path: Path, name: str) -> None:
    Image.fromarray(RGB).save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert np.array_equal(pixels, RGB)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA"])
def test_other_colour_modes_become_rgb(tmp_path: Path, mode: str) -> None:
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("factor", [257, 16])
def test_16_bit_files_decode_to_the_8_bit_image(suffix: str, factor: int) -> None:
    def encode_and_decode(array: np.ndarray) -> np.ndarray:
        return decode_image(cv2.imencode(suffix, array.astype(np.uint16) * factor)[1].tobytes(), "")

    assert np.array_equal(encode_and_decode(GREY), np.dstack([GREY] * 3))
    assert np.array_equal(encode_and_decode(RGB[..., ::-1]), RGB)
    assert np.array_equal(encode_and_decode(np.dstack([RGB[..., ::-1], GREY])), RGB)


@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257])
@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4"])
def test_every_bit_depth_maps_to_the_full_8_bit_range(factor: int, dtype: str) -> None:
    assert np.array_equal(to_uint8((GREY.astype(int) * factor).astype(dtype)), GREY)


@pytest.mark.parametrize("factor", [256, 257])
def test_dark_16_bit_image_is_not_brightened(factor: int) -> None:
    assert np.array_equal(to_uint8((GREY // 8).astype(np.uint16) * factor), GREY // 8)


def test_floats_up_to_1_are_scaled_to_255() -> None:
    assert to_uint8(np.array([0, 0.2, 1, np.nan])).tolist() == [0, 51, 255, 0]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_exif_orientation_is_applied_once(tmp_path: Path, suffix: str, orientation: int) -> None:
    untagged_path, tagged_path = tmp_path / f"plain{suffix}", tmp_path / f"turned{suffix}"
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(untagged_path)
    Image.fromarray(RGB).save(tagged_path, exif=exif)
    reference = Image.fromarray(read_image(untagged_path))
    reference.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(reference)
    assert np.array_equal(read_image(tagged_path), np.asarray(upright))
    assert read_image_size(tagged_path) == upright.size


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_image_is_rejected(suffix: str) -> None:
    data = encode_image(RGB, suffix)
    for length in (0, 10, 30, len(data) * 3 // 4):
        with pytest.raises(InputError, match=r"^/camera: "):
            decode_image(data[:length], "/camera")


def test_non_image_and_missing_files_are_rejected(tmp_path: Path) -> None:
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"page\.jpg: not a readable"):
        read_image(tmp_path / "page.jpg")
    with pytest.raises(InputError, match=r"missing\.jpg: No such file"):
        read_image_size(tmp_path / "missing.jpg")


def test_pixel_limit_is_checked_from_the_header(tmp_path: Path) -> None:
    (tmp_path / "scene.png").write_bytes(make_png_header(20_000, 20_000))
    assert read_image_size(tmp_path / "scene.png") == (20_000, 20_000)
    with pytest.raises(InputError, match="60000x60000 is over the limit of 400,000,000"):
        decode_image(make_png_header(60_000, 60_000), "huge")


def test_encoding_keeps_the_channel_order() -> None:
    assert np.array_equal(decode_image(encode_image(RGB, ".png"), "a"), RGB)
    orange = np.full((16, 16, 3), (250, 120, 10), np.uint8)
    assert np.allclose(decode_image(encode_image(orange, ".jpg"), "a"), orange, atol=3)
    with pytest.raises(InputError, match=r"use \.jpg or \.png"):
        encode_image(RGB, ".gif")


def test_listing_skips_hidden_files_and_handles_a_symlink_cycle(tmp_path: Path) -> None:
    for name in ["b.JPG", "a/c.png", "._b.JPG", ".cache/d.jpg", "__MACOSX/e.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]

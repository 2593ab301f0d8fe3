"""Image decoding and encoding. Arrays are (H, W, 3) RGB uint8, with EXIF orientation applied."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from ce_core.errors import InputError

MAX_PIXELS = 400_000_000
MAX_SIDE = 1_000_000
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_ORIENTATION_TAG = 274
_PNG_BIT_DEPTH_OFFSET = 24

# Pillow's pixel limit is too low for satellite scenes. `_open_image` enforces MAX_PIXELS instead.
Image.MAX_IMAGE_PIXELS = None
# Pillow's warnings about corrupt files do not name the file.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class ImageHeader(NamedTuple):
    """The image size after EXIF orientation is applied, and that orientation (1 to 8)."""

    width: int
    height: int
    orientation: int


def read_image(path: Path) -> np.ndarray:
    with _open_file(path) as stream:
        return _decode_stream(stream, str(path))


def decode_image(data: bytes, source_name: str, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """`source_name` identifies `data` in error messages."""
    return _decode_stream(io.BytesIO(data), source_name, max_pixels)


def check_image_size(
    width: int, height: int, source_name: str, max_pixels: int = MAX_PIXELS
) -> None:
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        limit = f"{max_pixels:,} pixels, or {MAX_SIDE:,} on a side"
        raise InputError(f"{source_name}: {width}x{height} is over the limit of {limit}")


def read_header(path: Path) -> ImageHeader:
    with _open_file(path) as stream, _open_image(stream, str(path)) as image:
        return _parse_header(image)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height that `read_image` would produce, without decoding."""
    return read_header(path)[:2]


def encode_image(rgb: np.ndarray, suffix: str) -> bytes:
    jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, 92]
    options = {".jpg": jpeg_options, ".jpeg": jpeg_options, ".png": []}.get(suffix.lower())
    if options is None:
        raise InputError(f"cannot write a '{suffix}' image: use .jpg or .png")
    succeeded, data = cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)
    if not succeeded:
        raise InputError(f"cannot write a {rgb.shape[1]}x{rgb.shape[0]} image as {suffix}")
    return data.tobytes()


def to_uint8(array: np.ndarray) -> np.ndarray:
    """Convert to uint8, keeping the top 8 bits of the bit depth in use (8, 10, 12, 14 or 16).

    Float arrays with a maximum of at most 1 are scaled by 255. Others are treated as integers.
    """
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "f":
        array = np.nan_to_num(array, posinf=0)
        if array.max(initial=0) <= 1:
            return (array.clip(0, 1) * 255).round().astype(np.uint8)
    if array.dtype != np.uint16:
        array = array.astype(np.float32).clip(0, 65535).astype(np.uint16)
    max_value = int(array.max(initial=0))
    bit_depth = next(bits for bits in (8, 10, 12, 14, 16) if max_value < 1 << bits)
    if 8 < bit_depth < 16:
        # A dark 8-bit image that was widened to 16 bits must not be mistaken for 14-bit data.
        low_bytes = array & 255
        if not low_bytes.any() or np.array_equal(low_bytes, array >> 8):
            bit_depth = 16
    return (array >> (bit_depth - 8)).astype(np.uint8)


def list_images(directory: Path) -> list[Path]:
    return [path for path in list_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def sample_images(directory: Path, max_count: int) -> list[Path]:
    """Return up to `max_count` image paths, evenly spaced over the sorted listing."""
    if not (paths := list_images(directory)):
        raise InputError(f"{directory}: contains no images")
    return [
        paths[index]
        for index in np.linspace(0, len(paths) - 1, min(max_count, len(paths))).astype(int)
    ]


def list_files(directory: Path) -> list[Path]:
    """List files recursively and sorted, excluding hidden files and `__MACOSX` directories."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}") from error

    paths: list[Path] = []
    visited: set[str] = set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=raise_input_error, followlinks=True
    ):
        # Data sets are often assembled from symlinks, which can form a cycle.
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name != "__MACOSX"
        )
        paths += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(paths)


def _open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


@contextmanager
def _open_image(
    stream: BinaryIO, source_name: str, max_pixels: int = MAX_PIXELS
) -> Iterator[Image.Image]:
    try:
        with Image.open(stream, formats=_FORMATS) as image:
            check_image_size(image.width, image.height, source_name, max_pixels)
            yield image
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{source_name}: is too large for this machine's memory") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{source_name}: not a readable JPEG, PNG, TIFF, BMP or WebP image"
        ) from error
    except Exception as error:  # Pillow can raise any exception type on corrupt tags.
        cause = " ".join(str(error).split())
        raise InputError(f"{source_name}: the image is corrupt or truncated ({cause})") from error


def _parse_header(image: Image.Image) -> ImageHeader:
    width, height = image.size
    orientation = None
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Whether `size` reflects the orientation depends on Pillow's version. The tags never do.
        width = image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
        height = image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        orientation = image.tag_v2.get(_ORIENTATION_TAG)
    elif "exif" in image.info:  # Otherwise Pillow decodes an entire PNG to look for the tag.
        orientation = image.getexif().get(_ORIENTATION_TAG)
    if not isinstance(orientation, int) or not 1 <= orientation <= 8:
        orientation = 1
    if orientation >= 5:
        width, height = height, width
    return ImageHeader(width, height, orientation)


def _decode_stream(stream: BinaryIO, source_name: str, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    with _open_image(stream, source_name, max_pixels) as image:
        # Pillow and OpenCV both apply a TIFF's orientation themselves.
        orientation = 1 if image.format == "TIFF" else _parse_header(image).orientation
        # Always decode with Pillow first, because OpenCV silently pads a truncated image with grey.
        image.load()
        if image.mode in ("RGB", "RGBA", "RGBX") and _is_16_bit(image, stream):
            pixels = _decode_16_bit_colour(stream)
        elif image.mode[0] in "IF":
            pixels = cv2.cvtColor(to_uint8(np.asarray(image)), cv2.COLOR_GRAY2RGB)
        else:
            image.info.pop("transparency", None)
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _is_16_bit(image: Image.Image, stream: BinaryIO) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    stream.seek(_PNG_BIT_DEPTH_OFFSET)
    return image.format == "PNG" and stream.read(1) == bytes([16])


def _decode_16_bit_colour(stream: BinaryIO) -> np.ndarray:
    """Decode with OpenCV: Pillow keeps only the high bytes, which makes 12-bit colour black."""
    stream.seek(0)
    bgr = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None or bgr.ndim != 3:
        raise ValueError("cannot decode the 16-bit colour data")
    return to_uint8(bgr[..., 2::-1])

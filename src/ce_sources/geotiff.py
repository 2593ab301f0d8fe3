"""Reading a GeoTIFF window by window, and converting its pixels to geographic coordinates."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pyproj import Geod, Transformer
from pyproj.exceptions import ProjError

from ce_core.errors import InputError, format_error

MAX_PIXELS = 10**11
_SAMPLE_WINDOWS_PER_AXIS, _SAMPLE_SIDE_PIXELS = 6, 256
_CLIP_PERCENTILES = (0.1, 99.9)  # wide enough that a white aircraft does not saturate


class GeoTiff:
    """An open, georeferenced raster. `open_geotiff` creates it."""

    def __init__(self, path: Path, raster: Any) -> None:
        if not _has_georeference(raster):
            raise InputError(f"{path}: is not georeferenced, which GeoJSON output requires")
        self.width: int = raster.width
        self.height: int = raster.height
        if self.width * self.height > MAX_PIXELS:
            raise InputError(
                f"{path}: {self.width}x{self.height} is over the limit of {MAX_PIXELS:,} pixels"
            )
        self._path, self._raster = path, raster
        self._to_wgs84 = Transformer.from_crs(raster.crs.to_wkt(), "EPSG:4326", always_xy=True)

    def convert_to_degrees(self, pixels: np.ndarray) -> np.ndarray:
        """(..., 2) longitude and latitude from (..., 2) pixel coordinates x, y."""
        affine = np.reshape(self._raster.transform, (3, 3))[:2]
        x, y = np.moveaxis(pixels @ affine[:, :2].T + affine[:, 2], -1, 0)
        return np.stack(self._to_wgs84.transform(x, y), -1)

    def measure_axis_gsds(self) -> np.ndarray:
        """The ground sample distance along x and y at the centre, in metres per pixel.

        It is measured on the ellipsoid, because the coordinate system's units may be feet,
        degrees, or metres that the projection distorts.
        """
        centre = np.array([self.width, self.height]) / 2
        points = self.convert_to_degrees(np.array([(0, 0), (1, 0), (0, 0), (0, 1)]) + centre)
        starts, ends = points[::2].T.tolist(), points[1::2].T.tolist()
        gsds = np.array(Geod(ellps="WGS84").inv(*starts, *ends)[2])
        if not (np.isfinite(gsds) & (gsds > 0)).all():
            raise InputError(f"{self._path}: its coordinates lie outside its coordinate system")
        return gsds

    def read_window(
        self, origin: np.ndarray, size: np.ndarray, output_size: np.ndarray, fill_value: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Resample the window at `origin` with `size` to `output_size`, all (x, y) in pixels.

        Returns an (H, W, 3) uint8 RGB image and an (H, W) mask of the no-data pixels, which the
        image fills with `fill_value`.
        """
        from rasterio.enums import Resampling
        from rasterio.windows import Window

        low, high = self._stretch_limits
        values = self._raster.read(
            self._bands,
            window=Window(*origin, *size),
            out_shape=(len(self._bands), int(output_size[1]), int(output_size[0])),
            resampling=Resampling.bilinear,
            masked=True,
        )
        is_nodata = np.ma.getmaskarray(values).all(0) | ~np.isfinite(values.data).all(0)
        if is_nodata.all():
            return np.full((*is_nodata.shape, 3), fill_value, np.uint8), is_nodata
        levels = (np.nan_to_num(values.data).astype(np.float32) - low) * (255 / (high - low))
        pixels = np.where(is_nodata, fill_value, levels.clip(0, 255)).round().astype(np.uint8)
        channels = np.broadcast_to(pixels, (3, *is_nodata.shape))
        return np.ascontiguousarray(channels.transpose(1, 2, 0)), is_nodata

    @cached_property
    def _bands(self) -> list[int]:
        return _select_rgb_bands(self._raster)

    @cached_property
    def _stretch_limits(self) -> tuple[np.ndarray, np.ndarray]:
        return _compute_stretch_limits(self._raster, self._bands)


@contextmanager
def open_geotiff(path: Path) -> Iterator[GeoTiff]:
    with _open_raster(path) as raster:
        yield GeoTiff(path, raster)


def is_georeferenced(path: Path) -> bool:
    """Also False if rasterio is not installed; the TIFF is then read as an ordinary image."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    try:
        with _open_raster(path) as raster:
            return _has_georeference(raster)
    except InputError:
        return False


def _has_georeference(raster: Any) -> bool:
    crs = raster.crs
    return bool(
        crs and (crs.is_projected or crs.is_geographic) and not raster.transform.is_identity
    )


def _select_rgb_bands(raster: Any) -> list[int]:
    """The bands named red, green and blue; otherwise the first three, or only the first."""
    colour_names = [interpretation.name for interpretation in raster.colorinterp]
    if "palette" in colour_names:
        raise InputError(
            f"{raster.name}: has a colour table; `gdal_translate -expand rgb` converts it to RGB"
        )
    for names in (colour_names, [(text or "").lower() for text in raster.descriptions]):
        if {"red", "green", "blue"} <= set(names):
            return [1 + names.index(colour) for colour in ("red", "green", "blue")]
    return [1, 2, 3] if raster.count >= 3 else [1]


def _compute_stretch_limits(raster: Any, bands: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The values of each band that map to 0 and 255. They apply to the whole raster, because a
    contrast stretch per window would amplify the noise in uniform areas such as water."""
    from rasterio.windows import Window

    limits = np.tile(np.array([0, 255], np.float32), (len(bands), 1))
    if raster.dtypes[0] != "uint8":
        tops, lefts = (
            np.unique(
                np.linspace(
                    0, max(side - _SAMPLE_SIDE_PIXELS, 0), _SAMPLE_WINDOWS_PER_AXIS, dtype=int
                )
            )
            for side in raster.shape
        )
        windows = (
            Window(x, y, _SAMPLE_SIDE_PIXELS, _SAMPLE_SIDE_PIXELS) for y in tops for x in lefts
        )
        samples = [
            raster.read(bands, window=window, masked=True).reshape(len(bands), -1)
            for window in windows
        ]
        if not any(sample.filled(0).any() for sample in samples):  # all windows missed the data
            shape = (
                len(bands),
                *(
                    min(side, _SAMPLE_WINDOWS_PER_AXIS * _SAMPLE_SIDE_PIXELS)
                    for side in raster.shape
                ),
            )
            samples = [raster.read(bands, out_shape=shape, masked=True).reshape(len(bands), -1)]
        for index, band in enumerate(np.ma.masked_invalid(np.ma.concatenate(samples, 1))):
            # Zeros are excluded, because a zero border is often not declared as no-data.
            if (values := band.compressed()).any():
                limits[index] = np.percentile(values[values != 0], _CLIP_PERCENTILES)
    low, high = limits.T[..., None, None]
    return low, np.where(high > low, high, low + 1)


@contextmanager
def _open_raster(path: Path) -> Iterator[Any]:
    try:
        import rasterio
    except ImportError as error:
        raise InputError(f"{path}: a GeoTIFF needs rasterio: pip install rasterio") from error
    try:
        with warnings.catch_warnings(), _ensure_utf8_path(path) as utf8_path:
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            # Only the GTiff driver: another format, such as VRT, could make GDAL open URLs.
            with (
                rasterio.Env(GDAL_CACHEMAX=256),
                rasterio.open(utf8_path, driver="GTiff") as raster,
            ):
                yield raster
    except (rasterio.errors.RasterioError, ProjError) as error:
        cause = format_error(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise InputError(f"{path}: not a readable GeoTIFF: {cause}") from error


@contextmanager
def _ensure_utf8_path(path: Path) -> Iterator[Path]:
    """GDAL accepts only UTF-8 paths, and archives made on Windows often use other encodings."""
    if str(path).encode(errors="replace") == os.fsencode(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        (link := Path(temporary_directory, "scene.tif")).symlink_to(path.absolute())
        yield link

import json

import numpy as np
import pytest
import rasterio
from pyproj import Transformer
from rasterio.enums import ColorInterp
from rasterio.transform import Affine

from builders import run_ce, save_image
from ce_core.errors import InputError
from ce_core.geometry.boxes import compute_centres, compute_iou
from ce_detector import raster_detection
from ce_sim.airport import generate_airport
from ce_sources import geotiff

UTM, CORNER = "EPSG:32632", (500_000, 5_200_000)


def write_geotiff(path, image, transform, crs=UTM, colours=None, **options):
    height, width, band_count = image.shape
    shape = {"height": height, "width": width, "count": band_count, "dtype": image.dtype}
    with rasterio.open(
        path, "w", "GTiff", crs=crs, transform=transform, **shape, **options
    ) as raster:
        if colours:
            raster.colorinterp = [ColorInterp[name] for name in colours]
        raster.write(image.transpose(2, 0, 1))
    return path


def make_north_up_transform(gsd):
    return Affine(gsd, 0, CORNER[0], 0, -gsd, CORNER[1])


def assert_all_objects_detected(scene, airport, stretch=(1, 1)):
    overlaps = compute_iou(scene.detections.boxes[:, None], airport.boxes * np.tile(stretch, 2))
    assert sorted(overlaps.argmax(1)) == list(range(len(airport.boxes)))
    assert overlaps.max(1).min() > 0.6


def test_16_bit_raster_gives_polygons_in_degrees(tmp_path):
    airport = generate_airport(2_000_003, 1600, aircraft=8, gsd=0.2)
    scene = write_geotiff(
        tmp_path / "scene.tif",
        airport.image.astype(np.uint16) * 6 + 300,
        make_north_up_transform(0.2),
    )
    run_ce("detect", scene, "--out", tmp_path / "objects.geojson")
    features = json.loads((tmp_path / "objects.geojson").read_text())["features"]
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in features])
    to_utm = Transformer.from_crs("EPSG:4326", UTM, always_xy=True)
    positions = np.column_stack(to_utm.transform(*rings[:, :4].mean(1).T))
    distances = np.linalg.norm(
        positions[:, None] - (compute_centres(airport.boxes) * (0.2, -0.2) + CORNER), axis=2
    )
    assert sorted(distances.argmin(1)) == list(range(8))
    assert distances.min(1).max() < 3
    (ax, ay), (bx, by) = np.diff(rings[0, :3], axis=0)
    assert ax * by > ay * bx  # anticlockwise, as RFC 7946 requires


def test_tiling_neither_loses_nor_duplicates_objects(detector, tmp_path, monkeypatch):
    airport = generate_airport(2_000_004, 1200, aircraft=30)
    monkeypatch.setattr(raster_detection, "TILE_CORE_SIZE", 256)
    path = write_geotiff(tmp_path / "scene.tif", airport.image, make_north_up_transform(0.5))
    assert_all_objects_detected(
        raster_detection.detect_geotiff(detector, path, 0.25, use_detector_scale=False), airport
    )


def test_geographic_crs_with_reordered_bands_and_nodata(detector, airport, tmp_path):
    stretched = np.dstack([airport.image[..., ::-1], airport.image[..., :1]]).repeat(2, 1)
    bands = np.pad(
        stretched.astype(np.float32) / 900, ((0, 300), (0, 0), (0, 0)), constant_values=np.nan
    )
    transform = Affine(0.5 / 111_400, 0, 10, 0, -0.5 / 111_400, 60)
    colours = "blue", "green", "red", "undefined"
    path = write_geotiff(
        tmp_path / "scene.tif", bands, transform, "EPSG:4326", colours, nodata=np.nan
    )
    assert_all_objects_detected(
        raster_detection.detect_geotiff(detector, path, 0.25, use_detector_scale=False),
        airport,
        (2, 1),
    )


def test_small_valid_area_in_large_empty_raster_is_contrast_stretched(detector, airport, tmp_path):
    canvas = np.zeros((700, 9000, 3), np.uint16)
    canvas[:640, 600:1240] = airport.image * np.uint16(11)
    path = write_geotiff(tmp_path / "scene.tif", canvas, make_north_up_transform(0.5), nodata=0)
    assert (
        len(
            raster_detection.detect_geotiff(
                detector, path, 0.25, use_detector_scale=False
            ).detections
        )
        == 8
    )


def test_local_coordinate_system_is_not_georeferenced(airport, tmp_path):
    path = write_geotiff(
        tmp_path / "a.tif",
        airport.image,
        make_north_up_transform(1),
        'LOCAL_CS["a",UNIT["metre",1]]',
    )
    assert not geotiff.is_georeferenced(path)


def test_too_coarse_raster_is_rejected(detector, airport, tmp_path):
    path = write_geotiff(tmp_path / "scene.tif", airport.image, make_north_up_transform(10))
    with pytest.raises(InputError, match=r"gsd=10\.0 m per pixel is too coarse"):
        raster_detection.detect_geotiff(detector, path, 0.25, use_detector_scale=False)


def test_geojson_output_requires_georeference(airport, tmp_path):
    image = save_image(tmp_path / "plain.png", airport.image)
    result = run_ce("detect", image, "--out", tmp_path / "objects.geojson", expected_status=1)
    assert "plain.png: not a readable GeoTIFF" in result.stderr
    assert not (tmp_path / "objects.geojson").exists()

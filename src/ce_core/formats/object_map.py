"""The fused object map and its GeoJSON (RFC 7946) serialisation."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.errors import InputError
from ce_core.files import check_file_size, write_atomically
from ce_core.geometry.geodesy import to_degrees

OBJECTS_FILE_NAME, PATHS_FILE_NAME = "objects.geojson", "paths.geojson"
FORMAT_VERSION = 1
MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class MapObject:
    """An object on the map. Units are metres and seconds, and pairs are (east, north)."""

    id: int
    class_name: str
    score: float
    position: tuple[float, float]
    size: tuple[float, float]
    velocity: tuple[float, float]
    error: float
    """The position's standard deviation, assuming the configured pose errors."""
    detection_count: int
    views: tuple[str, ...]
    last_seen_seconds: float
    """The time of the most recent detection."""


@dataclass(frozen=True, eq=False)
class ObjectMap:
    origin: tuple[float, ...]
    """Latitude and longitude; empty if no drone has a geographic position."""
    objects: tuple[MapObject, ...]
    paths: Mapping[str, np.ndarray]
    """Each view's (N, 3) flight path: east, north and height above the ground."""

    def save(self, output_directory: Path) -> None:
        """Write both files. Without an origin, features have local coordinates and null
        geometry."""
        objects = []
        for map_object in self.objects:
            properties = {"class": map_object.class_name, "score": round(map_object.score, 3)}
            for key in ("position", "size", "velocity", "error"):
                properties[key] = np.round(getattr(map_object, key), 2).tolist()
            properties |= {
                "sightings": map_object.detection_count,
                "views": map_object.views,
                "seen": map_object.last_seen_seconds,
            }
            point = self._create_geometry("Point", np.array(map_object.position))
            objects.append(
                create_feature(point, {"id": map_object.id} | properties) | {"id": map_object.id}
            )
        paths = [
            create_feature(
                self._create_geometry("LineString", np.vstack([path, path[-1:]])[:, :2]),
                {"view": view, "path": path.round(1).tolist()},
            )
            for view, path in self.paths.items()
        ]
        for name, features in ((OBJECTS_FILE_NAME, objects), (PATHS_FILE_NAME, paths)):
            write_atomically(
                output_directory / name, encode_feature_collection(features, origin=self.origin)
            )

    @classmethod
    def load(cls, objects_path: Path) -> ObjectMap:
        """Load the objects, and the flight paths if their file is in the same directory."""
        try:
            document, paths_file = _read_json(objects_path), objects_path.with_name(PATHS_FILE_NAME)
            if document["format_version"] > FORMAT_VERSION:
                raise InputError(f"{objects_path}: needs a newer cloud_edge")
            paths = _read_json(paths_file)["features"] if paths_file.exists() else []
            return cls(
                _parse_origin(document["origin"]),
                tuple(_parse_map_object(feature["properties"]) for feature in document["features"]),
                dict(_parse_flight_path(feature["properties"]) for feature in paths),
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"{objects_path}: not a map that cloud_edge wrote") from error

    def _create_geometry(self, geometry_type: str, points: np.ndarray) -> dict[str, Any] | None:
        if not self.origin:
            return None
        degrees = to_degrees(self.origin, points)[:, ::-1].reshape(points.shape)
        return {"type": geometry_type, "coordinates": degrees.round(8).tolist()}


def create_feature(geometry: dict[str, Any] | None, properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def encode_feature_collection(features: Iterable[dict[str, Any]], **members: Any) -> bytes:
    """Encode one feature per line, so that two files can be compared with diff."""
    header = json.dumps({"type": "FeatureCollection", "format_version": FORMAT_VERSION, **members})
    lines = ",\n".join(map(json.dumps, features))
    return f'{header[:-1]}, "features": [\n{lines}\n]}}\n'.encode()


def _read_json(path: Path) -> Any:
    check_file_size(path, MAX_BYTES)
    return json.loads(path.read_bytes())


def _parse_origin(coordinates: list[float]) -> tuple[float, ...]:
    origin = tuple(map(float, coordinates))
    if len(origin) == 1 or not np.isfinite(origin).all():
        raise ValueError(f"origin={origin} is not a latitude and a longitude")
    return origin


def _parse_flight_path(properties: dict[str, Any]) -> tuple[str, np.ndarray]:
    return str(properties["view"]), np.array(properties["path"], float).reshape(-1, 3)


def _parse_map_object(properties: dict[str, Any]) -> MapObject:
    pairs = (properties[key] for key in ("position", "size", "velocity"))
    position, size, velocity = ((float(east), float(north)) for east, north in pairs)
    return MapObject(
        id=int(properties["id"]),
        class_name=str(properties["class"]),
        score=float(properties["score"]),
        position=position,
        size=size,
        velocity=velocity,
        error=float(properties["error"]),
        detection_count=int(properties["sightings"]),
        views=tuple(properties["views"]),
        last_seen_seconds=properties["seen"],
    )

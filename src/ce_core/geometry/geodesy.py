"""Conversion between WGS 84 latitude and longitude, and metres east and north of an origin."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ce_core.geometry.viewpoint import Viewpoint


@cache
def _get_ellipsoid() -> Any:
    from pyproj import Geod  # Deferred: saves 12 MB in a fleet without geographic positions.

    return Geod(ellps="WGS84")


def to_degrees(origin: Sequence[float], points: np.ndarray) -> np.ndarray:
    """Convert (N, 2) metres east and north to (N, 2) latitude and longitude."""
    east, north = np.asarray(points, float).reshape(-1, 2).T
    start_coordinates = [origin[1]] * len(east), [origin[0]] * len(east)
    bearings, distances = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    longitudes, latitudes, _ = _get_ellipsoid().fwd(
        *start_coordinates, bearings.tolist(), distances.tolist()
    )
    return np.column_stack([latitudes, longitudes])


def to_metres(origin: Sequence[float], degrees: np.ndarray) -> np.ndarray:
    """Convert (N, 2) latitude and longitude to (N, 2) metres east and north."""
    latitudes, longitudes = np.asarray(degrees, float).reshape(-1, 2).T.tolist()
    start_coordinates = [origin[1]] * len(latitudes), [origin[0]] * len(latitudes)
    bearings, _, distances = _get_ellipsoid().inv(*start_coordinates, longitudes, latitudes)
    angles = np.radians(bearings)
    return np.column_stack([np.sin(angles), np.cos(angles)]) * np.reshape(distances, (-1, 1))


def rebase_viewpoint(viewpoint: Viewpoint, origin: tuple[float, ...]) -> Viewpoint:
    """Express `viewpoint` relative to `origin`. If either origin is unknown, assume they are
    equal."""
    if not viewpoint.origin or not origin or viewpoint.origin == origin:
        return viewpoint
    east_segment = viewpoint.position[:2] + np.array([(0, 0), (1, 0)])
    start, end = to_metres(origin, to_degrees(viewpoint.origin, east_segment))
    # Meridians converge, so the east axes of the two origins differ by a yaw angle.
    yaw_correction = Rotation.from_rotvec([0, 0, np.arctan2(*(end - start)[::-1])]).as_matrix()
    position = np.array([*start, viewpoint.position[2]])
    return replace(
        viewpoint, position=position, rotation=yaw_correction @ viewpoint.rotation, origin=origin
    )

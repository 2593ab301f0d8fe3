"""Assigns frames to locations by pose or appearance, so that validation uses unseen ground."""

import itertools
import zlib
from collections import OrderedDict
from typing import NamedTuple

import cv2
import numpy as np

from ce_core.geometry.viewpoint import Viewpoint

_THUMBNAIL_SIZE = 48
_TEMPLATE_MARGIN = 14  # Shifts of up to 14/48 of the frame between two frames are tracked.
_SAME_CELL_CORRELATION = 0.9  # correlation of two thumbnails
_OVERLAP_CORRELATION = 0.8
_LOCATION_LENGTH_FRAMES = 3.0  # In frame widths. With longer locations, fewer frames span two.
_MAX_CELLS = 1024
_CELLS_PER_LOCATION_SIDE = 16


class Location(NamedTuple):
    cell_id: int
    """Shared by frames that show the same image, as when a camera hovers or a bag loops."""
    location_id: int
    """Shared by a sequence of overlapping frames."""


def compute_ground_location(viewpoint: Viewpoint) -> Location:
    """A moving camera's location: a square of ground about as wide as a frame, independent of
    the time and the direction of the flight."""
    level = round(np.log2(viewpoint.ground_span_metres))
    centre = np.median(viewpoint.ground_points, 0) / 2.0**level
    cell_id, location_id = (
        zlib.crc32(str([level, *np.floor(centre * cell_count).astype(int).tolist()]).encode())
        for cell_count in (_CELLS_PER_LOCATION_SIDE, 1)
    )
    return Location(cell_id, location_id)


class LocationIndex:
    """Locates the frames of a camera without a pose, by comparing their thumbnails."""

    def __init__(self) -> None:
        self._locations: OrderedDict[int, Location] = OrderedDict()
        self._descriptors = np.zeros((_MAX_CELLS, (_THUMBNAIL_SIZE // 3) ** 2), np.float32)
        self._cell_ids, self._location_ids = itertools.count(), itertools.count()
        self._previous_cell: tuple[np.ndarray, int] | None = None
        self._distance_travelled = 0.0

    def locate_image(self, image: np.ndarray) -> Location:
        subsampled = cv2.resize(image, (4 * _THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_NEAREST)
        grey = cv2.cvtColor(subsampled, cv2.COLOR_RGB2GRAY).astype(np.float32)
        thumbnail = cv2.resize(grey, (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        descriptor = cv2.resize(
            thumbnail, (_THUMBNAIL_SIZE // 3,) * 2, interpolation=cv2.INTER_AREA
        ).ravel()
        descriptor = descriptor - descriptor.mean()
        descriptor = descriptor / (np.linalg.norm(descriptor) + 1e-6)

        correlations = np.einsum("sd,d->s", self._descriptors, descriptor)
        index = int(correlations.argmax())
        if correlations[index] < _SAME_CELL_CORRELATION:
            is_full = len(self._locations) == _MAX_CELLS
            index = self._locations.popitem(last=False)[0] if is_full else len(self._locations)
            self._locations[index] = Location(
                next(self._cell_ids), self._assign_location_id(thumbnail)
            )
            self._descriptors[index] = descriptor
            self._previous_cell = thumbnail, self._locations[index].location_id
        self._locations.move_to_end(index)
        return self._locations[index]

    def _assign_location_id(self, thumbnail: np.ndarray) -> int:
        """The previous new cell's location id if `thumbnail` overlaps that cell, else a new id."""
        if self._previous_cell is not None:
            centre = thumbnail[
                _TEMPLATE_MARGIN:-_TEMPLATE_MARGIN, _TEMPLATE_MARGIN:-_TEMPLATE_MARGIN
            ]
            correlations = cv2.matchTemplate(self._previous_cell[0], centre, cv2.TM_CCOEFF_NORMED)
            _, correlation, _, (x, y) = cv2.minMaxLoc(correlations)
            self._distance_travelled += (
                float(np.hypot(x - _TEMPLATE_MARGIN, y - _TEMPLATE_MARGIN)) / _THUMBNAIL_SIZE
            )
            if (
                correlation >= _OVERLAP_CORRELATION
                and self._distance_travelled < _LOCATION_LENGTH_FRAMES
            ):
                return self._previous_cell[1]
        self._distance_travelled = 0.0
        return next(self._location_ids)

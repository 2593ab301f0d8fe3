"""Writes 3D meshes of aircraft and buildings as OBJ files, in east-north-up metres."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ce_core.images import encode_image
from ce_sim.aircraft_paint import Livery
from ce_sim.canvas import Canvas, Colour, Points, scale_colour
from ce_sim.layout import ParkingStand
from ce_sim.planform import Part, build_planform
from ce_sim.solids import Solid

_RING_ANGLES = np.linspace(0, 2 * np.pi, 12, endpoint=False)
# Vertices of the aerofoil section: position along the chord and height, in chord lengths.
_AEROFOIL_CHORD_FRACTIONS, _AEROFOIL_THICKNESS = np.array(
    [(0, 0.08, 0.3, 0.72, 1, 0.3), (0, 0.04, 0.06, 0.035, 0, -0.04)]
)
_PALETTE_SIZE = 64


@dataclass(frozen=True, eq=False)
class MeshSurface:
    """A surface lofted through a sequence of closed cross-sections (rings)."""

    points: np.ndarray
    """(ring count, points per ring, 3)."""
    colour: Colour

    def compute_triangles(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (T, 3) vertex indices, anticlockwise from outside, and (V, 3) unit normals."""
        index = np.arange(self.points[..., 0].size).reshape(self.points.shape[:2])
        next_index, vertices = np.roll(index, -1, 1), self.points.reshape(-1, 3)
        triangle_sets = (
            (index[:-1], next_index[:-1], next_index[1:]),
            (index[:-1], next_index[1:], index[1:]),
        )
        faces = np.concatenate([np.stack(corners, -1).reshape(-1, 3) for corners in triangle_sets])
        a, b, c = vertices[faces].swapaxes(0, 1)
        normals = np.zeros_like(vertices)
        np.add.at(normals, faces, np.cross(b - a, c - a)[:, None])
        if (normals * (vertices - vertices.mean(0))).sum() < 0:
            faces, normals = faces[:, ::-1], -normals
        normals[:, 2] += 1e-9
        return faces, normals / np.linalg.norm(normals, axis=1, keepdims=True)


def to_world(canvas: Canvas, points: Points, heights: np.ndarray | float) -> np.ndarray:
    """Convert ground points to (..., 3) world coordinates. North is at the top of the canvas."""
    rotated = np.asarray(points) * canvas.rotation
    return np.stack(np.broadcast_arrays(rotated.real, -rotated.imag, heights), -1)


def build_aircraft_surfaces(
    canvas: Canvas, stand: ParkingStand, livery: Livery
) -> list[MeshSurface]:
    return [
        MeshSurface(to_world(canvas, stand.to_ground(points), heights), colour)
        for (points, heights), colour in _generate_part_surfaces(stand, livery)
    ]


def write_aircraft_mesh(path: Path, surfaces: Sequence[MeshSurface]) -> None:
    """Write all surfaces as one mesh with a palette texture, which renders fastest."""
    colours = list(dict.fromkeys(surface.colour for surface in surfaces))
    palette = np.zeros((_PALETTE_SIZE**2, 3), np.uint8)
    palette[: len(colours)] = colours
    path.with_suffix(".png").write_bytes(
        encode_image(palette.reshape(_PALETTE_SIZE, _PALETTE_SIZE, 3), ".png")
    )
    submeshes = []
    for surface in surfaces:
        row, column = divmod(colours.index(surface.colour), _PALETTE_SIZE)
        points, texel = surface.points.reshape(-1, 3), (column + 0.5, _PALETTE_SIZE - row - 0.5)
        submeshes.append(
            (points, *surface.compute_triangles(), np.tile(texel, (len(points), 1)) / _PALETTE_SIZE)
        )
    _write_obj(path, submeshes)


def write_site_mesh(path: Path, canvas: Canvas, solids: Sequence[Solid], image: np.ndarray) -> None:
    """Write the ground and `solids` as one mesh, textured with the overhead `image`."""
    path.with_suffix(".png").write_bytes(encode_image(image, ".png"))
    side = canvas.size * canvas.gsd
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) * side / 2 / canvas.rotation
    submeshes = []
    for solid in (Solid(corners, (), 0.0, -1.0), *(solid for solid in solids if solid.top_height)):
        outline = np.asarray(solid.points)
        # The top ring is duplicated, so that the roof's normals are vertical (flat shading).
        rings = np.stack([outline, outline, outline, np.full_like(outline, outline.mean())])
        heights = np.array(
            [solid.base_height, solid.top_height, solid.top_height, solid.top_height]
        )[:, None]
        surface = MeshSurface(to_world(canvas, rings, heights), ())
        points = surface.points.reshape(-1, 3)
        submeshes.append((points, *surface.compute_triangles(), points[:, :2] / side + 0.5))
    _write_obj(path, submeshes)


def _generate_part_surfaces(
    stand: ParkingStand, livery: Livery
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], Colour]]:
    planform = build_planform(stand.airframe)
    points, heights = _build_tube_rings(planform.fuselage)
    for rings, colour in (
        (slice(0, 4), livery.body),
        (slice(3, 9), livery.body),
        (slice(8, None), livery.rear),
    ):
        yield (points[rings], heights[rings]), colour
    windscreen = 0.6 * points[3:5, 1:6] + 0.4 * points[3, 1:6], heights[3:5, 1:6] + 0.02
    yield (
        (windscreen[0], 0.6 * windscreen[1] + 0.4 * windscreen[1][0]),
        scale_colour(livery.body, 0.4),
    )
    for wing in planform.wings:
        points, heights = _build_aerofoil_rings(wing)
        yield (points[:4], heights[:4]), livery.wings
        yield (points[3:], heights[3:]), livery.tips
    yield from ((_build_aerofoil_rings(part), livery.tailplanes) for part in planform.tailplanes)
    yield from ((_build_tube_rings(part), livery.nacelles) for part in planform.nacelles)
    yield from (
        (_build_tube_rings(part), scale_colour(livery.wings, 0.75)) for part in planform.fittings
    )
    left, right, top_heights, base_heights = _split_edges(planform.fin)
    fin_rings = (
        np.stack([left, (left + right) / 2, right], 1),
        np.stack([base_heights, top_heights, base_heights], 1),
    )
    yield fin_rings, livery.fin


def _split_edges(part: Part) -> tuple[np.ndarray, ...]:
    """Return the points of the first and second edge of `part`, then the heights of each."""
    edge_length = len(part.points) // 2
    first, second = slice(edge_length), slice(None, edge_length - 1, -1)
    return part.points[first], part.points[second], part.heights[first], part.heights[second]


def _build_tube_rings(part: Part) -> tuple[np.ndarray, np.ndarray]:
    left, right, heights, _ = (side[:, None] for side in _split_edges(part))
    radius = (right - left) / 2
    points = left + radius * (1 + np.cos(_RING_ANGLES))
    return points, heights + np.abs(radius) * np.sin(_RING_ANGLES)


def _build_aerofoil_rings(part: Part) -> tuple[np.ndarray, np.ndarray]:
    leading, trailing, heights, _ = (side[:, None] for side in _split_edges(part))
    chord = trailing - leading
    points = leading + chord * _AEROFOIL_CHORD_FRACTIONS
    return points, heights + np.abs(chord) * _AEROFOIL_THICKNESS


def _write_obj(path: Path, submeshes: Sequence[tuple[np.ndarray, ...]]) -> None:
    """Each submesh is (vertices, triangles, normals, texture coordinates)."""
    points, faces, normals, texels = zip(*submeshes, strict=True)
    starts = np.cumsum([1, *map(len, points)])
    vertex_indices = np.concatenate(
        [triangles + start for triangles, start in zip(faces, starts, strict=False)]
    )
    with path.open("w") as file:
        np.savetxt(file, np.concatenate(points), "v %.3f %.3f %.3f")
        np.savetxt(file, np.concatenate(normals), "vn %.3f %.3f %.3f")
        np.savetxt(file, np.concatenate(texels), "vt %.6f %.6f")
        np.savetxt(file, vertex_indices.repeat(3, 1), "f" + " %d/%d/%d" * 3)

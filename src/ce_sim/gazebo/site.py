"""A generated airport as a Gazebo world, with the ground truth of its aircraft."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ce_core.geometry.boxes import clip_boxes, compute_areas
from ce_core.geometry.viewpoint import Viewpoint
from ce_sim.aircraft_paint import Livery
from ce_sim.airport import generate_occupied_layout, paint_site
from ce_sim.canvas import Canvas, make_unit_vector
from ce_sim.gazebo.install import WORLD_FILE_NAME
from ce_sim.gazebo.meshes import (
    build_aircraft_surfaces,
    to_world,
    write_aircraft_mesh,
    write_site_mesh,
)
from ce_sim.ground import paint_ground
from ce_sim.labelling import compute_label_box, compute_oriented_rectangle
from ce_sim.solids import Sun
from ce_sim.structures import build_structures

_GSD = 0.35
_BORDER_METRES = 190.0
"""Width of the margin around the aircraft, so that a banking drone never sees the world's edge."""


@dataclass(frozen=True, eq=False)
class Site:
    directory: Path
    aircraft_vertices: list[np.ndarray]
    """For each aircraft, the (N, 3) points of its mesh."""
    rectangles: np.ndarray
    """(N, 4, 3): the corners of each aircraft's length-by-span rectangle, at its mean height."""
    labels: np.ndarray
    sun: Sun

    @property
    def centres(self) -> np.ndarray:
        """(N, 2): east and north of the point midway between each aircraft's nose and tail."""
        return np.asarray(self.rectangles.mean(1)[:, :2])

    def project_boxes(self, viewpoint: Viewpoint) -> tuple[np.ndarray, np.ndarray]:
        """Return each aircraft's box clipped to the image, and the visible fraction of its area."""
        shapes = zip(self.aircraft_vertices, self.rectangles, strict=True)
        projected_boxes = [
            compute_label_box(*map(viewpoint.project_to_pixels, pair)) for pair in shapes
        ]
        unclipped_boxes = np.nan_to_num(projected_boxes).astype(np.float32)
        boxes = clip_boxes(unclipped_boxes, *viewpoint.image_size)
        return boxes, compute_areas(boxes) / np.maximum(compute_areas(unclipped_boxes), 1e-6)

    def write_world(self, **template_variables: Any) -> Path:
        """Render world.sdf from its template, and return its path.

        `template_variables` are either `static_cameras`, or `drones` with `camera_model`,
        `frame_rate` and `camera_offset`.
        """
        templates = Environment(
            loader=PackageLoader("ce_sim.gazebo", ""), undefined=StrictUndefined, autoescape=True
        )
        light = np.array([self.sun.shadow_offset.real, -self.sun.shadow_offset.imag, -1])
        variables = {
            "static_cameras": (),
            "drones": (),
            "light_direction": light / np.linalg.norm(light),
        } | template_variables
        (self.directory / WORLD_FILE_NAME).write_text(
            templates.get_template(WORLD_FILE_NAME).render(variables)
        )
        return self.directory / WORLD_FILE_NAME


def build_site(
    output_directory: Path,
    rng: np.random.Generator,
    side_metres: float,
    aircraft_count: int,
    sample_livery: Callable[[np.random.Generator], Livery],
) -> Site:
    """Write the meshes of an airport whose aircraft lie in a square of side `side_metres`.

    Shadows are painted on the ground, since rendering them would halve the frame rate on a CPU.
    """
    canvas = Canvas(
        round((side_metres + 2 * _BORDER_METRES) / _GSD), _GSD, make_unit_vector(rng.uniform(0, 7))
    )
    layout, occupied_stands = generate_occupied_layout(
        rng, canvas, aircraft_count, margin_pixels=_BORDER_METRES / _GSD
    )
    sun, solids = Sun.sample_random(rng), build_structures(rng, canvas, layout)
    image = paint_site(paint_ground(rng, canvas, layout), canvas, solids, occupied_stands, sun)
    aircraft_surfaces = [
        build_aircraft_surfaces(canvas, stand, sample_livery(rng)) for stand in occupied_stands
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    write_site_mesh(output_directory / "site.obj", canvas, solids, image)
    write_aircraft_mesh(
        output_directory / "aircraft.obj",
        [surface for surfaces in aircraft_surfaces for surface in surfaces],
    )
    aircraft_vertices = [
        np.concatenate([surface.points.reshape(-1, 3) for surface in surfaces])
        for surfaces in aircraft_surfaces
    ]
    rectangles = [
        to_world(
            canvas,
            stand.to_ground(compute_oriented_rectangle(stand.airframe)),
            vertices[:, 2].mean(),
        )
        for stand, vertices in zip(occupied_stands, aircraft_vertices, strict=True)
    ]
    labels = np.array([stand.label for stand in occupied_stands])
    rotated_sun = Sun(sun.shadow_offset * canvas.rotation, sun.shadow_opacity)
    return Site(output_directory, aircraft_vertices, np.array(rectangles), labels, rotated_sun)

"""Labelled images rendered by Gazebo, for training."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from ce_core.errors import InputError
from ce_core.geometry.camera_model import CameraModel
from ce_core.geometry.viewpoint import OPTICAL_TO_BODY, Viewpoint
from ce_sim.airport import Airport
from ce_sim.gazebo.install import (
    CondaGazebo,
    build_server_command,
    get_isolated_transport_environment,
)
from ce_sim.gazebo.relay import GazeboRelay
from ce_sim.gazebo.site import Site, build_site
from ce_sim.randomisation import sample_varied_livery, simulate_varied_sensor

_IMAGES_PER_SITE = 25
_SITE_SIDE_METRES, _AIRCRAFT_PER_SITE = 560.0, 45
_GSD = 0.5
_MIN_VISIBLE_FRACTION = 0.5
_RENDER_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class _StaticCamera:
    camera_model: CameraModel
    pose: tuple[float, ...]
    """x, y, z, roll, pitch and yaw."""

    @property
    def viewpoint(self) -> Viewpoint:
        body_rotation = Rotation.from_euler("xyz", self.pose[3:]).as_matrix()
        return Viewpoint(
            self.camera_model, np.array(self.pose[:3]), body_rotation @ OPTICAL_TO_BODY
        )


def render_training_images(gazebo: CondaGazebo, seeds: range, image_size: int) -> Iterator[Airport]:
    """Yield one image per seed, at about 0.5 m per pixel, near nadir, from 130 to 390 m."""
    for first_seed in seeds[::_IMAGES_PER_SITE]:
        rng = np.random.default_rng(first_seed)
        with tempfile.TemporaryDirectory() as temporary_directory:
            site = build_site(
                Path(temporary_directory),
                rng,
                _SITE_SIDE_METRES,
                _AIRCRAFT_PER_SITE,
                sample_varied_livery,
            )
            cameras = [
                _sample_camera(rng, image_size)
                for _ in range(min(_IMAGES_PER_SITE, seeds.stop - first_seed))
            ]
            images = _render_images(gazebo, site, cameras)
        for camera, image in zip(cameras, images, strict=True):
            boxes, visibility = site.project_boxes(camera.viewpoint)
            is_visible = visibility > _MIN_VISIBLE_FRACTION
            image = simulate_varied_sensor(rng, image) if rng.random() < 0.5 else image
            yield Airport(image, boxes[is_visible], site.labels[is_visible])


def _sample_camera(rng: np.random.Generator, image_size: int) -> _StaticCamera:
    altitude = 130 * 3 ** (rng.random() ** 2)
    camera_model = CameraModel.create_pinhole(
        image_size, image_size, 2 * np.arctan(image_size / 2 * _GSD / altitude)
    )
    nadir_attitude = Rotation.from_euler("yz", [np.pi / 2, rng.uniform(0, 7)])
    attitude = Rotation.from_rotvec(rng.normal(0, 0.05, 3)) * nadir_attitude
    position = rng.uniform(-0.33, 0.33, 2) * _SITE_SIDE_METRES
    return _StaticCamera(
        camera_model, (*position.tolist(), altitude, *attitude.as_euler("xyz").tolist())
    )


def _render_images(
    gazebo: CondaGazebo, site: Site, cameras: list[_StaticCamera]
) -> list[np.ndarray]:
    environment = {**os.environ, **get_isolated_transport_environment()}
    log_path = site.directory / "gazebo.log"
    topics = {f"/camera{index}": "Image" for index in range(len(cameras))}
    command = gazebo.wrap_command(build_server_command(site.write_world(static_cameras=cameras)))
    relay, images = GazeboRelay(gazebo, topics, environment), {}
    watchdog = threading.Timer(_RENDER_TIMEOUT_SECONDS, relay.close)
    with log_path.open("wb") as stream:
        server = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream)
    try:
        watchdog.start()
        for topic, fields, data in relay:
            images[topic] = np.frombuffer(data, np.uint8).reshape(fields["height"], -1, 3)
            if len(images) == len(topics):
                return [images[topic] for topic in topics]
    finally:
        watchdog.cancel()
        relay.close()
        server.kill()
        server.wait()
    raise InputError(
        f"Gazebo rendered {len(images)} of {len(topics)} images; its log ends with: "
        f"{log_path.read_text(errors='replace')[-300:]}"
    )

"""A survey flight: its drones, their paths and cameras, and the files that Gazebo and ROS need."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from pydantic import Field

from ce_core.config.deployment import NodeSpec
from ce_core.config.fleet import Fleet, load_fleet
from ce_core.config.settings import Settings
from ce_core.geometry.camera_model import CameraModel
from ce_sim.aircraft_paint import Livery
from ce_sim.gazebo.install import BRIDGE_FILE_NAME
from ce_sim.gazebo.site import Site, build_site

CAMERA_MODEL = CameraModel.create_pinhole(640, 480, math.radians(75))
FRAME_RATE_HZ = 2.0
ORIGIN = (47.0, 8.0)
"""The latitude and longitude of the airport's centre."""
CAMERA_OFFSET_METRES = 0.1
TOPICS = {"topic": "camera/image/compressed", "pose": "pose", "fix": "fix"}
"""The topics that each drone publishes in its namespace, by their key in the fleet file."""

HELD_OUT_COLOURS = ((0, 150, 150), (214, 40, 150), (244, 160, 190), (150, 206, 40), (110, 66, 30))
"""Livery colours for simulated flights. They do not occur in the output of `ce generate`."""
_SEED_NAMESPACE = 1  # makes a flight's layout differ from the generated scene with the same seed
_AREA_PER_AIRCRAFT_M2 = 6400.0
_MAX_LANE_SPACING_METRES = 140.0
_BRIDGED_TOPICS = {
    "image": ("sensor_msgs/msg/Image", "Image", "GZ_TO_ROS"),
    "odometry": ("nav_msgs/msg/Odometry", "Odometry", "GZ_TO_ROS"),
    "cmd_vel": ("geometry_msgs/msg/Twist", "Twist", "ROS_TO_GZ"),
}


@dataclass(frozen=True, eq=False)
class Drone:
    name: str
    waypoints: np.ndarray
    """(N, 3) in metres. The drone flies the path back and forth indefinitely."""
    yaw: float
    clock_offset_seconds: float
    """Offset of the drone's clock from simulation time. It is not in the fleet file."""
    has_fog_fault: bool

    @property
    def start_pose(self) -> tuple[float, ...]:
        """x, y, z, roll, pitch and yaw, 2 m below the first waypoint."""
        return (*(self.waypoints[0] - (0, 0, 2)).tolist(), 0, 0, self.yaw)


class FlightSettings(Settings):
    seed: int = Field(default=0, ge=0, description="Random seed of the airport and the pose noise.")
    aircraft: int = Field(default=32, ge=1, le=100, description="Number of parked aircraft.")
    fog_at: float = Field(default=90.0, ge=0, description="Seconds until one camera fogs up.")
    position_noise: float = Field(
        default=1.0, ge=0, le=100, description="Standard deviation per axis, in metres."
    )
    attitude_noise: float = Field(
        default=1.0, ge=0, le=30, description="Standard deviation per axis, in degrees."
    )

    @property
    def side_metres(self) -> float:
        return max(math.sqrt(_AREA_PER_AIRCRAFT_M2 * self.aircraft), 200)

    @property
    def drones(self) -> tuple[Drone, ...]:
        """Three drones that each survey the whole airport, from different corners and altitudes."""
        half_extent = self.side_metres / 2 - 60
        lanes = np.linspace(
            -half_extent, half_extent, math.ceil(2 * half_extent / _MAX_LANE_SPACING_METRES) + 1
        )
        path = np.array(
            [
                complex(x * (-1) ** lane_index, y)
                for lane_index, y in enumerate(lanes)
                for x in (-half_extent, half_extent)
            ]
        )

        def create_waypoints(rotation: complex, altitude: float) -> np.ndarray:
            rotated_path = path * rotation
            return np.column_stack(
                [rotated_path.real, rotated_path.imag, np.full(len(path), altitude)]
            )

        return (
            Drone("alpha", create_waypoints(1, 140), 0.0, 0.0, False),
            Drone("bravo", create_waypoints(1j, 160), math.pi / 2, 0.2, False),
            Drone("charlie", create_waypoints(-1, 150), math.radians(200), 0.0, True),
        )

    def write_files(self, output_directory: Path) -> tuple[Site, Fleet]:
        """Write the Gazebo world, the bridge configuration and the fleet file."""
        rng = np.random.default_rng([self.seed, _SEED_NAMESPACE])
        sample_livery = partial(Livery.sample_random, colours=HELD_OUT_COLOURS)
        site = build_site(
            output_directory / "world", rng, self.side_metres, self.aircraft, sample_livery
        )
        site.write_world(
            drones=self.drones,
            camera_model=CAMERA_MODEL,
            frame_rate=FRAME_RATE_HZ,
            camera_offset=CAMERA_OFFSET_METRES,
        )
        topics = {
            f"/{drone.name}/sim/{name}": entry
            for drone in self.drones
            for name, entry in _BRIDGED_TOPICS.items()
        }
        topics["/clock"] = "rosgraph_msgs/msg/Clock", "Clock", "GZ_TO_ROS"
        keys = "topic_name", "ros_type_name", "gz_type_name", "direction"
        bridge_entries = [
            dict(zip(keys, (topic, ros_type, f"gz.msgs.{gazebo_type}", direction), strict=True))
            for topic, (ros_type, gazebo_type, direction) in topics.items()
        ]
        (site.directory / BRIDGE_FILE_NAME).write_text(
            yaml.safe_dump(bridge_entries, sort_keys=False)
        )
        views = {
            drone.name: {key: f"/{drone.name}/{topic}" for key, topic in TOPICS.items()}
            for drone in self.drones
        }
        (output_directory / "fleet.yaml").write_text(
            yaml.safe_dump({"output": ".", "views": views})
        )
        return site, load_fleet(output_directory / "fleet.yaml")

    def create_node_specs(self, site: Site, *, include_bridge: bool) -> list[NodeSpec]:
        specs = [NodeSpec("pilot", "pilot", "", self.model_dump())]
        if include_bridge:
            config = {"config_file": str((site.directory / BRIDGE_FILE_NAME).absolute())}
            specs.append(NodeSpec("bridge", "bridge", "", config))
        return specs

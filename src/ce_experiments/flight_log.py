"""Collects observations, true poses and images during a simulated flight, and scores them."""

from collections import defaultdict, deque
from dataclasses import asdict
from functools import partial
from typing import Any

from cloud_edge import msg
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image

from ce_core.config.fleet import Fleet
from ce_core.config.settings import NavigationSettings
from ce_core.detections import DEFAULT_MIN_SCORE
from ce_core.formats.object_map import ObjectMap
from ce_core.geometry.pose_buffer import PoseBuffer, ViewpointUnavailableError
from ce_core.images import decode_image, encode_image
from ce_core.protocols import Observation
from ce_data.metrics import GroundTruth, compute_type_accuracy
from ce_detector.detector import Detector
from ce_fusion.mapping.mapper import Mapper
from ce_ros import messages
from ce_ros.images import to_rgb
from ce_ros.navigation import add_navigation_message
from ce_sim.aircraft import CLASSES
from ce_sim.gazebo import scoring
from ce_sim.gazebo.flight import (
    CAMERA_MODEL,
    CAMERA_OFFSET_METRES,
    FRAME_RATE_HZ,
    TOPICS,
    Drone,
    FlightSettings,
)
from ce_sim.gazebo.site import Site

FOG_SCORING_SECONDS = 120.0
"""The drone in fog is scored on this final interval, which is one pass of the default airport."""
_QUEUE_DEPTH = 200


class FlightLog:
    def __init__(self, node: Node, flight: FlightSettings, site: Site) -> None:
        self._site, self.time_ns = site, 0
        self._frames_by_drone: dict[str, list[tuple[Observation, Any]]] = defaultdict(list)
        self._fogged_drone = next(drone for drone in flight.drones if drone.has_fog_fault)
        max_image_count = round(FOG_SCORING_SECONDS * FRAME_RATE_HZ)
        self._clear_images: deque[tuple[int, bytes]] = deque(maxlen=max_image_count)
        self._foggy_images: deque[tuple[int, bytes]] = deque(maxlen=max_image_count)
        node.create_subscription(Clock, "/clock", self._on_clock, 1)
        for drone in flight.drones:
            true_pose_buffer = PoseBuffer(
                NavigationSettings(pose="truth", mount_offset=(0, 0, -CAMERA_OFFSET_METRES))
            )
            true_pose_buffer.camera_model = CAMERA_MODEL
            on_pose = partial(add_navigation_message, true_pose_buffer, "pose", image_topic="")
            node.create_subscription(Odometry, f"/{drone.name}/sim/odometry", on_pose, _QUEUE_DEPTH)
            on_observation = partial(self._on_observation, drone, true_pose_buffer)
            node.create_subscription(
                msg.Observation, f"/{drone.name}/observation", on_observation, _QUEUE_DEPTH
            )
        name = self._fogged_drone.name
        node.create_subscription(Image, f"/{name}/sim/image", self._on_clear_image, 5)
        node.create_subscription(
            CompressedImage, f"/{name}/{TOPICS['topic']}", self._on_foggy_image, 5
        )

    def compute_scores(
        self, object_map: ObjectMap, fleet: Fleet, *, has_fog: bool
    ) -> dict[str, Any]:
        """`has_fog` means that the fog covered all of the last `FOG_SCORING_SECONDS`."""
        drone_scores = {}
        for name, view in fleet.views.items():
            mapper = Mapper({name: view})
            for observation, _ in self._frames_by_drone[name]:
                mapper.add_observation(observation, observation.stamp_ns / 1e9)
            detections = [observation.detections for observation, _ in self._frames_by_drone[name]]
            ground_truths = [
                scoring.compute_frame_ground_truth(self._site, true_viewpoint)
                for _, true_viewpoint in self._frames_by_drone[name]
            ]
            drone_scores[name] = asdict(
                scoring.score_map(mapper.build_object_map(DEFAULT_MIN_SCORE), self._site)
            ) | {
                "frames": len(detections),
                "frame_type_accuracy": compute_type_accuracy(detections, ground_truths, CLASSES),
            }
        fused_score = asdict(scoring.score_map(object_map, self._site))
        fog_score = self._score_fog_recovery(fleet) if has_fog else None
        return {
            "aircraft": len(self._site.labels),
            **fused_score,
            "drones": drone_scores,
            "fog": fog_score,
        }

    def _score_fog_recovery(self, fleet: Fleet) -> dict[str, Any]:
        """Compare the drone's published detections with its unpatched model's.

        The unpatched model runs on the same frames, both with and without the fog.
        """
        base_detector = Detector.from_settings(fleet.model, fleet.detector)
        images_by_condition = {
            "clear": dict(self._clear_images),
            "unpatched": dict(self._foggy_images),
        }
        detections: dict[str, list[Any]] = defaultdict(list)
        ground_truths: list[GroundTruth] = []
        for observation, true_viewpoint in self._frames_by_drone[self._fogged_drone.name]:
            if observation.viewpoint and all(
                observation.stamp_ns in jpegs for jpegs in images_by_condition.values()
            ):
                scale = base_detector.model.spec.compute_scale(observation.viewpoint.gsd)
                for name, jpegs in images_by_condition.items():
                    features = base_detector.extract_features(
                        decode_image(jpegs[observation.stamp_ns], name), scale
                    )
                    detections[name].append(base_detector.decode_detections(features))
                detections["in_flight"].append(observation.detections)
                ground_truths.append(scoring.compute_frame_ground_truth(self._site, true_viewpoint))
        clear_map50, unpatched_map50, in_flight_map50 = (
            scoring.compute_map50(detections[name], ground_truths)
            for name in (*images_by_condition, "in_flight")
        )
        return {
            "drone": self._fogged_drone.name,
            "frames": len(ground_truths),
            "map50": {
                "clear": clear_map50,
                "unpatched": unpatched_map50,
                "in_flight": in_flight_map50,
            },
            "won_back": (in_flight_map50 - unpatched_map50) / (clear_map50 - unpatched_map50)
            if clear_map50 > unpatched_map50
            else None,
        }

    def _on_clock(self, message: Clock) -> None:
        self.time_ns = messages.to_nanoseconds(message.clock)

    def _on_observation(
        self, drone: Drone, true_pose_buffer: PoseBuffer, message: msg.Observation
    ) -> None:
        observation = messages.unpack_observation(message)
        try:
            viewpoint = true_pose_buffer.get_viewpoint(
                observation.stamp_ns - round(drone.clock_offset_seconds * 1e9),
                observation.width,
                observation.height,
            )
        except ViewpointUnavailableError:
            return
        self._frames_by_drone[drone.name].append((observation, viewpoint))

    def _on_clear_image(self, image: Image) -> None:
        stamp_ns = messages.to_nanoseconds(image.header.stamp) + round(
            self._fogged_drone.clock_offset_seconds * 1e9
        )
        self._clear_images.append((stamp_ns, encode_image(to_rgb(image), ".jpg")))

    def _on_foggy_image(self, image: CompressedImage) -> None:
        self._foggy_images.append(
            (messages.to_nanoseconds(image.header.stamp), image.data.tobytes())
        )

"""Synthetic flights without Gazebo: observations of known objects, and bags of an airport."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from ce_core.detections import Detections
from ce_core.geometry.camera_model import CameraModel
from ce_core.geometry.geodesy import to_degrees, to_metres
from ce_core.geometry.viewpoint import OPTICAL_TO_BODY, Viewpoint, create_unit_grid
from ce_core.images import encode_image
from ce_core.protocols import Observation

CLASSES = ("jet", "prop", "truck")
PINHOLE_CAMERA = CameraModel.create_pinhole(640, 480, 1.3)
DISTORTED_CAMERA = CameraModel(
    512, 384, (400.0, 400.0, 250.0, 196.0), "plumb_bob", (-0.25, 0.06, 0.001, -0.001, 0.0)
)
ORIGIN = (-33.9, 151.2)
START_SECONDS = 1_800_000_000


def make_viewpoint(x, y, height=150.0, *, yaw=0.0, pitch=90.0, camera_model=PINHOLE_CAMERA):
    rotation = Rotation.from_euler("yz", [pitch, yaw], degrees=True).as_matrix()
    return Viewpoint(camera_model, np.array([x, y, height], float), rotation @ OPTICAL_TO_BODY)


@dataclass
class GroundObject:
    x: float
    y: float
    size: float = 30.0
    label: int = 0
    speed: float = 0.0
    height: float = 0.0


def create_observation(
    view,
    time_seconds,
    true_viewpoint,
    ground_objects,
    *,
    rng=None,
    score=0.95,
    noise=1.0,
    classes=CLASSES,
):
    """With `rng`, add Gaussian noise: `noise` metres and degrees to the pose, 1 px to the boxes."""
    rows = np.array(
        [
            (item.x + item.speed * time_seconds, item.y, item.size / 2, item.height, item.label)
            for item in ground_objects
        ]
    ).reshape(-1, 5)
    centres, half_sizes, heights, labels = rows[:, :2], rows[:, 2:3], rows[:, 3], rows[:, 4]
    ground_boxes = np.hstack([centres - half_sizes, centres + half_sizes])
    boxes = true_viewpoint.project_boxes_to_pixels(ground_boxes, heights)
    is_visible = true_viewpoint.get_visibility_mask(np.column_stack([centres, heights]))
    reported_viewpoint = true_viewpoint
    if rng:
        boxes += rng.normal(0, 1, boxes.shape)
        attitude_error = Rotation.from_rotvec(rng.normal(0, np.radians(noise), 3)).as_matrix()
        reported_viewpoint = Viewpoint(
            true_viewpoint.camera_model,
            true_viewpoint.position + rng.normal(0, noise, 3),
            attitude_error @ true_viewpoint.rotation,
        )
    boxes = boxes[is_visible].clip(0, np.tile(true_viewpoint.image_size, 2)).astype(np.float32)
    scores = (score * np.eye(len(classes), dtype=np.float32))[labels[is_visible].astype(int)]
    return Observation(
        view,
        round(time_seconds * 1000),
        round((START_SECONDS + time_seconds) * 1e9),
        *true_viewpoint.image_size.tolist(),
        Detections(boxes, scores, classes),
        viewpoint=reported_viewpoint,
    )


def simulate_pass(
    mapper,
    view,
    start_seconds,
    ground_objects,
    *,
    duration_seconds=20,
    y=0.0,
    rate_hz=2,
    viewpoint_options=None,
    **options,
):
    """Fly 300 m from west to east, and return the mapper's labelling results."""
    results = []
    for elapsed_seconds in np.arange(0, duration_seconds, 1 / rate_hz):
        time_seconds = start_seconds + elapsed_seconds
        x = 300 * (elapsed_seconds / duration_seconds - 0.5)
        viewpoint = make_viewpoint(x, y, **(viewpoint_options or {}))
        observation = create_observation(view, time_seconds, viewpoint, ground_objects, **options)
        results += mapper.add_observation(observation, time_seconds)
    return results


def render_frame(airport, viewpoint):
    """Render the airport, which has 0.5 m per pixel and its centre at the origin."""
    grid_size = viewpoint.image_size // 4
    ground_points = viewpoint.project_to_ground(create_unit_grid(*grid_size) * viewpoint.image_size)
    pixels = (ground_points * (2, -2) + len(airport.image) / 2 - 0.5).astype(np.float32)
    pixel_map = cv2.resize(pixels.reshape(*grid_size[::-1], 2), viewpoint.image_size.tolist())
    return cv2.remap(airport.image, pixel_map, None, cv2.INTER_LINEAR, borderValue=(120,) * 3)


def get_aircraft_positions(airport):
    centres = (airport.boxes[:, :2] + airport.boxes[:, 2:]) / 2
    return (centres - len(airport.image) / 2) * (0.5, -0.5)


def compute_position_errors(object_map, airport):
    """Return the (map objects, aircraft) matrix of distances in metres."""
    positions = np.array([map_object.position for map_object in object_map.objects])
    positions = to_metres(ORIGIN, to_degrees(object_map.origin, positions))
    return np.linalg.norm(positions[:, None] - get_aircraft_positions(airport), axis=2)


def generate_flight_messages(airport, *, duration_seconds=8, clock_skew_seconds=0.0):
    """Yield (topic, recording time in nanoseconds, message) for two drones, in time order.

    Both have a wide-angle lens. `/a` has a gimbal that pitches, and image stamps that are
    `clock_skew_seconds` ahead. `/b` has a fixed camera, odometry, a different local origin and a
    clock that is 0.2 s ahead.
    """
    from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion, QuaternionStamped
    from nav_msgs.msg import Odometry
    from sensor_msgs.msg import CameraInfo, CompressedImage, NavSatFix

    from ce_ros.images import to_image_message
    from ce_ros.messages import make_header

    def make_quaternion(axis, degrees):
        components = Rotation.from_euler(axis, degrees, degrees=True).as_quat().tolist()
        return Quaternion(**dict(zip("xyzw", components, strict=True)))

    for step in range(20 * duration_seconds + 1):
        time_seconds = step / 20
        time_ns = round((START_SECONDS + time_seconds) * 1e9)
        track_position = 160 * (time_seconds / duration_seconds - 0.5)
        gimbal_pitch = 90 + 14 * np.sin(2 * time_seconds)
        for view, position, yaw, pitch, local_origin, clock_offset_seconds in (
            ("a", (track_position, 0), 0, gimbal_pitch, (-300, 40), 0.0),
            ("b", (0, track_position), 90, 90, (500, -900), 0.2),
        ):
            header = make_header(time_ns + round(clock_offset_seconds * 1e9), "map")
            x, y = np.subtract(position, local_origin).tolist()
            pose = Pose(position=Point(x=x, y=y, z=260.0), orientation=make_quaternion("z", yaw))
            if view == "a":
                pose_message = PoseStamped(header=header, pose=pose)
                yield "/a/mavros/local_position/pose", time_ns, pose_message
                attitude = QuaternionStamped(
                    header=make_header(time_ns, "a"), quaternion=make_quaternion("y", pitch)
                )
                yield "/a/gimbal/attitude", time_ns, attitude
            else:
                odometry = Odometry(header=header)
                odometry.pose.pose = pose
                yield "/b/odom", time_ns, odometry
            if step % 10 == 0:
                latitude, longitude = to_degrees(ORIGIN, np.array(position))[0].tolist()
                fix = NavSatFix(header=header, latitude=latitude, longitude=longitude)
                fix.status.status = 0
                yield f"/{view}/gps/fix", time_ns, fix
                camera_info = CameraInfo(header=header, width=512, height=384)
                camera_info.distortion_model = "plumb_bob"
                camera_info.d = DISTORTED_CAMERA.distortion
                camera_info.k[:] = 400, 0, 249.5, 0, 400, 195.5, 0, 0, 1
                yield f"/{view}/camera/camera_info", time_ns, camera_info
            if step % 5 == 2:
                viewpoint = make_viewpoint(
                    *position, 260, yaw=yaw, pitch=pitch, camera_model=DISTORTED_CAMERA
                )
                image = render_frame(airport, viewpoint)
                if view == "a":
                    stamp_ns = time_ns + round(clock_skew_seconds * 1e9)
                    frame = CompressedImage(header=make_header(stamp_ns, "a"))
                    frame.data.frombytes(encode_image(image, ".jpg"))
                    yield "/a/camera/image_raw/compressed", time_ns, frame
                else:
                    yield "/b/camera/image_raw", time_ns, to_image_message(image, header)


def write_bag(bag_directory, messages, *, use_sqlite=False):
    from rclpy.serialization import serialize_message
    from rosbags.rosbag2 import StoragePlugin, Writer

    from ce_fleet.replay.recorder import BagRecorder

    plugin = StoragePlugin.SQLITE3 if use_sqlite else StoragePlugin.MCAP
    with Writer(bag_directory, version=8, storage_plugin=plugin) as writer:
        recorder = BagRecorder(writer)
        for topic, time_ns, message in messages:
            recorder.write_message(topic, type(message), time_ns, serialize_message(message))
    return bag_directory

"""The `pilot` node: controls the simulated drones, and publishes their sensor topics."""

from functools import partial

import numpy as np
from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion, Twist, Vector3
from nav_msgs.msg import Odometry
from rclpy.node import Node
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, NavSatFix
from std_msgs.msg import Header

from ce_core.geometry.geodesy import to_degrees
from ce_core.images import encode_image
from ce_ros.diagnostics import Diagnostics
from ce_ros.images import to_rgb
from ce_ros.messages import make_header, to_nanoseconds
from ce_ros.node_process import run_node
from ce_ros.parameters import declare_settings
from ce_sim.gazebo.avionics import Avionics
from ce_sim.gazebo.flight import CAMERA_MODEL, ORIGIN, TOPICS, FlightSettings

_PUBLISHED_TYPES = {
    "sim/cmd_vel": Twist,
    TOPICS["pose"]: PoseStamped,
    TOPICS["fix"]: NavSatFix,
    TOPICS["topic"]: CompressedImage,
    "camera/camera_info": CameraInfo,
}
_POSES_PER_GNSS_FIX = 10


class PilotNode(Node):
    """The flight starts when every drone's camera has produced a frame and has a subscriber."""

    def __init__(self) -> None:
        super().__init__("pilot")
        flight = declare_settings(self, FlightSettings)
        self._topic_publishers, self._ready_drones = {}, set[str]()
        self._pose_counts = {drone.name: 0 for drone in flight.drones}
        self._start_time: float | None = None
        self._flight_seconds = 0.0
        for drone_index, drone in enumerate(flight.drones):
            avionics, name = Avionics(drone, flight, drone_index), drone.name
            for topic, message_type in _PUBLISHED_TYPES.items():
                self._topic_publishers[name, topic] = self.create_publisher(
                    message_type, f"{name}/{topic}", 50
                )
            self.create_subscription(
                Odometry, f"{name}/sim/odometry", partial(self._on_odometry, avionics), 50
            )
            self.create_subscription(
                Image, f"{name}/sim/image", partial(self._on_image, avionics), 5
            )
        Diagnostics(self, lambda: {"flight_seconds": f"{self._flight_seconds:.1f}"})

    def _on_odometry(self, avionics: Avionics, odometry: Odometry) -> None:
        name, time = avionics.drone.name, to_nanoseconds(odometry.header.stamp) / 1e9
        if self._start_time is None and len(self._ready_drones) == len(self._pose_counts):
            self._start_time = time
        if self._start_time is None:
            return
        self._flight_seconds = time - self._start_time
        point, quaternion = odometry.pose.pose.position, odometry.pose.pose.orientation
        position = np.array([point.x, point.y, point.z])
        attitude = Rotation.from_quat([quaternion.x, quaternion.y, quaternion.z, quaternion.w])
        velocity, yaw_rate = avionics.compute_velocity_command(position, attitude)
        command = Twist(linear=Vector3(**_to_axis_fields(velocity)), angular=Vector3(z=yaw_rate))
        self._topic_publishers[name, "sim/cmd_vel"].publish(command)

        position, attitude = avionics.estimate_pose(time, position, attitude)
        header = _make_drone_header(avionics, odometry.header, "odom")
        local_position = Point(**_to_axis_fields(position - (*avionics.drone.start_pose[:2], 0)))
        pose = Pose(
            position=local_position, orientation=Quaternion(**_to_axis_fields(attitude.as_quat()))
        )
        self._topic_publishers[name, TOPICS["pose"]].publish(PoseStamped(header=header, pose=pose))
        if not self._pose_counts[name] % _POSES_PER_GNSS_FIX:
            fix = NavSatFix(header=header, altitude=float(position[2]))
            fix.latitude, fix.longitude = to_degrees(ORIGIN, position[:2])[0].tolist()
            fix.status.status = fix.status.STATUS_FIX
            self._topic_publishers[name, TOPICS["fix"]].publish(fix)
        self._pose_counts[name] += 1

    def _on_image(self, avionics: Avionics, image: Image) -> None:
        name = avionics.drone.name
        image_publisher = self._topic_publishers[name, TOPICS["topic"]]
        if image_publisher.get_subscription_count():
            self._ready_drones.add(name)
        if self._flight_seconds < 1:  # an earlier frame could predate the first pose
            return
        header = _make_drone_header(avionics, image.header, "camera_optical")
        fx, fy, cx, cy = CAMERA_MODEL.intrinsics
        camera_info = CameraInfo(
            header=header, width=CAMERA_MODEL.width, height=CAMERA_MODEL.height
        )
        camera_info.k[:] = fx, 0, cx - 0.5, 0, fy, cy - 0.5, 0, 0, 1
        camera_info.r[:], camera_info.p[:] = (
            np.eye(3).ravel(),
            (camera_info.k.reshape(3, 3) @ np.eye(3, 4)).ravel(),
        )
        camera_info.distortion_model, camera_info.d = "plumb_bob", [0.0] * 5
        self._topic_publishers[name, "camera/camera_info"].publish(camera_info)
        frame = CompressedImage(header=header, format="jpeg")
        frame.data.frombytes(
            encode_image(avionics.apply_camera_fault(self._flight_seconds, to_rgb(image)), ".jpg")
        )
        image_publisher.publish(frame)


def _make_drone_header(avionics: Avionics, simulator_header: Header, frame_name: str) -> Header:
    stamp = to_nanoseconds(simulator_header.stamp) + round(
        avionics.drone.clock_offset_seconds * 1e9
    )
    return make_header(stamp, f"{avionics.drone.name}/{frame_name}")


def _to_axis_fields(values: np.ndarray) -> dict[str, float]:
    return dict(zip("xyzw", values.tolist(), strict=False))


def main() -> None:
    run_node(PilotNode)


if __name__ == "__main__":
    main()

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ce_core.config.settings import NavigationSettings
from ce_core.errors import InputError
from ce_core.geometry.geodesy import rebase_viewpoint, to_degrees, to_metres
from ce_core.geometry.pose_buffer import PoseBuffer
from ce_core.geometry.viewpoint import Viewpoint
from flights import ORIGIN, make_viewpoint

SECOND = 10**9


def make_quaternion(roll=0, pitch=0, yaw=0):
    return Rotation.from_euler("xyz", [roll, pitch, yaw], degrees=True).as_quat()


def make_pose_buffer(**settings):
    pose_buffer = PoseBuffer(NavigationSettings(pose="/pose", **({"fov": 90} | settings)))
    pose_buffer.add_pose(10 * SECOND, (0, 0, 100), make_quaternion())
    pose_buffer.add_pose(11 * SECOND, (10, 0, 100), -make_quaternion(yaw=90))
    return pose_buffer


def project_image_centre(pose_buffer, seconds):
    return pose_buffer.get_viewpoint(round(seconds * SECOND), 64, 64).project_to_ground(
        np.array([(32, 32)])
    )[0]


def test_attitude_is_interpolated_along_the_shortest_arc():
    viewpoint = make_pose_buffer().get_viewpoint(10 * SECOND + SECOND // 2, 64, 64)
    assert viewpoint.position == pytest.approx((5, 0, 100))
    assert viewpoint.rotation == pytest.approx(make_viewpoint(0, 0, yaw=45).rotation)


def test_mount_rotation_and_offset_follow_the_body():
    assert project_image_centre(
        make_pose_buffer(mount=(0, 45, 0), mount_offset=(2, 0, 0)), 11
    ) == pytest.approx((10, 102))


@pytest.mark.parametrize(
    ("frame", "expected"), [("body", (0, 57.735)), ("level", (0, 100)), ("world", (100, 0))]
)
def test_gimbal_attitude_is_relative_to_gimbal_frame(frame, expected):
    pose_buffer = PoseBuffer(NavigationSettings(pose="/p", fov=90, gimbal="/g", gimbal_frame=frame))
    pose_buffer.add_pose(SECOND, (0, 0, 100), make_quaternion(pitch=15, yaw=90))
    pose_buffer.add_gimbal_attitude(None, make_quaternion(pitch=45))
    assert project_image_centre(pose_buffer, 1) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("frame", ["level", "world"])
def test_frd_gimbal_angles_pitch_up_and_yaw_clockwise_from_north(frame):
    settings = {"gimbal": "/g", "gimbal_frame": frame, "gimbal_axes": "frd"}
    pose_buffer = PoseBuffer(NavigationSettings(pose="/p", fov=90, **settings))
    pose_buffer.add_pose(SECOND, (0, 0, 100), make_quaternion(yaw=90))
    pose_buffer.add_gimbal_attitude(SECOND, make_quaternion(pitch=-45, yaw=90))
    assert project_image_centre(pose_buffer, 1) == pytest.approx((100, 0), abs=1e-3)


def test_camera_offset_compensates_200_ms_of_clock_skew():
    def compute_error(offset):
        pose_buffer = make_pose_buffer(gimbal="/g", gimbal_frame="world", camera_offset=offset)
        for step in range(21):
            pose_buffer.add_gimbal_attitude(
                10 * SECOND + step * SECOND // 20, make_quaternion(pitch=80 + step)
            )
        return np.linalg.norm(project_image_centre(pose_buffer, 10.5 + 0.2) - (5, 0))

    assert compute_error(0.2) < 1e-6 < 4 < compute_error(0)


def test_origin_is_estimated_from_fixes_and_height_is_relative_to_elevation():
    pose_buffer = make_pose_buffer(fix="/fix", elevation=420)
    with pytest.raises(InputError, match="no valid fix"):
        project_image_centre(pose_buffer, 10)
    pose_buffer.add_fix(10 * SECOND, float("nan"), 0, 0)
    for step, outlier_offset in enumerate((0, 900, 0)):
        coordinates = to_degrees(ORIGIN, np.array([5 * step + outlier_offset, 0]))[0]
        pose_buffer.add_fix(10 * SECOND + step * SECOND // 2, *coordinates, 500)
    viewpoint = pose_buffer.get_viewpoint(10 * SECOND, 64, 64)
    assert to_metres(ORIGIN, np.array(viewpoint.origin))[0] == pytest.approx((0, 0), abs=0.01)
    assert viewpoint.position[2] == pytest.approx(80)


@pytest.mark.parametrize(
    ("settings", "seconds", "cause"),
    [
        ({}, 12, r"\+1.00 s from the nearest message on /pose"),
        ({"gimbal": "/g"}, 10, "no message received on /g"),
        ({"fov": 0}, 10, "no CameraInfo"),
    ],
)
def test_unavailable_viewpoint_reports_the_cause(settings, seconds, cause):
    with pytest.raises(InputError, match=cause):
        project_image_centre(make_pose_buffer(**settings), seconds)


def test_pose_is_not_interpolated_across_a_gap_or_a_bag_loop():
    pose_buffer = make_pose_buffer()
    pose_buffer.add_pose(20 * SECOND, (0, 0, 100), make_quaternion())
    with pytest.raises(InputError, match="gap"):
        project_image_centre(pose_buffer, 15)
    pose_buffer.add_pose(SECOND, (0, 0, 100), make_quaternion())
    assert not pose_buffer.try_get_viewpoint(10 * SECOND, 64, 64)


def test_get_viewpoint_waits_for_the_next_pose():
    pose_buffer = make_pose_buffer()
    threading.Timer(
        0.05, pose_buffer.add_pose, (12 * SECOND, (20, 0, 100), make_quaternion())
    ).start()
    assert (
        pose_buffer.get_viewpoint(11 * SECOND + SECOND // 2, 64, 64, timeout_seconds=30).position[0]
        == 15
    )


@given(st.floats(-80, 80), st.floats(-180, 180), st.floats(-9000, 9000), st.floats(-9000, 9000))
def test_rebased_viewpoint_projects_to_the_same_ground_position(latitude, longitude, east, north):
    origin = (latitude, longitude)
    other_origin = tuple(to_degrees(origin, np.array([east, north]))[0])
    local, pixel = make_viewpoint(30, -50, pitch=60), np.array([(600, 40)])
    rebased = rebase_viewpoint(
        Viewpoint(local.camera_model, local.position, local.rotation, origin), other_origin
    )
    ground_position = to_metres(origin, to_degrees(other_origin, rebased.project_to_ground(pixel)))
    assert ground_position == pytest.approx(local.project_to_ground(pixel), abs=0.02)


def test_one_degree_of_latitude_has_the_wgs84_length():
    assert to_metres((0, 0), np.array([1, 0]))[0] == pytest.approx((0, 110574.4), abs=0.1)

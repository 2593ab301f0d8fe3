import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ce_core.errors import InputError
from ce_core.geometry.camera_model import FISHEYE_MODEL, CameraModel
from ce_core.geometry.viewpoint import create_unit_grid
from flights import DISTORTED_CAMERA, PINHOLE_CAMERA, make_viewpoint

FISHEYE_CAMERA = CameraModel(
    640, 480, (300.0, 300.0, 322.0, 238.0), FISHEYE_MODEL, (0.02, -0.01, 0.003, 0.0)
)


def test_nadir_camera_maps_image_up_to_forward_and_image_right_to_right():
    viewpoint = make_viewpoint(
        10, 20, 100, yaw=90, camera_model=CameraModel.create_pinhole(200, 100, np.pi / 2)
    )
    ground = viewpoint.project_to_ground(np.array([(100, 50), (100, 0), (200, 50)]))
    assert ground == pytest.approx(np.array([(10, 20), (10, 70), (110, 20)]))
    assert viewpoint.gsd == pytest.approx(1)


def test_distortion_follows_the_plumb_bob_formula():
    camera_model = CameraModel(
        640, 480, (400.0, 400.0, 320.0, 240.0), "plumb_bob", (-0.2, 0.05, 0, 0, 0)
    )
    expected = 320 + 400 * 0.5 * (1 - 0.2 * 0.25 + 0.05 * 0.25**2)
    assert camera_model.project_rays(np.array([(1.0, 0, 2)]))[0] == pytest.approx((expected, 240))


@given(
    st.sampled_from([PINHOLE_CAMERA, DISTORTED_CAMERA, FISHEYE_CAMERA]),
    st.floats(0, 360),
    st.floats(50, 130),
    st.floats(5, 500),
)
def test_pixel_to_ground_projection_round_trips(camera_model, yaw, pitch, height):
    viewpoint = make_viewpoint(7, -3, height, yaw=yaw, pitch=pitch, camera_model=camera_model)
    pixels = create_unit_grid(9, 9) * viewpoint.image_size
    ground = viewpoint.project_to_ground(pixels)
    is_on_ground = np.isfinite(ground[:, 0])
    assert is_on_ground.sum() > 20
    assert viewpoint.project_to_pixels(ground[is_on_ground]) == pytest.approx(
        pixels[is_on_ground], abs=0.1
    )


def test_strong_distortion_does_not_project_distant_ground_into_the_image():
    camera_model = CameraModel(
        640, 480, (600.0, 600.0, 320.0, 240.0), "plumb_bob", (-0.2, 0, 0, 0, 0)
    )
    distant_points = np.column_stack([np.zeros(50), np.linspace(120, 500, 50)])
    assert (
        not make_viewpoint(0, 0, camera_model=camera_model)
        .get_visibility_mask(distant_points)
        .any()
    )


def test_pixels_above_the_horizon_project_to_nan():
    viewpoint = make_viewpoint(0, 0, pitch=5)
    assert np.isnan(viewpoint.project_to_ground(np.array([(320, 10)]))).all()
    assert np.isfinite(viewpoint.project_to_ground(np.array([(320, 470)]))).all()


def test_scaled_image_keeps_its_rays_and_cropped_image_is_rejected():
    assert DISTORTED_CAMERA.scale_to_size(256, 192).unproject_pixels(
        np.array([(10, 20)])
    ) == pytest.approx(DISTORTED_CAMERA.unproject_pixels(np.array([(20, 40)])))
    with pytest.raises(InputError, match="different aspect ratio"):
        DISTORTED_CAMERA.scale_to_size(512, 288)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(((0, 0, 0, 0),), "not calibrated"), (((1, 1, 0, 0), "omni", (0.1,)), "'omni'")],
)
def test_invalid_calibration_is_rejected(arguments, cause):
    with pytest.raises(InputError, match=cause):
        CameraModel(640, 480, *arguments)

import numpy as np
import pytest

from ce_core.formats.patch_file import KERNEL_KEY
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES, compute_image_statistics
from ce_detector.correction import apply_correction
from ce_detector.patching.methods.deblurring import estimate_blur_model
from ce_sim import faults
from ce_sim.airport import generate_airport


@pytest.fixture(scope="module")
def images():
    return [generate_airport(seed, 512).image for seed in range(2_000_300, 2_000_308)]


@pytest.mark.parametrize("degrees", [0, 35, 120])
def test_motion_blur_is_estimated_and_reduced(images, degrees):
    blurred = [faults.apply_motion_blur(image, 9, degrees) for image in images]
    blur_model = estimate_blur_model(blurred)
    assert np.hypot(blur_model.motion_blur_x, blur_model.motion_blur_y) == pytest.approx(9, abs=1)
    angle_error = (
        np.degrees(np.arctan2(-blur_model.motion_blur_y, blur_model.motion_blur_x)) - degrees
    )
    assert abs((angle_error + 90) % 180 - 90) < 6
    restored = apply_correction(blurred[0], {KERNEL_KEY: blur_model.compute_wiener_kernel(2)})
    blurred_error, restored_error = (
        np.square(image - images[0].astype(float)).mean() for image in (blurred[0], restored)
    )
    assert restored_error < 0.7 * blurred_error


def test_blank_and_tiny_frames_give_finite_results():
    blank = np.zeros((128, 128, 3), np.uint8)
    assert np.isfinite(estimate_blur_model([blank]).compute_wiener_kernel(2)).all()
    assert estimate_blur_model([blank[:9]]) is None
    assert np.isfinite(compute_image_statistics(blank[:1, :1])).all()


@pytest.mark.parametrize(
    ("statistic_name", "fault"),
    [
        ("contrast", lambda image: faults.add_haze(image, 0.6)),
        ("detail", lambda image: faults.apply_gaussian_blur(image, 2)),
        ("colour", faults.convert_to_greyscale),
    ],
)
def test_image_statistics_are_rotation_invariant_and_respond_to_faults(
    images, statistic_name, fault
):
    for image in images:
        statistics = compute_image_statistics(image)
        assert np.abs(compute_image_statistics(np.rot90(image)) - statistics).max() < 0.1
        decrease = statistics - compute_image_statistics(fault(image))
        assert decrease[IMAGE_STATISTIC_NAMES.index(statistic_name)] > 0.3

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import make_detections
from ce_core.geometry.boxes import compute_sizes
from ce_core.geometry.homography import ViewTransform, transform_boxes


@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3, -1])
def test_view_rotation_inverts_numpy_rot90(quarter_turns):
    image = np.zeros((60, 100))
    image[10:20, 30:70] = 1
    rotated = np.rot90(image, quarter_turns)
    rows, columns = rotated.nonzero()
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], float)
    matrix = ViewTransform(90 * quarter_turns).compute_homography(
        rotated.shape[1], rotated.shape[0]
    )
    assert transform_boxes(matrix, box).tolist() == [[30, 10, 70, 20]]


@given(st.floats(-360, 360))
def test_square_box_keeps_its_size_at_any_angle(degrees):
    mapped = transform_boxes(
        ViewTransform(degrees).compute_homography(300, 200), np.array([[10.0, 10, 50, 50]])
    )
    assert compute_sizes(mapped) == pytest.approx(40, abs=1e-3)


def test_homography_is_invariant_to_sign_and_scale():
    matrix, box = np.array([2, 0, 5, 0, 2, 7, 0, 0, 1.0]), np.array([[0.0, 0, 10, 10]])
    for factor in (1, -3):
        mapped = transform_boxes(
            ViewTransform(homography=tuple(factor * matrix)).compute_homography(50, 50), box
        )
        assert mapped[0] == pytest.approx([5, 7, 25, 27])


def test_objects_beyond_the_horizon_are_dropped():
    tilted = ViewTransform(homography=(1, 0, 0, 0, 1, 0, 0, 0.01, -1)).compute_homography(400, 400)
    objects = make_detections(([0, 0, 20, 20], "jet", 0.9), ([0, 300, 20, 320], "prop", 0.9))
    assert objects.apply_homography(tilted).names == ["prop"]

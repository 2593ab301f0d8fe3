import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ce_detector.tiling import plan_tiles


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(10, 600), st.integers(0, 99))
def test_every_object_is_untruncated_in_the_tile_that_reports_it(
    width, height, max_object_size, seed
):
    rng = np.random.default_rng(seed)
    sizes = np.minimum(rng.uniform(1, max_object_size, (200, 2)), (width, height))
    corners = rng.random((200, 2)) * ((width, height) - sizes)
    boxes = np.hstack([corners, corners + sizes])
    is_reported = np.zeros(200, bool)
    for tile in plan_tiles(width, height, max_object_size, core_size=640):
        origin = np.array([tile.x.start, tile.y.start] * 2)
        visible_boxes = boxes.clip(origin, [tile.x.stop, tile.y.stop] * 2)
        image_boxes, is_in_core = tile.to_image_coordinates(visible_boxes - origin)
        np.testing.assert_allclose(image_boxes[is_in_core], boxes[is_in_core], atol=1e-3)
        is_reported |= is_in_core
    assert is_reported.all()


def test_typical_frame_is_one_tile():
    assert len(plan_tiles(1280, 800, 200)) == 1

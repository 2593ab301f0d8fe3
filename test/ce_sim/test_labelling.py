import numpy as np
import pytest

from ce_core.geometry.boxes import compute_centres, compute_iou
from ce_sim.aircraft import GENERIC_AIRFRAMES, NAMED_AIRFRAMES
from ce_sim.labelling import compute_label_box, compute_oriented_rectangle
from ce_sim.planform import compute_outline


@pytest.mark.parametrize(
    "airframe",
    [*NAMED_AIRFRAMES.values(), *GENERIC_AIRFRAMES],
    ids=lambda airframe: airframe.variant,
)
def test_label_box_contains_the_airframe_and_matches_both_conventions(airframe):
    for rotation in np.exp(1j * np.radians(range(0, 360, 5))):
        rotated_shapes = (
            rotation * compute_outline(airframe),
            rotation * compute_oriented_rectangle(airframe),
        )
        points, corners = (
            np.column_stack([vertices.real, vertices.imag]) for vertices in rotated_shapes
        )
        box = compute_label_box(points, corners)
        tight_box, rectangle_box = (
            np.concatenate([vertices.min(0), vertices.max(0)]) for vertices in (points, corners)
        )
        assert (box[:2] <= tight_box[:2] + 1e-6).all()
        assert (box[2:] >= tight_box[2:] - 1e-6).all()
        assert min(compute_iou(box, tight_box), compute_iou(box, rectangle_box)) > 0.54
        assert compute_centres(box) == pytest.approx(corners.mean(0))

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import make_detections, make_observation
from ce_core.config.settings import ViewFusionSettings
from ce_core.protocols import Observation
from ce_fusion.static_cameras.box_fusion import create_box_fusion
from ce_fusion.static_cameras.voting import ViewEvidence

BOXES = [[x, y, x + 40, y + 40] for x in range(0, 400, 80) for y in (0, 100)]


def generate_detections(kind, rng):
    """All hazy views give low scores to the same four of the ten objects."""
    corners = rng.uniform((0, 200), (350, 350), (10, 2))
    false_positives = [([x, y, x + 40, y + 40], "prop", 0.99) for x, y in corners]
    if kind == "random":
        return false_positives
    scores = rng.uniform(0.9, 1, 10)
    if kind == "hazy":
        scores[:4] = rng.uniform(0.03, 0.3, 4)
    return [
        (box, "jet", score) for box, score in zip(BOXES, scores, strict=True)
    ] + false_positives * (kind == "false_positives")


def fuse_scenes(kinds, seed=0, box_fusion=None, scene_count=12):
    box_fusion, rng = box_fusion or create_box_fusion(), np.random.default_rng(seed)
    for stamp in range(scene_count):
        scene = [
            make_observation(view, *generate_detections(kind, rng), stamp_ns=stamp)
            for view, kind in zip("abcd", kinds, strict=True)
        ]
        vote = box_fusion.fuse_scene(
            [
                ViewEvidence.from_static_camera(observation, ViewFusionSettings())
                for observation in scene
            ]
        )
    return vote


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(0, 3))
def test_clear_view_outvotes_three_hazy_views_and_gets_no_labels_from_them(seed, clear_index):
    vote = fuse_scenes(["clear" if index == clear_index else "hazy" for index in range(4)], seed)
    labels, agreement = vote.compute_agreement()
    assert agreement.reliability.argmax() == clear_index
    assert {view_labels.view for view_labels in labels} == set("abcd") - {"abcd"[clear_index]}
    assert (
        [len(view_labels.objects.filter_by_score(0.5)) for view_labels in labels]
        == [10] * 3
        == [len(vote.fused_detections.filter_by_score(0.5))] * 3
    )


def test_view_with_random_detections_loses_its_weight():
    vote = fuse_scenes(["random", "clear", "clear", "clear"])
    assert vote.compute_agreement()[1].reliability[0] < 0.05
    assert (
        len(vote.fused_detections.filter_by_score(0.02))
        == len(vote.fused_detections.filter_by_score(0.85))
        == 10
    )


def test_false_positives_do_not_raise_reliability():
    labels, agreement = fuse_scenes(
        ["false_positives", "clear", "clear", "clear"]
    ).compute_agreement()
    assert np.ptp(agreement.reliability) < 0.03
    assert [len(view_labels.objects.filter_by_score(0.5)) for view_labels in labels] == [10] * 4


def test_second_loop_of_a_bag_repeats_the_first():
    box_fusion, kinds = create_box_fusion(), ["clear", "hazy", "hazy", "clear"]
    first, second = (
        fuse_scenes(kinds, box_fusion=box_fusion, scene_count=3).fused_detections for _ in range(2)
    )
    assert np.array_equal(first.class_scores, second.class_scores)


def test_paper_preset_weights_views_equally_and_includes_own_vote():
    vote = fuse_scenes(["clear", "clear", "clear", "hazy"], box_fusion=create_box_fusion("paper"))
    assert np.sort(vote.compute_agreement()[0][3].objects.scores) == pytest.approx(
        np.sort(vote.fused_detections.scores)
    )
    assert vote.count_consistent_detections().tolist() == [[36, 40], [0, 0], [0, 0]]


def test_view_neither_votes_nor_is_penalised_on_a_class_that_it_lacks():
    box_fusion = create_box_fusion()
    new_class_detections = make_detections(
        *((box, "new", 0.9) for box in BOXES), classes=("jet", "new")
    )
    for stamp in range(20):
        scene = [make_observation(view, stamp_ns=stamp) for view in "ab"]
        scene += [Observation(view, 0, stamp, 400, 400, new_class_detections) for view in "cd"]
        vote = box_fusion.fuse_scene(
            [
                ViewEvidence.from_static_camera(observation, ViewFusionSettings())
                for observation in scene
            ]
        )
    agreement = vote.compute_agreement()[1]
    assert vote.fused_detections.scores == pytest.approx([0.9] * 10)
    assert agreement.reliability.min() > 0.8 and not agreement.counts[:2].any()

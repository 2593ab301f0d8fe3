import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import CLASSES, make_detections, make_observation
from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import Detections
from ce_core.protocols import Observation
from ce_fusion.static_cameras.association import associate_boxes
from ce_fusion.static_cameras.voting import SceneVote, ViewEvidence

BOX = [100, 100, 160, 160]
SHIFTED = ViewFusionSettings(homography=(1, 0, 300, 0, 1, 0, 0, 0, 1))


def create_vote(*observations, **view_settings):
    return SceneVote(
        [
            ViewEvidence.from_static_camera(
                observation, view_settings.get(observation.view, ViewFusionSettings())
            )
            for observation in observations
        ]
    )


def generate_evidence(rng):
    evidence, positions = [], rng.uniform(0, 300, (8, 2))
    for view in "abcd":
        corners = positions[rng.integers(8, size=rng.integers(12))]
        corners = corners + rng.normal(0, 4, corners.shape)
        boxes = np.hstack([corners, corners + 50]).astype(np.float32)
        scores = rng.dirichlet(np.ones(4), len(boxes))[:, 1:].astype(np.float32)
        observation = Observation(view, 0, 0, 400, 400, Detections(boxes, scores, CLASSES))
        evidence.append(ViewEvidence(observation, np.eye(3), rng.uniform(0.1, 3)))
    return evidence


@given(st.integers(0, 10**6), st.floats(1e-3, 1e3))
def test_scores_are_bounded_and_invariant_to_view_order_and_weight_scale(seed, factor):
    rng = np.random.default_rng(seed)
    evidence = generate_evidence(rng)
    other = [
        ViewEvidence(entry.observation, entry.image_to_shared, entry.weight * factor)
        for entry in evidence
    ]
    rng.shuffle(other)
    expected, actual = SceneVote(evidence).fused_detections, SceneVote(other).fused_detections
    assert (expected.class_scores >= 0).all() and (expected.class_scores.sum(1) <= 1 + 1e-6).all()
    np.testing.assert_allclose(expected.class_scores, actual.class_scores, atol=1e-6)
    np.testing.assert_allclose(expected.boxes, actual.boxes, atol=1e-3)


@given(st.integers(0, 10**6))
def test_view_has_one_vote_per_object(seed):
    rng = np.random.default_rng(seed)
    corners, views = rng.uniform(0, 60, (40, 2)), rng.integers(3, size=40)
    objects = associate_boxes(np.hstack([corners, corners + 50]), rng.random(40), views)
    assert objects.min() == 0
    assert len(set(zip(objects, views, strict=True))) == 40


def test_two_classes_for_one_aircraft_yield_one_object():
    fused = create_vote(
        make_observation("a", (BOX, "jet", 0.9)),
        make_observation("b", ([104, 100, 164, 160], "prop", 0.3)),
    ).fused_detections
    assert fused.names == ["jet"]
    assert fused.class_scores[0] == pytest.approx([0.45, 0.15, 0])
    assert fused.boxes[0] == pytest.approx([101, 100, 161, 160])


def test_adjacent_aircraft_with_overlapping_boxes_stay_separate():
    pair = (BOX, "jet", 0.9), ([115, 100, 175, 160], "jet", 0.8)
    fused = create_vote(
        make_observation("a", *pair), make_observation("b", *pair[::-1])
    ).fused_detections
    assert fused.scores == pytest.approx([0.9, 0.8])
    assert fused.boxes[:, 0] == pytest.approx([100, 115])


def test_only_a_view_that_covers_an_object_votes_against_it():
    scene = make_observation("a", (BOX, "jet", 0.8)), make_observation("b")
    assert create_vote(*scene).fused_detections.scores == pytest.approx([0.4])
    assert create_vote(*scene, b=SHIFTED).fused_detections.scores == pytest.approx([0.8])


def test_labels_come_from_other_views_in_the_views_own_pixels():
    others = make_observation("a", (BOX, "jet", 0.9)), make_observation("b", (BOX, "jet", 0.7))
    rotated = make_observation("c", ([100, 240, 160, 300], "prop", 1.0), frame_number=7)
    labels, agreement = create_vote(
        *others, rotated, c=ViewFusionSettings(rotation=90)
    ).compute_agreement()
    assert (labels[2].view, labels[2].frame_number) == ("c", 7)
    assert labels[2].objects.class_scores[0] == pytest.approx([0.8, 0, 0])
    assert labels[2].objects.boxes[0] == pytest.approx([100, 240, 160, 300])
    assert agreement.counts[2].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_agreement_needs_more_than_one_reference_view():
    pair = make_observation("a", (BOX, "jet", 0.9)), make_observation("b")
    assert create_vote(*pair).compute_agreement()[0] == []
    labels, agreement = create_vote(*pair, make_observation("c"), c=SHIFTED).compute_agreement()
    assert not agreement.counts.any()
    assert not any(len(view_labels.objects) for view_labels in labels)


def test_classes_are_matched_by_name():
    other = Observation(
        "b", 0, 0, 400, 400, make_detections((BOX, "jet", 0.5), classes=("ship", "jet"))
    )
    fused = create_vote(make_observation("a", (BOX, "jet", 0.9)), other).fused_detections
    assert (fused.names, fused.scores[0]) == (["jet"], pytest.approx(0.7))


def test_empty_scene_fuses_to_no_detections():
    empty = create_vote(make_observation("a"), make_observation("b"), make_observation("c"))
    assert len(empty.fused_detections) == 0
    assert empty.compute_agreement()[1].counts.shape == (3, 3, 3)

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ce_core.detections import DEFAULT_MIN_SCORE, Detections

CLASSES = tuple("abcde")


def make_scored_detections(rows):
    rows = np.array(rows, np.float32).reshape(-1, len(CLASSES))
    return Detections(np.arange(4 * len(rows), dtype=np.float32).reshape(-1, 4), rows, CLASSES)


def test_clear_object_with_ambiguous_class_outranks_clutter():
    detections = make_scored_detections(
        [[0, 0.45, 0, 0, 0], [0.19, 0.19, 0.22, 0.19, 0.19], [0.03] * 5]
    )
    rescored = detections.rescore_for_output(DEFAULT_MIN_SCORE)
    assert rescored.names == ["c", "b"]
    assert rescored.scores == pytest.approx([0.84, 0.45], abs=0.01)


@given(st.integers(0, 10**6), st.integers(0, 20))
def test_rescoring_preserves_class_and_total_score(seed, count):
    detections = make_scored_detections(
        np.random.default_rng(seed).dirichlet([0.3] * 6, count)[:, 1:]
    )
    rescored = detections.rescore_for_output(0)
    originals = detections[(rescored.boxes[:, 0] // 4).astype(int)]
    assert len(rescored) == count and (np.diff(rescored.scores) <= 0).all()
    assert rescored.names == originals.names and (rescored.scores >= originals.scores - 1e-6).all()
    assert rescored.class_scores.sum(1) == pytest.approx(originals.class_scores.sum(1), abs=1e-5)


def test_derived_detections_preserve_an_additional_field():
    @dataclass(frozen=True, eq=False)
    class OrientedDetections(Detections):
        rotation_angles: np.ndarray

    base = make_scored_detections([[0.3, 0, 0, 0, 0], [0, 0.9, 0, 0, 0], [0.1, 0, 0, 0, 0]])
    oriented = OrientedDetections(base.boxes, base.class_scores, CLASSES, np.array([10, 20, 30]))
    derived = oriented.with_classes(("b", "a")).apply_homography(np.eye(3)).rescore_for_output(0.2)
    joined = Detections.concatenate([derived, derived[:1]])
    assert joined.rotation_angles.tolist() == [20, 10, 20]
    assert joined.names == ["b", "a", "b"]

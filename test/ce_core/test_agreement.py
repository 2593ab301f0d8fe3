import numpy as np

from builders import make_agreement_counts, make_detections
from ce_core.agreement import AgreementWindow, count_agreement
from ce_core.protocols import Labels

LEFT_HALF_FOOTPRINTS = np.stack([np.diag([1 / 200, 1 / 400, 1])] * 2)


def test_agreed_missed_and_extra_objects_are_counted_within_the_reference_coverage():
    first, second, third, uncovered = ([x, 0, x + 40, 40] for x in (0, 60, 120, 300))
    reference = make_detections((first, "jet", 0.9), (second, "jet", 0.9), (third, "prop", 0.9))
    detections = make_detections(
        (first, "jet", 0.9), (second, "prop", 0.9), (third, "prop", 0.3), (uncovered, "glider", 0.9)
    )
    counts = count_agreement(detections, Labels("v", 0, reference, LEFT_HALF_FOOTPRINTS))
    assert counts.tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 0]]


def test_window_drops_old_scenes_and_accepts_new_classes():
    window = AgreementWindow(2)
    for agreed in (1, 2, 4):
        window.add_counts(make_agreement_counts(agreed))
    assert window.totals["c"].tolist() == [[6, 14, 0]]
    window.add_counts(make_agreement_counts(3, classes=("prop", "jet")))
    assert window.totals["c"].tolist() == [[7, 13, 0], [3, 7, 0]]
    assert window.get_agreement_by_view() == {"a": 1, "b": 1, "c": 1 / 3}

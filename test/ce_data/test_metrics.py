from collections.abc import Sequence

import numpy as np
import pytest

from ce_core.detections import Detections
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_data.metrics import ClassMetrics, GroundTruth, evaluate_detections

CLASSES = ("plane", "ship", "tank")
A, B, C = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)


def make_detections(
    boxes: Sequence, labels: Sequence, scores: Sequence, classes: tuple[str, ...] = CLASSES
) -> Detections:
    class_scores = np.zeros((len(boxes), len(classes)), np.float32)
    class_scores[np.arange(len(boxes)), labels] = scores
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), class_scores, classes)


def make_ground_truth(boxes: Sequence, labels: Sequence) -> GroundTruth:
    return GroundTruth(np.array(boxes, np.float32).reshape(-1, 4), np.array(labels))


def test_ap_uses_all_detections_and_precision_only_confident_ones() -> None:
    detections = make_detections([A, C, B], [0, 0, 0], [0.9, 0.5, 0.2])
    scores = evaluate_detections([detections], [make_ground_truth([A, B], [0, 0])], CLASSES)
    plane = scores.classes["plane"]
    assert plane.ap50 == scores.map50 == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert (plane.precision, plane.recall, plane.objects) == (0.5, 0.5, 2)


def test_classes_match_by_name() -> None:
    detections = make_detections([A, B, C], [2, 0, 1], [0.9] * 3, ("ship", "car", "plane"))
    scores = evaluate_detections([detections], [make_ground_truth([A, B], [0, 1])], CLASSES)
    assert scores.map50 == 1
    assert scores.classes["tank"] == ClassMetrics(0, 0, 0, 0)


def test_no_detections_or_no_objects_give_zero_map() -> None:
    assert (
        evaluate_detections(
            [Detections.create_empty(CLASSES)], [make_ground_truth([A], [0])], CLASSES
        ).map50
        == 0
    )
    assert (
        evaluate_detections(
            [make_detections([A], [0], [0.9])], [make_ground_truth([], [])], CLASSES
        ).map50
        == 0
    )
    assert evaluate_detections([], [], CLASSES).map50 == 0


def test_detections_per_image_are_not_capped() -> None:
    boxes = [(20 * i, 0, 20 * i + 10, 10) for i in range(600)]
    detections = make_detections(boxes, [0] * 600, [0.9] * 600)
    assert (
        evaluate_detections([detections], [make_ground_truth(boxes, [0] * 600)], CLASSES).map50 == 1
    )


@pytest.mark.parametrize("seed", range(25))
def test_ap_agrees_with_pycocotools(seed: int) -> None:
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    rng = np.random.default_rng(seed)

    def make_random_boxes(count: int) -> np.ndarray:
        # A coarse grid and few score values make ties, and overlaps of exactly 0.5, common.
        corner = rng.integers(0, 4, (count, 2))
        return np.hstack([corner, corner + rng.integers(2, 5, (count, 2))]).astype(np.float32)

    truths = [
        GroundTruth(make_random_boxes(n), rng.integers(0, 3, n), rng.random(n) < 0.15)
        for n in rng.integers(0, 25, 6)
    ]
    detections = [
        make_detections(
            list(make_random_boxes(n)), list(rng.integers(0, 3, n)), list(rng.integers(1, 6, n) / 5)
        )
        for n in (0, 300, *rng.integers(0, 30, 4))
    ]
    coco_truth, coco_detections = coco.COCO(), coco.COCO()
    coco_truth.dataset = create_coco_document(
        CLASSES, [CocoImage("", 9, 9, truth.boxes, truth.labels) for truth in truths]
    )
    crowds = np.concatenate([np.asarray(truth.crowd) for truth in truths])
    for annotation, crowd in zip(coco_truth.dataset["annotations"], crowds, strict=True):
        annotation["iscrowd"] = int(crowd)
    coco_detections.dataset = create_coco_document(
        CLASSES,
        [CocoImage("", 9, 9, frame.boxes, frame.labels, frame.scores) for frame in detections],
    )
    coco_truth.createIndex()
    coco_detections.createIndex()
    reference = cocoeval.COCOeval(coco_truth, coco_detections, "bbox")
    reference.params.iouThrs = np.array([0.5])
    reference.params.maxDets = [1000]
    reference.params.areaRng = [[0, 1e10]]
    reference.evaluate()
    reference.accumulate()
    expected = reference.eval["precision"][0, :, :, 0, 0].mean(0)

    scores = evaluate_detections(detections, truths, CLASSES)
    assert [scores.classes[name].ap50 for name in CLASSES] == pytest.approx(expected, abs=1e-9)
    assert scores.map50 == pytest.approx(expected.mean())

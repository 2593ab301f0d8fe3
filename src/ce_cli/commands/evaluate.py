"""`ce eval`: prints the metrics of a detector or a classifier."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from ce_classifier.classifier import Classifier
from ce_classifier.evaluation import (
    ClassificationMetrics,
    evaluate_classifier,
    load_evaluation_split,
)
from ce_cli.batch import collect_input_errors
from ce_cli.output import (
    create_table,
    print_json,
    print_result,
    print_status,
    stdout_console,
    track_progress,
)
from ce_core.detections import CONFIDENT_SCORE
from ce_core.formats.tensor_file import read_kind
from ce_data.datasets import select_evaluation_split
from ce_data.datasets.labelled_splits import SplitLoader
from ce_data.metrics import DetectionMetrics
from ce_detector import Detector
from ce_detector.evaluation import detect_dataset


def run_eval(
    model_path: Path,
    dataset_path: Path,
    scale: float | None,
    device: str,
    *,
    ignore_type: bool,
    as_json: bool,
) -> None:
    with collect_input_errors() as on_error:
        if read_kind(model_path) == "classifier":
            classifier = Classifier.load(model_path, device=device)
            images = load_evaluation_split(dataset_path, classifier.model.spec.classes)
            accuracy = evaluate_classifier(classifier, images, on_error, track_scoring)
            if as_json:
                print_json(asdict(accuracy))
            else:
                print_classification_metrics(accuracy)
            return
        detector = Detector.load(model_path, scale, device=device)
        loader = SplitLoader(on_error, print_status)
        if ignore_type:
            dataset = loader.load_split(dataset_path, select_evaluation_split(dataset_path))
        else:
            dataset = loader.load_evaluation_split(dataset_path, detector.classes)
        results = detect_dataset(detector, dataset, on_error, track_scoring)
        metrics, type_accuracy = (
            results.compute_class_agnostic_metrics()
            if ignore_type
            else (results.compute_metrics(), None)
        )
        if as_json:
            document = asdict(metrics) | {"images": len(results.samples)}
            print_json(document | {"type_accuracy": type_accuracy} if ignore_type else document)
            return
        print_detection_metrics(metrics)
        if type_accuracy is not None:
            print_result(f"{type_accuracy:.1%} of the detected objects have the correct type")


def track_scoring[T](items: Sequence[T]) -> Iterable[T]:
    return track_progress(items, "scoring")


def print_detection_metrics(metrics: DetectionMetrics) -> None:
    rows = [
        (name, row.objects, *(f"{100 * x:.1f}" for x in (row.precision, row.recall, row.ap50)))
        for name, row in metrics.classes.items()
        if row.objects
    ]
    stdout_console.print(create_table(["class", "objects", "precision", "recall", "AP50"], rows))
    print_result(
        f"mAP50 {100 * metrics.map50:.1f} (precision and recall at score {CONFIDENT_SCORE})"
    )


def print_classification_metrics(metrics: ClassificationMetrics) -> None:
    rows = [
        (name, row.images, f"{100 * row.accuracy:.1f}") for name, row in metrics.classes.items()
    ]
    stdout_console.print(create_table(["class", "images", "accuracy"], rows))
    print_result(f"accuracy {100 * metrics.accuracy:.1f}")

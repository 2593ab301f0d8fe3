"""`ce train`: trains a detector or a classifier, and prints its validation metrics."""

from collections.abc import Iterable, Sequence

import typer

from ce_classifier.classifier import Classifier
from ce_classifier.evaluation import evaluate_classifier
from ce_classifier.preparation import prepare_classifier_training
from ce_cli.batch import collect_input_errors
from ce_cli.commands.evaluate import (
    print_classification_metrics,
    print_detection_metrics,
    track_scoring,
)
from ce_cli.output import format_file_size, open_progress_bar, print_result, print_status
from ce_core.formats.classifier_file import ClassifierModel
from ce_core.formats.model_file import Model
from ce_core.output_kinds import TRAINED_CLASSIFIER, TRAINED_DETECTOR
from ce_core.outputs import claim_output_file
from ce_data.datasets.classification import find_classification_splits
from ce_data.datasets.labelled_splits import SplitLoader
from ce_detector import Detector
from ce_detector.evaluation import detect_dataset
from ce_detector.training.preparation import prepare_detector_training
from ce_models.runtimes.eager import resolve_torch_device
from ce_models.training.job import TrainingJob, TrainingOptions


def run_train(options: TrainingOptions) -> None:
    def track_until_deadline[T](items: Sequence[T]) -> Iterable[T]:
        return options.iterate_until_deadline(track_scoring(items))

    resolve_torch_device(options.device)  # rejects an unavailable device before any data is read
    class_splits = find_classification_splits(options.dataset_path)
    kind = TRAINED_CLASSIFIER if class_splits else TRAINED_DETECTOR
    inputs = [options.dataset_path, options.validation_path]
    inputs += [options.backbone_path, options.initial_model_path]
    with claim_output_file(options.output_path, kind, inputs), collect_input_errors() as on_error:
        try:
            if class_splits:
                classifier_job, images = prepare_classifier_training(options, class_splits)
                classifier_model = _run_job(classifier_job)
                if images:
                    classifier = Classifier(classifier_model, device=options.device)
                    metrics = evaluate_classifier(
                        classifier, images, on_error, track_until_deadline
                    )
                    print_classification_metrics(metrics)
            else:
                job, dataset = prepare_detector_training(
                    options, SplitLoader(on_error, print_status)
                )
                model = _run_job(job)
                if dataset:
                    detector = Detector(model, device=options.device)
                    results = detect_dataset(detector, dataset, on_error, track_until_deadline)
                    print_detection_metrics(results.compute_metrics())
        except TimeoutError:
            print_status(
                f"--minutes {options.time_limit_minutes:g} left no time to evaluate on "
                f"{options.validation_path or options.dataset_path}; run `ce eval`"
            )


def _run_job[AnyModel: (Model, ClassifierModel)](job: TrainingJob[AnyModel]) -> AnyModel:
    print_status(job.description)
    try:
        with open_progress_bar() as update_progress:
            model = job.train_and_save(print_status, update_progress)
    except KeyboardInterrupt:
        can_resume = job.options.checkpoint_path.exists()
        print_status("interrupted; run the same command to resume" if can_resume else "interrupted")
        raise typer.Exit(130) from None
    print_result(f"wrote {job.options.output_path} ({format_file_size(job.options.output_path)})")
    return model

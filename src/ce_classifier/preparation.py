"""Derives a classifier's training job from the user's options and the data set."""

from dataclasses import replace
from functools import partial

from ce_classifier.batches import choose_input_size
from ce_classifier.evaluation import load_evaluation_split
from ce_classifier.network import ARCHITECTURES
from ce_classifier.training import DEFAULT_CONFIG, train_classifier
from ce_core.errors import InputError
from ce_core.formats.classifier_file import ClassifierModel, ClassifierSpec
from ce_data.datasets.classification import ClassificationDataset, select_split
from ce_models.runtimes.eager import resolve_torch_device
from ce_models.training.job import TrainingJob, TrainingOptions


def prepare_classifier_training(
    options: TrainingOptions, splits: dict[str, ClassificationDataset]
) -> tuple[TrainingJob[ClassifierModel], ClassificationDataset | None]:
    """Returns the job, and the validation data set if there is one."""
    path = options.dataset_path
    dataset = select_split(splits, path, for_evaluation=False)
    if options.initial_model_path:
        raise InputError(f"{path}: holds no boxes, and --from is for detectors")
    if len(dataset.classes) < 2:
        raise InputError(f"{path}: a classifier needs two classes, not {dataset.classes[0]}")
    spec = ClassifierSpec(
        options.architecture or ARCHITECTURES[0], dataset.classes, choose_input_size(dataset)
    )
    validation_dataset = None
    if options.validation_path:
        validation_dataset = load_evaluation_split(options.validation_path, spec.classes)
    elif splits.keys() & {"val", "test"}:
        validation_dataset = select_split(splits, path).with_classes(spec.classes, path)
    device = resolve_torch_device(options.device)
    config = replace(DEFAULT_CONFIG, seed=options.seed)
    config = config.with_batch_size(options.batch_size or config.batch_size)
    train_model = partial(
        train_classifier,
        dataset,
        spec,
        config=config,
        device=device,
        backbone_path=options.backbone_path,
    )
    description = (
        f"{len(dataset)} images, {len(spec.classes)} classes; {spec.architecture} classifier "
        f"at {spec.size} pixels; on {device}"
    )
    evaluation_seconds = (
        _estimate_evaluation_seconds(validation_dataset, spec) if validation_dataset else 0
    )
    return TrainingJob(options, description, train_model, evaluation_seconds), validation_dataset


def _estimate_evaluation_seconds(dataset: ClassificationDataset, spec: ClassifierSpec) -> float:
    """5 s for compilation, then 1.5 ms per image at 64x64 pixels, proportional to the area."""
    return 5 + len(dataset) * 1.5e-3 * (spec.size / 64) ** 2

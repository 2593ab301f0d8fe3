"""Derives a detector's training job from the user's options and the data set."""

from dataclasses import replace
from functools import partial

from ce_core.errors import InputError
from ce_core.formats.model_file import Model, ModelSpec
from ce_data.datasets import Dataset, list_splits
from ce_data.datasets.labelled_splits import SplitLoader
from ce_detector.training.loop import train_detector
from ce_detector.training.plan import (
    DEFAULT_ARCHITECTURE,
    choose_model_spec,
    choose_training_config,
)
from ce_models.runtimes.eager import resolve_torch_device
from ce_models.training.job import TrainingJob, TrainingOptions


def prepare_detector_training(
    options: TrainingOptions, loader: SplitLoader
) -> tuple[TrainingJob[Model], Dataset | None]:
    """Returns the job, and the validation data set if there is one."""
    dataset = loader.load_split(options.dataset_path, "train")
    validation_path = options.validation_path
    if not validation_path and "val" in list_splits(options.dataset_path):
        validation_path = options.dataset_path
    validation_dataset = (
        loader.load_evaluation_split(validation_path, dataset.classes) if validation_path else None
    )
    initial_model = Model.load(options.initial_model_path) if options.initial_model_path else None
    spec = _choose_spec(options, dataset, initial_model.spec if initial_model else None)
    device = resolve_torch_device(options.device)
    config = choose_training_config(spec, device, options.batch_size)
    config = replace(config, zoom_range=options.zoom_range, seed=options.seed)
    train_model = partial(
        train_detector,
        dataset,
        spec,
        config=config.for_fine_tuning() if initial_model else config,
        device=device,
        backbone_path=options.backbone_path,
        initial_model=initial_model,
    )
    description = (
        f"{len(dataset.samples)} images, {len(spec.classes)} classes; {spec.architecture} model "
        f"with {spec.stages} stages, scale {spec.scale}, anchors {spec.anchors}; on {device}"
    )
    evaluation_seconds = (
        _estimate_evaluation_seconds(validation_dataset, spec) if validation_dataset else 0
    )
    return TrainingJob(options, description, train_model, evaluation_seconds), validation_dataset


def _choose_spec(
    options: TrainingOptions, dataset: Dataset, initial_spec: ModelSpec | None
) -> ModelSpec:
    architecture, scale = options.architecture or DEFAULT_ARCHITECTURE, options.scale
    if initial_spec:
        if options.architecture or options.backbone_path:
            raise InputError(
                f"--from {options.initial_model_path} determines the architecture and the "
                "backbone, so --arch and --backbone must be omitted"
            )
        architecture = initial_spec.architecture
        scale = scale or initial_spec.compute_scale(options.gsd) or None
    return replace(choose_model_spec(dataset, architecture, scale, initial_spec), gsd=options.gsd)


def _estimate_evaluation_seconds(dataset: Dataset, spec: ModelSpec) -> float:
    """A conservative estimate for two cores: compilation, then image decoding and inference."""
    megapixels = sum(sample.width * sample.height for sample in dataset.samples) / 1e6
    compile_seconds, seconds_per_megapixel = (
        (15, 5.0) if spec.architecture == "paper" else (4, 0.15)
    )
    return compile_seconds + megapixels * (0.02 + seconds_per_megapixel * spec.scale**2)

"""Pruning tasks: the model-specific operations for classifiers and detectors."""

from pathlib import Path
from typing import Any

from ce_core.errors import InputError
from ce_core.formats.classifier_file import ClassifierModel, ClassifierSpec
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model, ModelSpec
from ce_core.formats.patch_file import CORRECTION_KEYS, TAUGHT_PATCH_TYPE
from ce_core.formats.tensor_file import Tensors, read_kind
from ce_pruning.tasks.classification import ClassificationTask
from ce_pruning.tasks.detection import DetectionTask
from ce_pruning.tasks.task import PruningTask

__all__ = ["PruningTask", "create_task", "load_task"]


def load_task(path: Path, device: str, thread_count: int) -> PruningTask:
    """Load a model file. A detector's statistics, sensor and class patches are merged into it."""
    if read_kind(path) == "classifier":
        classifier = ClassifierModel.load(path)
        return ClassificationTask(classifier.spec, classifier.tensors, device, thread_count)
    model = Model.load(path)
    model.spec.require_trainable()
    for patch in model.get_patches(TAUGHT_PATCH_TYPE):
        raise InputError(
            f"{path}: pruning would lose the taught class {patch.class_name}; "
            "prune the model without that patch, and teach the result"
        )
    patched = {**model.weights, CLASS_WEIGHTS_KEY: model.class_weights}
    tensors = {name: patched[name].astype(base.dtype) for name, base in model.tensors.items()}
    return DetectionTask(model.spec, tensors, device, thread_count, model.image_correction)


def create_task(
    metadata: dict[str, Any], tensors: Tensors, device: str, thread_count: int
) -> PruningTask:
    """Rebuild a task from the result of `PruningTask.to_parts`."""
    if metadata["kind"] == ClassificationTask.kind:
        return ClassificationTask(
            ClassifierSpec.from_json(metadata["spec"]), tensors, device, thread_count
        )
    network_tensors = {
        name: tensor for name, tensor in tensors.items() if name not in CORRECTION_KEYS
    }
    correction = {name: tensors[name] for name in CORRECTION_KEYS if name in tensors}
    return DetectionTask(
        ModelSpec.from_json(metadata["spec"]), network_tensors, device, thread_count, correction
    )

"""Trains a taught patch: a specialist detector for one class, from a few boxes.

The specialist starts as a copy of the model's neck, RPN and RoI head, and only this copy is
trained. The base layers do not change, so there is no catastrophic forgetting.
"""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from ce_core.detections import CONFIDENT_SCORE, DEFAULT_MIN_SCORE, Detections
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY
from ce_core.formats.patch_file import CLASS_SUPPRESSION_KEY, TAUGHT_PATCH_TYPE, Patch
from ce_core.geometry.boxes import compute_sizes
from ce_core.geometry.matching import find_best_overlaps
from ce_data.datasets import Dataset
from ce_detector.detector import Detector
from ce_detector.network.ensemble import create_specialist_spec
from ce_detector.training.calibration import calibrate_detector
from ce_detector.training.crops import (
    Crop,
    CropSampler,
    LabelledImage,
    create_relabelled_images,
    jitter_colour,
    stack_crop_images,
)
from ce_detector.training.plan import limit_zoom_range
from ce_detector.training.tuning import FineTuner, to_patch_arrays

_LEARNING_RATE, _ROW_LEARNING_RATE = 1e-3, 1e-2
_BATCH_SIZES = 4, 2  # crops from the positive and from the negative images
_ZOOM_RANGE = 0.4
_SHARED_LAYER_NAMES = ("appearance", ".norm.")
"""Layers outside the backbone that stay shared with the base detector. `appearance` is most of the
head's size. Shared BatchNorm layers follow the view's statistics patches."""
_MIN_CONFUSED_CLASS_OBJECTS = 10
_MIN_MATCH_IOU = 0.3


def train_specialist(
    detector: Detector,
    class_name: str,
    positive_dataset: Dataset,
    negative_dataset: Dataset | None,
    *,
    get_progress: Callable[[int], float],
    seed: int = 0,
) -> Patch:
    """`positive_dataset` has the boxes of `class_name`. `negative_dataset` shows other objects,
    which the specialist must not detect."""
    classes, model = create_specialist_spec(detector.model.spec, class_name).classes, detector.model
    positive_images, negative_images = (
        create_relabelled_images(dataset, classes, detector.scale, model.image_correction)
        if dataset
        else []
        for dataset in (positive_dataset, negative_dataset)
    )
    return train_specialist_on_images(
        detector, class_name, positive_images, negative_images, get_progress=get_progress, seed=seed
    )


def train_specialist_on_images(
    detector: Detector,
    class_name: str,
    positive_images: list[LabelledImage],
    negative_images: list[LabelledImage],
    *,
    get_progress: Callable[[int], float],
    seed: int = 0,
) -> Patch:
    """The images must already have the image correction of `detector`, and labels that index the
    classes of `create_specialist_spec`."""
    model = detector.model
    spec = create_specialist_spec(model.spec, class_name)
    class_index = spec.classes.index(class_name)
    untaught_detector = detector.with_model(
        model.without_patches([patch.id for patch in model.get_patches(TAUGHT_PATCH_TYPE)])
    )
    image_detections = [
        image.run_detector(untaught_detector).filter_by_score(DEFAULT_MIN_SCORE)
        for image in positive_images
    ]

    boxes = np.concatenate([image.boxes[image.labels == class_index] for image in positive_images])
    context_size = 1.4 * np.median(compute_sizes(boxes).max(1)) * detector.scale
    create_sampler = partial(
        CropSampler,
        scale=detector.scale,
        zoom_range=limit_zoom_range(spec, _ZOOM_RANGE),
        crop_size=min(max(32 * math.ceil(context_size / 32), 160), 320),
        seed=seed,
        colour_transform=_randomize_colour,
    )
    confusion_rates = _measure_confusion_rates(class_index, positive_images, image_detections)
    sampling_weights = np.append(0.3 / len(confusion_rates) + 0.7 * confusion_rates, 0)
    sampling_weights[class_index] = 1
    image_groups = [
        list(map(partial(_add_pseudo_labels, class_index), positive_images, image_detections))
    ]
    image_groups += [negative_images] if negative_images else []
    samplers = [
        create_sampler(images, batch_size=batch_size, class_weights=sampling_weights)
        for images, batch_size in zip(image_groups, _BATCH_SIZES, strict=False)
    ]
    confusion_weights = _compute_confusion_weights(
        confusion_rates, list(itertools.chain(*image_groups)), model.spec.classes, class_name
    )

    def get_batch(step: int) -> list[Crop]:
        return [crop for sampler in samplers for crop in sampler[step]]

    class_weights = np.pad(
        model.tensors[CLASS_WEIGHTS_KEY], ((0, len(spec.classes) - len(model.spec.classes)), (0, 0))
    )
    tensors = {**model.weights, CLASS_WEIGHTS_KEY: class_weights}
    tuner = FineTuner(spec, tensors, device=detector.device, threads=detector.threads, seed=seed)
    network = tuner.network
    state = network.state_dict(keep_vars=True)
    head_tensors = {
        name: tensor for name, tensor in state.items() if not network.is_in_backbone(name)
    }
    limits = {name: head_tensors.pop(name) for name in list(head_tensors) if name.endswith("limit")}
    trainable = {
        name: tensor
        for name, tensor in head_tensors.items()
        if isinstance(tensor, nn.Parameter)
        and not any(shared_name in name for shared_name in _SHARED_LAYER_NAMES)
    }
    layer_parameters = [
        parameter for name, parameter in trainable.items() if name != CLASS_WEIGHTS_KEY
    ]
    tuner.train_parameters(
        [(layer_parameters, _LEARNING_RATE), ([network.rows], _ROW_LEARNING_RATE)],
        get_batch,
        get_progress,
    )
    calibrate_detector(
        network, (stack_crop_images(get_batch(step), tuner.device) for step in range(4))
    )
    patch_tensors = to_patch_arrays(trainable | limits) | {CLASS_SUPPRESSION_KEY: confusion_weights}
    return Patch(
        TAUGHT_PATCH_TYPE, model.base_id, model.base_backbone_id, patch_tensors, class_name
    )


def _add_pseudo_labels(
    class_index: int, image: LabelledImage, detections: Detections
) -> LabelledImage:
    """Add `detections` of unlabelled base-class objects, so that they are not trained as
    background."""
    is_unlabelled = find_best_overlaps(detections.boxes, image.boxes)[1] < _MIN_MATCH_IOU
    detections = detections[is_unlabelled & (detections.labels != class_index)]
    return replace(
        image,
        boxes=np.concatenate([image.boxes, detections.boxes]),
        labels=np.concatenate([image.labels, detections.labels]),
        crowd=np.concatenate([image.crowd, detections.scores < CONFIDENT_SCORE]),
    )


def _compute_confusion_weights(
    confusion_rates: np.ndarray,
    images: list[LabelledImage],
    classes: tuple[str, ...],
    class_name: str,
) -> np.ndarray:
    """For each base class, the fraction of its score that the specialist may take over.

    It is the confusion rate, reduced if `images` have too few objects of that class for the
    specialist to learn the difference.
    """
    labels = np.concatenate([image.labels[~image.crowd] for image in images])
    counts = np.bincount(labels, minlength=len(classes))[: len(classes)]
    for name, rate, count in zip(classes, confusion_rates, counts, strict=True):
        if rate > 0.5 and count < _MIN_CONFUSED_CLASS_OBJECTS and name != class_name:
            logging.getLogger(__name__).warning(
                f"note: the model classifies {class_name} as {name}; reclassifying these objects "
                f"requires at least {_MIN_CONFUSED_CLASS_OBJECTS} examples of {name}, "
                f"but the images have {count}"
            )
    return (confusion_rates * (counts / _MIN_CONFUSED_CLASS_OBJECTS).clip(max=1) ** 2).astype(
        np.float32
    )


def _measure_confusion_rates(
    class_index: int, images: list[LabelledImage], image_detections: list[Detections]
) -> np.ndarray:
    """For each base class, a rate from 0 to 1. It is 1 if the model assigns that class to at least
    half of the examples."""
    score_sums, example_count = np.zeros(len(image_detections[0].classes), np.float32), 0
    for image, detections in zip(images, image_detections, strict=True):
        match_indices, ious = find_best_overlaps(
            image.boxes[image.labels == class_index], detections.boxes
        )
        score_sums += detections.class_scores[match_indices[ious >= _MIN_MATCH_IOU]].sum(0)
        example_count += len(match_indices)
    return (2 * score_sums / example_count).clip(max=1)


def _randomize_colour(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Strong colour augmentation, because a few examples cover only a few colours."""
    if rng.random() < 0.5:
        image = np.ascontiguousarray(image[..., rng.permutation(3)])
        image = 255 - image if rng.random() < 0.3 else image
    return jitter_colour(jitter_colour(image, rng), rng)

"""Derives the input scale, anchors, backbone depth and crop size from the labelled boxes."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from ce_core.formats.model_file import ModelSpec
from ce_core.geometry.boxes import compute_areas, compute_sizes
from ce_data.datasets import Dataset
from ce_models.training.schedule import TrainingConfig

DEFAULT_ARCHITECTURE = "mobile"

# Target object sizes, in network pixels. Smaller objects lose accuracy, and larger ones only add
# inference time.
_SMALL_OBJECT_PIXELS = 20
_MEDIAN_OBJECT_PIXELS = 40
_MAX_SCALE = 2.0
# The factor by which objects may be smaller than the target sizes at stride 8.
_MAX_UNDERSAMPLING = 1.3


@dataclass(frozen=True)
class _ArchitectureDefaults:
    config: TrainingConfig = field(default_factory=TrainingConfig)
    gpu_batch_size: int | None = None
    """Overrides `config.batch_size` on a GPU."""
    roi_count: int = 32
    """RoIs for each training crop."""
    supports_stride_4: bool = False
    three_stage_max_object_pixels: float = -math.inf
    """If 99% of the objects are at most this long, the backbone has three stages, not four."""


_DEFAULTS_BY_ARCHITECTURE = {
    # MobileNetV4 needs higher learning rates than a ResNet, and larger batches to fill a GPU.
    "mobile": _ArchitectureDefaults(
        TrainingConfig(backbone_learning_rate=1.5e-3, head_learning_rate=3e-3),
        gpu_batch_size=32,
        supports_stride_4=True,
    ),
    # Small objects do not need the fourth stage, which holds 3/4 of the weights.
    "fast": _ArchitectureDefaults(three_stage_max_object_pixels=128),
    # The fourth stage is the RoI head, which makes each RoI expensive.
    "paper": _ArchitectureDefaults(roi_count=8, three_stage_max_object_pixels=math.inf),
}


def _get_defaults(architecture: str) -> _ArchitectureDefaults:
    """An unknown `architecture` is rejected later, when the network is built."""
    return _DEFAULTS_BY_ARCHITECTURE.get(architecture, _ArchitectureDefaults())


def choose_model_spec(
    dataset: Dataset, architecture: str, scale: float | None, initial_spec: ModelSpec | None = None
) -> ModelSpec:
    """With `initial_spec`, the result keeps its stage count and stride."""
    defaults = _get_defaults(architecture)
    boxes = np.concatenate([sample.boxes[~sample.crowd] for sample in dataset.samples])
    sides = np.sqrt(compute_areas(boxes))
    small_side, median_side = np.percentile(sides, [5, 50])
    target_scale = float(
        max(_SMALL_OBJECT_PIXELS / small_side, _MEDIAN_OBJECT_PIXELS / median_side)
    )
    # A feature map at stride 4 costs far less than enlarging the image twofold.
    is_undersampled = target_scale > _MAX_UNDERSAMPLING * (scale or 1.0)
    if initial_spec:
        uses_stride_4 = initial_spec.stride == 4
    else:
        uses_stride_4 = defaults.supports_stride_4 and is_undersampled
    if scale is None:
        scale = min(max(target_scale / 2, 1) if uses_stride_4 else target_scale, _MAX_SCALE)
        scale = float(f"{scale:.2g}")
    min_anchor, max_anchor = np.percentile(sides * scale, [5, 98])
    anchors = tuple(round(float(side), 1) for side in np.geomspace(min_anchor, max_anchor, 3))
    long_sides = compute_sizes(boxes).max(1) * scale
    has_small_objects = np.percentile(long_sides, 99) <= defaults.three_stage_max_object_pixels
    stages = initial_spec.stages if initial_spec else (3 if has_small_objects else 4)
    max_object_size = float(round(1.25 * float(np.percentile(long_sides, 99.9))))
    stride = 4 if uses_stride_4 else 0
    return ModelSpec(
        architecture, stages, dataset.classes, scale, anchors, max_object_size, stride=stride
    )


def choose_training_config(
    spec: ModelSpec, device: torch.device, batch_size: int | None
) -> TrainingConfig:
    defaults = _get_defaults(spec.architecture)
    device_batch_size = defaults.gpu_batch_size if device.type == "cuda" else None
    return defaults.config.with_batch_size(
        batch_size or device_batch_size or defaults.config.batch_size
    )


def choose_crop_size(spec: ModelSpec) -> int:
    """Return the side of a training crop, in which most large objects fit with some context."""
    return min(max(32 * math.ceil(1.5 * spec.anchors[-1] / 32), 192), 512)


def choose_roi_count(spec: ModelSpec) -> int:
    return _get_defaults(spec.architecture).roi_count


def is_scale_sensitive(spec: ModelSpec) -> bool:
    """Whether object size distinguishes classes, so that augmentation must preserve scale.

    This holds if the ground sample distance is known, or if all objects have similar sizes.
    """
    return bool(spec.gsd) or spec.anchors[-1] <= 4 * spec.anchors[0]


def limit_zoom_range(spec: ModelSpec, zoom_range: float) -> float:
    return 0.03 if is_scale_sensitive(spec) else zoom_range

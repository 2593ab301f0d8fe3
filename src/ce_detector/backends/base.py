"""The interface to everything that depends on the kind of model, and shared post-processing.

Pre-processing and post-processing each have two forms. The NumPy form runs on every frame and
must not import torch. The torch form, named `*_tensor` or `*_tensors`, is traced for ONNX export.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ce_core.detections import Detections
from ce_core.formats.model_file import Model
from ce_core.geometry.boxes import compute_nms_indices
from ce_detector.tiling import Tile
from ce_models.runtimes import Program, Runtime, open_runtime

if TYPE_CHECKING:
    from torch import Tensor, nn

DUPLICATE_IOU = 0.45
"""Two boxes with a higher IoU are treated as the same object, whatever their classes."""


@dataclass(frozen=True, eq=False)
class NetworkOutputs:
    """The regions of interest (RoIs) of one frame, from all its tiles, before classification."""

    boxes: np.ndarray
    """(N, 4) in image pixels."""
    features: np.ndarray
    """(N, F) inputs of the final classification layer."""
    specialist_outputs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    """For each taught patch, its (M, 4) boxes and (M, 1) scores."""
    image_size: tuple[int, int] = (0, 0)
    """Width and height, for a backend that regresses boxes in post-processing and clips them."""
    max_detections: int = 0
    """The limit for the whole frame, for a backend that limits its detection count."""


class Backend(ABC):
    """Builds the network of one model, prepares its input and decodes its output."""

    supported_patch_types: ClassVar[frozenset[str]]
    input_dtype: ClassVar[str]
    degenerate_box_side: ClassVar[float]
    """A RoI is discarded unless both of its sides exceed this many network pixels."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def create_program(self) -> Program:
        return Program(
            self.model.graph_id,
            self.build_network,
            is_patched=self.model.graph_id != self.model.base_backbone_id,
            input_dtype=self.input_dtype,
        )

    def open_runtime(self, device: str, threads: int) -> Runtime:
        """The runtime maps a tile to pairs of arrays: RoI boxes and features, followed by the
        boxes and scores of each specialist."""
        return open_runtime(self.create_program(), device, threads)

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Return the torch network, with its BatchNorm layers folded."""

    @abstractmethod
    def plan_tiles(self, width: int, height: int, size_limits: tuple[int, ...]) -> list[Tile]:
        """`size_limits` are those to which the image was resized; empty if it was not."""

    @abstractmethod
    def prepare_input(self, tile: Tile, image: np.ndarray) -> np.ndarray:
        """Return the (H, W, 3) network input for one tile of `image`."""

    @abstractmethod
    def prepare_input_tensor(self, pixels: Tensor) -> Tensor:
        """The torch form of `prepare_input`, for a whole (1, 3, H, W) image."""

    @abstractmethod
    def decode_outputs(self, outputs: NetworkOutputs, class_weights: np.ndarray) -> Detections:
        """Classify the RoIs and apply non-maximum suppression (NMS). Sorted by descending score."""

    @abstractmethod
    def decode_output_tensors(
        self, boxes: Tensor, features: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The torch form of `decode_outputs`. Returns boxes, reported scores and labels."""

    @abstractmethod
    def suppress_duplicates(self, detections: Detections) -> Detections:
        """Reduce decoded `detections` to one for each object, as fusion requires."""


def apply_linear_layer(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Map (N, F) features to (N, C) with (C, F + 1) `weights`, whose last column is the bias."""
    # einsum runs on this thread. A BLAS thread pool would compete with the network's threads.
    return np.asarray(np.einsum("nf,cf->nc", features, weights[:, :-1]) + weights[:, -1])


def apply_linear_layer_tensor(features: Tensor, weights: np.ndarray) -> Tensor:
    import torch

    weight_tensor = torch.tensor(weights)
    return torch.nn.functional.linear(features, weight_tensor[:, :-1], weight_tensor[:, -1])


def compute_class_scores(features: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return (N, classes) softmax probabilities, without the background column."""
    logits = apply_linear_layer(features, class_weights)
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return (exponentials / exponentials.sum(1, keepdims=True))[:, 1:]


def compute_class_scores_tensor(features: Tensor, class_weights: np.ndarray) -> Tensor:
    return apply_linear_layer_tensor(features, class_weights).softmax(1)[:, 1:]


def apply_nms(detections: Detections, max_iou: float) -> Detections:
    """Class-agnostic non-maximum suppression."""
    return detections[compute_nms_indices(detections.boxes, detections.scores, max_iou)]

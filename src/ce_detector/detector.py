"""Detects objects in images of any size."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.config.settings import MAX_SCALE, DetectorSettings
from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.tensor_file import Tensors
from ce_core.geometry.boxes import clip_boxes, compute_sizes
from ce_detector.backends import create_backend
from ce_detector.candidates import Candidates
from ce_detector.correction import apply_correction
from ce_detector.tiling import resize_by_scale, resize_to_limits
from ce_models.runtimes import Runtime

BUNDLED_MODEL = Path(__file__).with_name("aircraft.safetensors")
DEFAULT_MIN_SCORE = 0.05
_MAX_SCALED_PIXELS = 1_600_000_000


@dataclass(frozen=True, eq=False)
class FrameFeatures:
    """A frame with its RoIs and their features: the input of the final classification layer."""

    pixels: np.ndarray
    """Resized to the network's scale, without a patch's image correction."""
    width: int
    height: int
    candidates: Candidates
    network_ids: tuple[str, str]
    """The `backbone_id` and `graph_id` of the model that computed `candidates`."""

    @property
    def size_bytes(self) -> int:
        return self.pixels.nbytes + self.candidates.features.nbytes


class Detector:
    """Runs one model. Not thread-safe: call it from one thread at a time."""

    def __init__(
        self, model: Model, scale: float | None = None, *, device: str = "auto", threads: int = 0
    ) -> None:
        self.model, self.device, self.threads = model, device, threads
        self.scale = model.spec.scale if scale is None else scale
        self._uses_model_scale = scale is None
        if not 0 < self.scale <= MAX_SCALE:
            raise InputError(f"scale={self.scale} must be above 0 and at most {MAX_SCALE}")
        self.load_runtime()

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        scale: float | None = None,
        *,
        gsd: float | None = None,
        device: str = "auto",
        threads: int = 0,
    ) -> Detector:
        """Load a model file, by default the bundled one.

        Either `scale` or `gsd` (ground sample distance, in metres per pixel) overrides the model's
        input scale.
        """
        model = Model.load(Path(path or BUNDLED_MODEL))
        if gsd and scale:
            raise InputError(f"scale={scale} and gsd={gsd} are mutually exclusive")
        if gsd and not (scale := model.spec.compute_scale(gsd)):
            raise InputError(
                f"{path}: was trained without --gsd, so gsd={gsd} cannot be used; set the scale"
            )
        return cls(model, scale, device=device, threads=threads)

    @classmethod
    def from_settings(cls, path: Path | None, settings: DetectorSettings) -> Detector:
        scale = settings.scale or None
        return cls.load(
            path, scale, gsd=settings.gsd, device=settings.device, threads=settings.threads
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def supported_patch_types(self) -> frozenset[str]:
        return create_backend(self.model).supported_patch_types

    def __call__(self, image: np.ndarray, min_score: float = DEFAULT_MIN_SCORE) -> Detections:
        """Detect objects in an (H, W, 3) RGB uint8 array of any size.

        The detections are sorted by descending score, and their boxes are in pixels of `image`.
        """
        return (
            self.extract_features(image)
            .candidates.compute_detections(self.model)
            .rescore_for_output(min_score)
        )

    def with_model(self, model: Model) -> Detector:
        """Return a detector with the same settings for `model`.

        It shares the loaded runtime if both models have the same `graph_id`. Otherwise it loads one
        on first use.
        """
        detector = copy.copy(self)
        detector.model = model
        if model.graph_id == self.model.graph_id and "_runtime" in vars(self):
            detector._runtime = self._runtime
        return detector

    def load_runtime(self) -> None:
        """Load the runtime now. This takes seconds unless the compiled graph is in the cache."""
        _ = self._runtime

    def extract_features(self, image: np.ndarray, scale: float = 0.0) -> FrameFeatures:
        """Run the network on `image`. A non-zero `scale` overrides the detector's."""
        has_explicit_scale, scale = bool(scale), scale or self.scale
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise InputError(f"image must be (H, W, 3) uint8, not {image.shape} {image.dtype}")
        if image.size / 3 * scale**2 > _MAX_SCALED_PIXELS:
            size = f"{image.shape[1]}x{image.shape[0]}"
            raise InputError(
                f"a {size} image at scale={scale} exceeds {_MAX_SCALED_PIXELS:,} pixels"
            )
        height, width = image.shape[:2]
        return self.run_network(
            resize_by_scale(image, scale),
            width,
            height,
            self.model.image_correction,
            has_explicit_scale,
        )

    def refresh_features(self, frame_features: FrameFeatures) -> FrameFeatures:
        """Recompute another model's `frame_features`, unless only the class weights differ."""
        if frame_features.network_ids == (self.model.backbone_id, self.model.graph_id):
            return frame_features
        return self.run_network(
            frame_features.pixels,
            frame_features.width,
            frame_features.height,
            self.model.image_correction,
        )

    def decode_detections(self, frame_features: FrameFeatures) -> Detections:
        return self.refresh_features(frame_features).candidates.compute_detections(self.model)

    def suppress_duplicates(self, detections: Detections) -> Detections:
        """Reduce `detections` to one for each object, as fusion requires."""
        return create_backend(self.model).suppress_duplicates(detections)

    def run_network(
        self,
        pixels: np.ndarray,
        width: int,
        height: int,
        correction: Tensors,
        has_explicit_scale: bool = False,
    ) -> FrameFeatures:
        """Run the network on `pixels`, a `width` x `height` frame resized to the network's scale.

        A model with size limits (`spec.sides`) resizes them again, unless `has_explicit_scale` is
        set or the detector was created with a scale.
        """
        spec, backend = self.model.spec, create_backend(self.model)
        image = apply_correction(pixels, correction)
        size_limits = spec.sides if self._uses_model_scale and not has_explicit_scale else ()
        image = resize_to_limits(image, size_limits) if size_limits else image
        input_height, input_width = image.shape[:2]
        to_frame_scale = np.array([width / input_width, height / input_height] * 2, np.float32)
        tile_outputs = []
        for tile in backend.plan_tiles(input_width, input_height, size_limits):
            raw_outputs, outputs = self._runtime(backend.prepare_input(tile, image)), []
            for boxes, values in zip(raw_outputs[::2], raw_outputs[1::2], strict=True):
                boxes, is_valid = tile.to_image_coordinates(boxes)
                boxes = clip_boxes(boxes, input_width, input_height)
                is_valid &= compute_sizes(boxes).min(1) > backend.degenerate_box_side
                boxes = clip_boxes(boxes[is_valid] * to_frame_scale, width, height)
                outputs += [boxes, values[is_valid]]
            tile_outputs.append(outputs)
        boxes, features, *specialist_arrays = map(np.concatenate, zip(*tile_outputs, strict=True))
        specialist_outputs = tuple(
            zip(specialist_arrays[::2], specialist_arrays[1::2], strict=True)
        )
        max_detections = len(tile_outputs) * spec.most
        candidates = Candidates(
            boxes, features, specialist_outputs, (width, height), max_detections
        )
        return FrameFeatures(
            pixels, width, height, candidates, (self.model.backbone_id, self.model.graph_id)
        )

    @cached_property
    def _runtime(self) -> Runtime:
        return create_backend(self.model).open_runtime(self.device, self.threads)

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the loaded runtime from copies and pickles, such as for the trainer process."""
        return {name: value for name, value in vars(self).items() if name != "_runtime"}

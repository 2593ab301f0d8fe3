"""One view's adaptation components, composed for the detector node and the pipeline alike."""

import threading
from pathlib import Path

from ce_core.protocols import PatchReport, Transfer
from ce_detector.detector import Detector
from ce_detector.patching.active_model import ActiveModel
from ce_detector.patching.cache import FrameCache
from ce_detector.patching.executor import Executor, run_inline
from ce_detector.patching.guard import load_guard_set
from ce_detector.patching.location_index import LocationIndex
from ce_detector.patching.model_swapper import ModelSwapper
from ce_detector.patching.patch_trainer import PatchTrainer
from ce_detector.patching.presets import create_patching_preset
from ce_detector.patching.rollback_monitor import RollbackMonitor


class AdaptiveView:
    """A view's detector, with the components that patch it, roll it back and replace it.

    Transfers, reviews and an operator's changes may each run in a separate thread.
    """

    def __init__(
        self,
        name: str,
        detector: Detector,
        patch_directory: Path,
        *,
        guard_path: Path | None = None,
        preset: str = "default",
        seed: int = 0,
        cache: FrameCache | None = None,
        training_executor: Executor = run_inline,
        review_executor: Executor = run_inline,
    ) -> None:
        """`review_executor` runs the short jobs, which must not wait for a patch's training."""
        if guard_path:
            load_guard_set(guard_path, detector.classes)  # Reject an invalid guard set at start-up.
        patching_preset = create_patching_preset(preset)
        self.name = name
        self.cache, self.location_index = cache or FrameCache(), LocationIndex()
        frame_cache = self.cache  # A closure over `self` would delay freeing the cached frames.
        self.active_model = ActiveModel(
            name,
            detector,
            patch_directory,
            compile_executor=review_executor,
            get_latest_frame_id=lambda: frame_cache.latest_frame_id,
        )
        self.patch_trainer = PatchTrainer(
            self.active_model,
            self.cache,
            preset=patching_preset,
            executor=training_executor,
            guard_path=guard_path,
            seed=seed,
        )
        self.rollback_monitor = RollbackMonitor(
            self.active_model,
            self.cache,
            executor=review_executor,
            is_enabled=patching_preset.is_rollback_enabled,
        )
        self.model_swapper = ModelSwapper(
            self.active_model,
            self.cache,
            self.patch_trainer,
            validation_executor=training_executor,
            export_executor=review_executor,
        )

    @property
    def detector(self) -> Detector:
        """The current detector. Read it once per frame, because another thread may replace it."""
        return self.active_model.detector

    def run_transfer(
        self, transfer_request: Transfer, cancellation: threading.Event | None = None
    ) -> PatchReport:
        return self.patch_trainer.run_transfer(transfer_request, cancellation)

    def review_patches(self) -> PatchReport | None:
        return self.rollback_monitor.review_patches()

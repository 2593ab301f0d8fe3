"""A view's part in fleet pruning: it exports training frames and swaps in the pruned model."""

from typing import Any

from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.protocols import PatchReport, Transfer
from ce_detector.patching.active_model import PRUNED_PATCH_TYPE, ActiveModel
from ce_detector.patching.cache import FrameCache
from ce_detector.patching.executor import Executor
from ce_detector.patching.model_history import CANDIDATE_MODEL_FILE, EXPORTED_FRAMES_FILE
from ce_detector.patching.patch_trainer import PatchTrainer
from ce_detector.patching.swap_validation import split_by_time, validate_swap

_MAX_SWAP_ATTEMPTS = 3


class ModelSwapper:
    """Exchanges files with the view's UAV node through the view's patch directory."""

    def __init__(
        self,
        active_model: ActiveModel,
        cache: FrameCache,
        patch_trainer: PatchTrainer,
        *,
        validation_executor: Executor,
        export_executor: Executor,
    ) -> None:
        self._active_model, self._cache, self._patch_trainer = active_model, cache, patch_trainer
        self._validation_executor, self._export_executor = validation_executor, export_executor
        self._exported_location_ids: set[int] = set()
        """The locations that the candidate model was trained on, which validation must not use."""

    def export_frames(self) -> None:
        """Write the labelled frames to `EXPORTED_FRAMES_FILE`."""
        training_examples, validation_examples = split_by_time(
            self._cache.get_examples(), self._exported_location_ids
        )
        self._export_executor(
            _export_frames,
            self._active_model.patch_directory / EXPORTED_FRAMES_FILE,
            self._active_model.detector,
            training_examples,
            validation_examples,
        )
        self._exported_location_ids |= {example.location_id for example in training_examples}

    def swap_model(self, model_id: str, tolerance: float) -> PatchReport | None:
        """Validate and activate the model in `CANDIDATE_MODEL_FILE`.

        `tolerance` is the acceptable loss of mAP50. Returns None if that model is already active,
        and raises `InputError` if it is rejected.
        """
        path = self._active_model.patch_directory / CANDIDATE_MODEL_FILE
        model = Model.load(path)
        if model.identity != model_id:
            raise InputError(f"the candidate model is {model.identity}, expected {model_id}")
        path.unlink()
        exported_location_ids, self._exported_location_ids = self._exported_location_ids, set()
        if model.base_id == self._active_model.detector.model.base_id:
            return None
        for _ in range(_MAX_SWAP_ATTEMPTS):
            job = self._patch_trainer.create_job(Transfer("", 0, PRUNED_PATCH_TYPE))
            result = self._validation_executor(
                validate_swap, job, model, exported_location_ids, tolerance
            )
            with self._active_model.lock:
                if job.detector is self._active_model.detector:
                    report = self._active_model.install_model(model, result.patches)
                    return result.fill_report(report)
        raise InputError("refused: the view's patches keep changing")


def _export_frames(*arguments: Any) -> None:
    # Imported by the executor, so that the node's process does not load torch.
    from ce_detector.patching.frame_export import export_frames

    export_frames(*arguments)

"""The model that a view currently runs, and its persistent state on disk."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES, Patch
from ce_core.protocols import PatchReport
from ce_detector.detector import Detector
from ce_detector.patching.executor import Executor
from ce_detector.patching.model_history import ModelHistory
from ce_detector.patching.store import PatchStore

PRUNED_PATCH_TYPE = "pruned"
"""The value of `PatchReport.remedy` in the report of a model swap."""


class ActiveModel:
    """Owns a view's detector, patch store and model history. Thread-safe.

    Every change replaces `detector` with a new object, so no frame sees a partial change. To make
    a change conditional on an unchanged model, hold `lock` and compare `detector` by identity.
    """

    def __init__(
        self,
        view_name: str,
        detector: Detector,
        patch_directory: Path,
        *,
        compile_executor: Executor,
        get_latest_frame_id: Callable[[], int],
    ) -> None:
        """Restores the model and the patches that `patch_directory` holds for `detector`."""
        self._view_name, self.patch_directory = view_name, patch_directory
        self._compile_executor, self._get_latest_frame_id = compile_executor, get_latest_frame_id
        self._model_history = ModelHistory(patch_directory, detector.model)
        self.store = PatchStore(patch_directory, self._model_history.load_latest())
        self.detector = detector.with_model(self.store.restore_model())
        self.detector.load_runtime()
        self.lock = threading.RLock()
        self.activation_frame_id = 0
        """The id of the newest cached frame when a patch or a model was last installed."""

    def apply_patch(self, patch: Patch) -> PatchReport:
        """Apply an operator's patch. It skips validation, but is still subject to rollback."""
        self.install_patches([patch])
        return self.create_report([patch], True, "applied by an operator")

    def revert_patch(self, patch_id: str) -> PatchReport:
        """Revert a patch for an operator. An empty `patch_id` reverts all automatic patches."""
        with self.lock:
            patch_ids = [patch_id] if patch_id else self.list_patch_ids(AUTOMATIC_PATCH_TYPES)
            return self.revert_patches(patch_ids, "reverted by an operator")

    def install_patches(self, patches: Sequence[Patch]) -> None:
        """Store `patches`, and then activate them."""
        if not patches:
            return
        with self.lock:
            detector = self._load_detector(self.detector.model.with_patches(patches))
            try:
                for patch in patches:
                    self.store.add_patch(patch)
            except OSError:
                # Some patches may have been stored, so run the model that a restart would load.
                self.detector = self._load_detector(self.store.restore_model())
                raise
            self._activate_detector(detector)

    def revert_patches(self, patch_ids: Collection[str], reason: str) -> PatchReport:
        """Revert the patches in `patch_ids`, and those that depend on them."""
        with self.lock:
            model = self.detector.model
            remaining = set(model.without_patches(patch_ids).patches)
            removed = [patch for patch in model.patches if patch not in remaining]
            self.store.revert_patches({*patch_ids, *(patch.id for patch in removed)})
            self.detector = self._load_detector(self.store.restore_model())
            return self.create_report(removed, False, reason)

    def list_patch_ids(self, patch_types: Collection[str]) -> list[str]:
        """The ids of the stored patches of `patch_types`, both active and superseded."""
        return [patch.id for patch in self.store.list_patches() if patch.patch_type in patch_types]

    def install_model(self, model: Model, patches: Sequence[Patch]) -> PatchReport:
        """Swap in the pruned `model`, with the `patches` that were retrained for it."""
        with self.lock:
            store = PatchStore(self.patch_directory, model)
            stored_ids = {patch.id for patch in store.list_patches()}
            store.revert_patches(stored_ids - {patch.id for patch in model.patches})
            for patch in patches:
                store.add_patch(patch)
            detector = self._load_detector(store.restore_model())
            self._model_history.add_model(model)
            self.store = store
            self._activate_detector(detector)
            return self._create_swap_report(detector.model.base_id, True, "swapped in")

    def restore_previous_model(self) -> PatchReport:
        """Undo the last swap: run the model before it, with the patches that it had."""
        with self.lock:
            store = PatchStore(self.patch_directory, self._model_history.load_previous())
            detector = self._load_detector(store.restore_model())
            pruned_model_id = self.detector.model.base_id
            self._model_history.archive_latest(pruned_model_id)
            self.store = store
            self._activate_detector(detector)
            return self._create_swap_report(pruned_model_id, False, "rolled back by an operator")

    def create_report(
        self, patches: Sequence[Patch], is_accepted: bool, reason: str
    ) -> PatchReport:
        """A report on `patches` with the current model's id, and no action id or metrics."""
        return PatchReport(
            view=self._view_name,
            action=0,
            remedy=", ".join(dict.fromkeys(patch.patch_type for patch in patches)),
            class_name=", ".join(patch.class_name for patch in patches if patch.class_name),
            accepted=is_accepted,
            reason=reason,
            size=sum(len(patch.encode()) for patch in patches),
            patch=", ".join(patch.id for patch in patches),
            model=self.detector.model.identity,
        )

    def _create_swap_report(self, model_id: str, is_accepted: bool, reason: str) -> PatchReport:
        report = self.create_report((), is_accepted, reason)
        return replace(report, remedy=PRUNED_PATCH_TYPE, patch=model_id)

    def _activate_detector(self, detector: Detector) -> None:
        self.detector, self.activation_frame_id = detector, self._get_latest_frame_id()

    def _load_detector(self, model: Model) -> Detector:
        detector = self.detector.with_model(model)
        if model.graph_id != self.detector.model.graph_id:
            # The executor fills the compile cache. Tracing in this process would stall the frames.
            self._compile_executor(Detector.load_runtime, detector)
            detector.load_runtime()
        return detector

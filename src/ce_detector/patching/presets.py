"""The patching behaviour of each value of the `preset` setting."""

from collections.abc import Callable
from dataclasses import dataclass

from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES, CLASS_PATCH_TYPE
from ce_detector.patching.job import PatchJob
from ce_detector.patching.methods.paper import train_paper_patch
from ce_detector.patching.transfer import ValidationResult, train_and_validate


@dataclass(frozen=True)
class PatchingPreset:
    train_patches: Callable[[str, PatchJob], ValidationResult]
    """Takes the patch type and the job. It must be picklable, to run in a worker process."""
    patch_types: tuple[str, ...]
    is_rollback_enabled: bool


def create_patching_preset(preset: str) -> PatchingPreset:
    """`paper` trains class patches only, and neither validates them nor rolls them back."""
    if preset == "paper":
        return PatchingPreset(train_paper_patch, (CLASS_PATCH_TYPE,), is_rollback_enabled=False)
    return PatchingPreset(train_and_validate, AUTOMATIC_PATCH_TYPES, is_rollback_enabled=True)

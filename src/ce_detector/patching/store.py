"""One view's patches on disk: a numbered log of applied patches, and a reverted directory."""

from collections.abc import Collection
from pathlib import Path

from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import CLASS_PATCH_TYPE, Patch


class PatchStore:
    """Each model has a separate subdirectory, so its patches are never applied to another model.

    A superseded patch stays in the log, and becomes active again if its successor is reverted.
    """

    def __init__(self, directory: Path, model: Model) -> None:
        self._directory, self._model = directory / model.identity, model
        self._reverted_directory = self._directory / "reverted"

    def restore_model(self) -> Model:
        model = self._model.without_patches(self.list_reverted_ids())
        for path in self._list_paths():
            patch = Patch.load(path)
            if (
                patch.patch_type == CLASS_PATCH_TYPE
                and patch.base_id == model.base_id
                and patch.backbone_id != model.backbone_id
            ):
                continue  # It was trained on top of a backbone patch that has been reverted.
            try:
                model = model.with_patch(patch)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
        return model

    def add_patch(self, patch: Patch) -> None:
        sequence_number = max((int(path.stem) for path in self._list_paths()), default=0) + 1
        # Created in advance, so that a rollback also succeeds on a full disk.
        self._reverted_directory.mkdir(parents=True, exist_ok=True)
        patch.save(self._directory / f"{sequence_number:06}.safetensors")

    def list_patches(self) -> list[Patch]:
        """All patches that are not reverted, both active and superseded."""
        reverted_ids = self.list_reverted_ids()
        embedded_patches = [patch for patch in self._model.patches if patch.id not in reverted_ids]
        return [*embedded_patches, *map(Patch.load, self._list_paths())]

    def revert_patches(self, patch_ids: Collection[str]) -> None:
        """A reverted patch stays on disk, so it can be fetched by its id and applied again."""
        for patch in self._model.patches:
            if patch.id in patch_ids and patch.id not in self.list_reverted_ids():
                patch.save(self._reverted_directory / f"{patch.id}.safetensors")
        # Oldest first, so that a crash in this loop never reactivates a superseded patch.
        for path in self._list_paths():
            if (patch_id := Patch.load(path).id) in patch_ids:
                self._reverted_directory.mkdir(exist_ok=True)
                path.replace(self._reverted_directory / f"{patch_id}.safetensors").touch()

    def list_reverted_ids(self) -> list[str]:
        paths = sorted(
            self._reverted_directory.glob("*.safetensors"), key=lambda path: path.stat().st_mtime_ns
        )
        return [path.stem for path in paths]

    def find_patch(self, patch_id: str) -> Patch:
        if patch_id in self.list_reverted_ids():
            return Patch.load(self._reverted_directory / f"{patch_id}.safetensors")
        for patch in self.list_patches():
            if patch.id == patch_id:
                return patch
        raise InputError(f"there is no patch {patch_id!r}")

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob("[0-9]" * 6 + ".safetensors"))

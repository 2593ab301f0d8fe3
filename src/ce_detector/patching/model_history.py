"""The sequence of pruned models that a view has swapped in, stored next to its patches."""

from pathlib import Path

from ce_core.errors import InputError
from ce_core.formats.model_file import Model

EXPORTED_FRAMES_FILE, CANDIDATE_MODEL_FILE = "lent_frames.safetensors", "offered_model.safetensors"
"""The files that a view's detector node and UAV node exchange in its patch directory."""


class ModelHistory:
    """Each initial model has a separate history, so a newly configured model runs unchanged."""

    def __init__(self, directory: Path, initial_model: Model) -> None:
        self._directory = directory / initial_model.identity / "models"
        self._initial_model = initial_model

    def load_latest(self) -> Model:
        paths = self._list_paths()
        return Model.load(paths[-1]) if paths else self._initial_model

    def load_previous(self) -> Model:
        paths = self._list_paths()
        if not paths:
            raise InputError("no pruned model is in use")
        return Model.load(paths[-2]) if len(paths) > 1 else self._initial_model

    def add_model(self, model: Model) -> None:
        model.save(self._directory / f"{len(self._list_paths()) + 1:06}.safetensors")

    def archive_latest(self, model_id: str) -> None:
        """Remove the latest model from the sequence, and keep its file under `model_id`."""
        self._list_paths()[-1].replace(self._directory / f"retired-{model_id}.safetensors")

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob("[0-9]" * 6 + ".safetensors"))

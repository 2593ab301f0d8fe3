"""Listing, applying and reverting the patches of a model file or of a running view."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ce_core.config.fleet import check_namespace, load_fleet
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import TAUGHT_PATCH_TYPE, Patch
from ce_core.keys import load_key
from ce_core.output_kinds import PATCH
from ce_core.outputs import check_output_files

if TYPE_CHECKING:
    from ce_fleet.supervisor.remote_view import RemoteView

PATCH_COLUMNS = "id", "remedy", "class", "bytes"


@contextmanager
def connect_to_views(
    fleet_path: Path, views: list[str], namespace: str
) -> Iterator[list[RemoteView]]:
    """Clients for `views` of a running fleet, or for all its views if `views` is empty."""
    fleet = load_fleet(fleet_path)
    fleet.check_views(views)
    check_namespace(namespace)
    # Imported here, so that model files can be patched without ROS.
    from ce_fleet.supervisor.remote_view import RemoteView
    from ce_fleet.supervisor.running_fleet import run_fleet

    key = load_key(fleet.key)
    with run_fleet(fleet, [], is_attaching=True) as running_fleet:
        yield [RemoteView(running_fleet, key, namespace, view) for view in views or fleet.views]


def list_model_patches(model: Model) -> dict[str, Any]:
    rows = [
        (patch.id, patch.patch_type, patch.class_name, len(patch.encode()))
        for patch in model.patches
    ]
    return _create_listing(model.identity, rows, [])


def list_view_patches(view: RemoteView) -> dict[str, Any]:
    model = view.describe_model()
    rows = zip(model.patches, model.remedies, model.patched_classes, model.sizes, strict=True)
    return _create_listing(model.identity, rows, list(model.reverted))


def apply_patch_files(model: Model, patch_paths: Iterable[Path]) -> Model:
    for path in patch_paths:
        patch = Patch.load(path)
        try:
            model = model.with_patch(patch)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    return model


def revert_model_patch(model: Model, patch_id: str) -> Model | None:
    """None if `model` lacks that patch. An empty `patch_id` reverts all but taught patches."""
    if not patch_id:
        return model.keep_taught_patches()
    is_applied = any(patch.id == patch_id for patch in model.patches)
    return model.without_patches([patch_id]) if is_applied else None


def revert_view_patch(view: RemoteView, patch_id: str) -> tuple[list[str], list[str]]:
    """Returns the IDs of the reverted patches, and of earlier patches that are active again."""
    ids_before = view.list_patch_ids()
    view.revert_patch(patch_id)
    ids_after = view.list_patch_ids()
    reverted_ids = [old_id for old_id in ids_before if old_id not in ids_after]
    return reverted_ids, [new_id for new_id in ids_after if new_id not in ids_before]


def download_patches(view: RemoteView, patch_id: str) -> list[Patch]:
    """An empty `patch_id` selects all active patches except those from `ce teach`."""
    model = view.describe_model()
    if patch_id:
        return [view.get_patch(patch_id)]
    patches = [
        view.get_patch(active_id)
        for active_id, patch_type in zip(model.patches, model.remedies, strict=True)
        if patch_type != TAUGHT_PATCH_TYPE
    ]
    if not patches:
        raise InputError(f"view {view.name} has learnt no patch")
    return patches


def save_patches(patches: Sequence[Patch], output_directory: Path) -> list[Path]:
    """The files are numbered in the order in which they must be applied."""
    patches_by_path = {
        output_directory / f"{number:02}-{patch.id}.safetensors": patch
        for number, patch in enumerate(patches, 1)
    }
    check_output_files(patches_by_path, PATCH)
    for path, patch in patches_by_path.items():
        patch.save(path)
    return list(patches_by_path)


def _create_listing(
    model_id: str, rows: Iterable[Sequence[object]], reverted_ids: list[str]
) -> dict[str, Any]:
    patches = [dict(zip(PATCH_COLUMNS, row, strict=True)) for row in rows]
    return {"model": model_id, "patches": patches, "reverted": reverted_ids}

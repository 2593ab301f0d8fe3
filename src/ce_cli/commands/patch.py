"""`ce patch`, `ce set` and `ce prune --undo`, on a model file or on a running fleet."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
import yaml

from ce_cli.output import create_table, print_json, print_result, print_status, stdout_console
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.formats.patch_file import Patch
from ce_core.formats.tensor_file import is_tensor_file
from ce_core.output_kinds import create_patched_model_kind
from ce_core.outputs import claim_output_directory, claim_output_file
from ce_fleet import patch_operations as operations

if TYPE_CHECKING:
    from ce_fleet.supervisor.remote_view import RemoteView


def run_list(target_path: Path, views: list[str], namespace: str, *, as_json: bool) -> None:
    def add_listing(view: "RemoteView") -> None:
        listings[view.name] = operations.list_view_patches(view)

    listings: dict[str, Any] = {}
    all_succeeded = True
    if _is_model_file(target_path, views):
        listings[target_path.name] = operations.list_model_patches(Model.load(target_path))
    else:
        with operations.connect_to_views(target_path, views, namespace) as remote_views:
            all_succeeded = _run_on_views(remote_views, add_listing)
    if as_json:
        print_json(listings)
    else:
        for name, listing in listings.items():
            _print_listing(name, listing)
    raise typer.Exit(not all_succeeded)


def _print_listing(name: str, listing: dict[str, Any]) -> None:
    rows = [list(patch.values()) for patch in listing["patches"]]
    print_result(f"{name}: model {listing['model']}{'' if rows else ', no patch'}")
    if rows:
        stdout_console.print(create_table(operations.PATCH_COLUMNS, rows))
    if listing["reverted"]:
        print_result(f"  reverted: {', '.join(listing['reverted'])}")


def run_apply(
    target_path: Path,
    patch_paths: list[Path],
    views: list[str],
    output_path: Path | None,
    namespace: str,
) -> None:
    if _is_model_file(target_path, views):
        model = operations.apply_patch_files(Model.load(target_path), patch_paths)
        _save_model(model, output_path, [target_path, *patch_paths])
    else:
        apply_patches = partial(_apply_patches, [Patch.load(path) for path in patch_paths])
        _update_fleet_views(target_path, views, output_path, namespace, apply_patches)


def run_revert(
    target_path: Path, views: list[str], patch_id: str, output_path: Path | None, namespace: str
) -> None:
    def revert_patch(view: "RemoteView") -> None:
        # Without --view, the views that lack the patch are skipped and report no error.
        if views or not patch_id or patch_id in view.list_patch_ids():
            reverted_ids, restored_ids = operations.revert_view_patch(view, patch_id)
            all_reverted_ids.extend(reverted_ids)
            print_result(f"{view.name}: reverted {', '.join(reverted_ids) or 'nothing'}")
            if restored_ids:
                print_result(f"{view.name}: restored earlier patches {', '.join(restored_ids)}")

    all_reverted_ids: list[str] = []
    if not _is_model_file(target_path, views):
        _update_fleet_views(target_path, views, output_path, namespace, revert_patch)
    elif model := operations.revert_model_patch(Model.load(target_path), patch_id):
        _save_model(model, output_path, [target_path])
        return
    if patch_id and not all_reverted_ids:
        raise InputError(f"{target_path}: no patch {patch_id!r} is in use")


def run_model_rollback(fleet_path: Path, views: list[str], namespace: str) -> None:
    def restore_model(view: "RemoteView") -> None:
        view.restore_previous_model()
        print_result(f"{view.name}: back on model {view.describe_model().identity}")

    _update_fleet_views(fleet_path, views, None, namespace, restore_model)


def run_set(fleet_path: Path, assignments: list[str], views: list[str], namespace: str) -> None:
    def set_parameters(view: "RemoteView") -> None:
        view.set_parameters(values)
        print_result(f"{view.name}: set {', '.join(values)}")

    values = dict(map(_parse_assignment, assignments))
    _update_fleet_views(fleet_path, views, None, namespace, set_parameters)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Scalars remain strings, which the detector converts to each parameter's type."""
    name, separator, text = assignment.partition("=")
    if not name or not separator:
        raise InputError(f"{assignment!r}: expected NAME=VALUE")
    try:
        return name, yaml.load(text, yaml.BaseLoader) if text else ""
    except yaml.YAMLError as error:
        raise InputError(f"{assignment!r}: the value is not valid YAML") from error


def run_copy(
    fleet_path: Path,
    source_view: str,
    target_views: list[str],
    patch_id: str,
    output_directory: Path | None,
    namespace: str,
) -> None:
    if not target_views and not output_directory:
        raise InputError("expected target views, --out, or both")
    with (
        claim_output_directory(output_directory) if output_directory else nullcontext(),
        operations.connect_to_views(
            fleet_path, [source_view, *target_views], namespace
        ) as remote_views,
    ):
        patches = operations.download_patches(remote_views[0], patch_id)
        if output_directory:
            for path in operations.save_patches(patches, output_directory):
                print_result(f"wrote {path}")
        raise typer.Exit(not _run_on_views(remote_views[1:], partial(_apply_patches, patches)))


def _apply_patches(patches: list[Patch], remote_view: "RemoteView") -> None:
    for patch in patches:
        remote_view.apply_patch(patch)
        print_result(f"{remote_view.name}: applied {patch.id} ({patch.display_name})")


def _is_model_file(target_path: Path, views: list[str]) -> bool:
    is_model = is_tensor_file(target_path)
    if is_model and views:
        raise InputError(f"{target_path}: is a model file, and --view is for a fleet")
    return is_model


def _save_model(model: Model, output_path: Path | None, input_paths: list[Path]) -> None:
    if output_path is None:
        raise InputError(f"{input_paths[0]}: is a model file; --out is required for the new model")
    with claim_output_file(output_path, create_patched_model_kind(model), input_paths):
        model.save(output_path)
    print_result(f"wrote {output_path}, model {model.identity}")


def _update_fleet_views(
    fleet_path: Path,
    views: list[str],
    output_path: Path | None,
    namespace: str,
    operation: Callable[["RemoteView"], None],
) -> None:
    if output_path:
        raise InputError(f"{fleet_path}: is a fleet file, and --out is for a model")
    with operations.connect_to_views(fleet_path, views, namespace) as remote_views:
        if not _run_on_views(remote_views, operation):
            raise typer.Exit(1)


def _run_on_views(
    remote_views: list["RemoteView"], operation: Callable[["RemoteView"], None]
) -> bool:
    """Continues after a view fails or is unreachable. Returns True if all views succeeded."""
    all_succeeded = True
    for remote_view in remote_views:
        try:
            operation(remote_view)
        except InputError as error:
            print_status(f"error: {error}")
            all_succeeded = False
    return all_succeeded

"""The arguments of `ce patch` and `ce set`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ce_cli.arguments.common import JsonOption, NamespaceOption

app = typer.Typer(help="List, apply, copy and revert patches.", rich_markup_mode=None)

TargetArgument = Annotated[Path, Argument(help="The file of a running fleet, or a model file.")]
ViewsOption = Annotated[
    list[str] | None, Option(help="A view of the fleet; repeatable. Default: all views.")
]
OutputModelOption = Annotated[
    Path | None, Option(help="The model file to write, if TARGET is one.")
]
PatchIdOption = Annotated[
    str, Option("--id", help="A patch ID. Default: all patches that the fleet has learnt.")
]


def set_(
    fleet: Annotated[Path, Argument(help="The file of a running fleet.")],
    assignments: Annotated[list[str], Argument(help="NAME=VALUE, such as scale=0.5.")],
    view: ViewsOption = None,
    namespace: NamespaceOption = "",
) -> None:
    """Set running detectors' parameters, with the fleet's key. All but min_score take effect
    at the detector's next lifecycle configure transition."""
    from ce_cli.commands.patch import run_set

    run_set(fleet, assignments, view or [], namespace)


@app.command("list")
def list_patches(
    target: TargetArgument,
    view: ViewsOption = None,
    namespace: NamespaceOption = "",
    json: JsonOption = False,
) -> None:
    """Show the patches in use, and those reverted."""
    from ce_cli.commands.patch import run_list

    run_list(target, view or [], namespace, as_json=json)


@app.command()
def apply(
    target: TargetArgument,
    patches: Annotated[list[Path], Argument(help="Patch files, in order.")],
    view: ViewsOption = None,
    out: OutputModelOption = None,
    namespace: NamespaceOption = "",
) -> None:
    """Apply patch files. A running fleet applies them without a restart."""
    from ce_cli.commands.patch import run_apply

    run_apply(target, patches, view or [], out, namespace)


@app.command()
def copy(
    fleet: Annotated[Path, Argument(help="The file of a running fleet.")],
    source: Annotated[str, Argument(help="The view to copy from.")],
    views: Annotated[list[str] | None, Argument(help="The views to copy to.")] = None,
    patch_id: PatchIdOption = "",
    out: Annotated[Path | None, Option(help="Also write them to this directory.")] = None,
    namespace: NamespaceOption = "",
) -> None:
    """Copy a view's patches to other views, or to files."""
    from ce_cli.commands.patch import run_copy

    run_copy(fleet, source, views or [], patch_id, out, namespace)


@app.command()
def revert(
    target: TargetArgument,
    view: ViewsOption = None,
    patch_id: PatchIdOption = "",
    out: OutputModelOption = None,
    namespace: NamespaceOption = "",
) -> None:
    """Revert patches. A fleet keeps them on disk, so `copy --id` can restore them."""
    from ce_cli.commands.patch import run_revert

    run_revert(target, view or [], patch_id, out, namespace)

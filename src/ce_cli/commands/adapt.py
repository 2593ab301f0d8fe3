"""`ce adapt`: parses the view and guard arguments, and reports the resulting patches."""

import math
from collections.abc import Collection
from pathlib import Path

from ce_cli import output
from ce_cli.batch import collect_input_errors
from ce_console.report import write_report
from ce_console.scene_images import ViewComparison, select_report_scene
from ce_core.config.settings import ViewFusionSettings
from ce_core.errors import InputError
from ce_core.files import REPORT_FILE_NAME, make_absolute
from ce_fleet.adaptation import (
    AdaptationResult,
    AdaptationSettings,
    run_adaptation,
)


def run_adapt(
    model_path: Path,
    view_arguments: list[str],
    output_directory: Path,
    max_rounds: int,
    guard_arguments: list[str],
    preset: str,
    device: str,
    seed: int,
    *,
    as_json: bool,
) -> None:
    image_directories, fusion_settings = _parse_views(view_arguments)
    settings = AdaptationSettings(
        model_path=model_path,
        image_directories=image_directories,
        fusion_settings=fusion_settings,
        guard_paths=dict(_parse_guard(text, image_directories) for text in guard_arguments),
        output_directory=output_directory,
        max_rounds=max_rounds,
        preset=preset,
        device=device,
        seed=seed,
    )
    with (
        collect_input_errors() as error_callback,
        run_adaptation(
            settings,
            track_progress=lambda scenes: output.track_progress(scenes, "first pass"),
            status_callback=output.print_status,
            error_callback=error_callback,
        ) as result,
    ):
        if result:
            example_scene = select_report_scene(
                [ViewComparison(view, fusion_settings[view], *scene[view]) for view in scene]
                for scene in result.comparisons
            )
            report_path = output_directory / REPORT_FILE_NAME
            write_report(report_path, "Adaptation report", example_scene, result.run_log)
            _print_summary(result, output_directory, as_json)


def _print_summary(result: AdaptationResult, output_directory: Path, as_json: bool) -> None:
    names, classes, rows = {}, {}, []
    for view, patches in result.added_patches.items():
        names[view] = [patch.display_name for patch in patches]
        classes[view] = sorted({patch.class_name for patch in patches} - {""})
        patch_types = dict.fromkeys(patch.patch_type for patch in patches)
        rows.append((view, len(patches), ", ".join(patch_types)))
    if as_json:
        summary = {"scenes": result.scene_count, "patches": names, "patched_classes": classes}
        output.print_json(summary)
    else:
        output.stdout_console.print(output.create_table(["view", "patches", "patch types"], rows))
        output.print_result(
            f"wrote a model for each view, result.xlsx and report.html to {output_directory}"
        )


def _parse_guard(argument: str, view_names: Collection[str]) -> tuple[str, Path]:
    for view in view_names:
        if argument.startswith(f"{view}="):
            return view, Path(argument.removeprefix(f"{view}=")).expanduser()
    raise InputError(
        f"--guard {argument}: expected VIEW=DATA, where VIEW is one of {', '.join(view_names)}"
    )


def _parse_views(arguments: list[str]) -> tuple[dict[str, Path], dict[str, ViewFusionSettings]]:
    """Parse `DIRECTORY` or `DIRECTORY@DEGREES`. The directory's name is the view's name."""
    directories: dict[str, Path] = {}
    fusion_settings = {}
    for argument in arguments:
        directory, degrees = Path(argument), 0.0
        if "@" in argument and not directory.is_dir():
            path_text, _, angle_text = argument.rpartition("@")
            try:
                directory, degrees = Path(path_text), float(angle_text)
            except ValueError:
                degrees = math.nan
            if not math.isfinite(degrees):
                raise InputError(
                    f"{argument}: no such directory, and {angle_text!r} is not an angle"
                )
        view = make_absolute(directory).name
        if view in directories:
            raise InputError(f"{directory}: view name {view!r} is also used by {directories[view]}")
        directories[view], fusion_settings[view] = directory, ViewFusionSettings(rotation=degrees)
    return directories, fusion_settings

"""`ce prune`: shows the progress of a pruning run and prints its result."""

from pathlib import Path
from typing import Any

import typer

from ce_cli.output import (
    create_table,
    format_file_size,
    open_progress_bar,
    print_json,
    print_result,
    print_status,
    stdout_console,
)
from ce_fleet.supervisor.node_states import PruningProgress
from ce_fleet.supervisor.pruning_run import PruningRun, create_pruning_fleet


def run_prune(
    fleet_path: Path | None,
    model_path: Path | None,
    preset: str | None,
    device: str | None,
    pruning_overrides: dict[str, Any],
    namespace: str,
    *,
    as_json: bool,
) -> None:
    def show_progress(progress: PruningProgress) -> None:
        update_progress(
            progress.completed_fraction,
            f"round {progress.round_number} ({progress.round_type.replace('_', ' ')}), "
            f"{progress.pruned_filter_fraction:.0%} of filters pruned",
        )

    fleet = create_pruning_fleet(fleet_path, model_path, preset, device, pruning_overrides)
    run = PruningRun(fleet, fleet_path, namespace)
    try:
        with open_progress_bar() as update_progress:
            result = run.run_nodes(print_status, show_progress)
    except KeyboardInterrupt:
        print_status("interrupted; run the same command to resume")
        raise typer.Exit(130) from None
    if result is None:
        return
    if not result["goal_met"]:
        print_status("note: the goal was not reached; this is the smallest model above --floor")
    if as_json:
        print_json(result)
    else:
        _print_pruning_result(result, run.output_path)


def _print_pruning_result(result: dict[str, Any], output_path: Path) -> None:
    metric, title = ("map50", "mAP50") if "map50" in result else ("accuracy", "accuracy")
    rows = [
        (
            name,
            f"{100 * model[metric]:.1f}",
            f"{model['macs'] / 1e6:,.0f}",
            f"{model['latency_ms']:.2f}",
        )
        for name, model in (("original", result["original"]), ("pruned", result))
    ]
    stdout_console.print(create_table(["", title, "million multiply-adds", "ms per frame"], rows))
    print_result(
        f"{result['filters_pruned']:.1%} of the filters pruned in {result['rounds']} rounds"
    )
    print_result(
        f"busiest UAV: {result['bytes_up'] / 1e6:.1f} MB up, {result['bytes_down'] / 1e6:.1f} MB "
        f"down ({result['bytes_down_after_first'] / 1e6:.1f} after the first download)"
    )
    for name, count in result["missed"].items():
        print_result(f"{name} missed {count} of its rounds")
    for name, text in result["views"].items():
        print_result(f"{name}: {text}")
    print_result(f"wrote {output_path} ({format_file_size(output_path)})")

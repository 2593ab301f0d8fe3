"""`ce demo`: runs the demo and prints its scores."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ce_cli.dashboard import show_dashboard
from ce_cli.output import (
    create_table,
    print_json,
    print_result,
    print_status,
    stderr_console,
    stdout_console,
    track_progress,
)
from ce_core.files import REPORT_FILE_NAME
from ce_core.outputs import claim_run_directory
from ce_experiments.demo import FAULT_NAMES, check_repairs, run_demo_stages
from ce_experiments.progress import ProgressCallbacks
from ce_experiments.rotated_views import ROTATED_VIEWS
from ce_policy.run_log import GroundTruthScore

STDERR_PROGRESS = ProgressCallbacks(
    print_status,
    track_progress,
    partial(show_dashboard, timeout_seconds=None, console=stderr_console),
)


def run_demo(output_directory: Path, domain_id: int | None, *, as_json: bool) -> None:
    with claim_run_directory(output_directory, report_callback=print_status):
        scores, teaching = run_demo_stages(output_directory, domain_id, STDERR_PROGRESS)
    if as_json:
        view_scores = (score for score in scores if score.view in ROTATED_VIEWS)
        print_json({"views": {score.view: _describe_view(score) for score in view_scores}})
    else:
        print_true_scores(scores)
        print_result(
            f"\n{teaching.class_name}, taught from {teaching.box_count} boxes: "
            f"AP50 {100 * teaching.ap50:.1f}\n"
            f"report: {output_directory / REPORT_FILE_NAME}\n"
            f"run this fleet again: ce up {output_directory / 'fleet.yaml'}"
        )
    check_repairs(scores, output_directory / REPORT_FILE_NAME)


def _describe_view(score: GroundTruthScore) -> dict[str, object]:
    return {
        "fault": FAULT_NAMES.get(score.view),
        "healthy": score.map50_healthy,
        "before": score.map50_before,
        "after": score.map50_after,
    }


def print_true_scores(scores: Iterable[GroundTruthScore]) -> None:
    rows = [
        (
            score.view,
            "-" if score.map50_healthy is None else f"{100 * score.map50_healthy:.1f}",
            f"{100 * score.map50_before:.1f}",
            f"{100 * score.map50_after:.1f}",
            f"{100 * (score.map50_after - score.map50_before):+.1f}",
            "-" if score.recovered_fraction is None else f"{score.recovered_fraction:.0%}",
        )
        for score in scores
    ]
    print_result("\nmAP50 against ground truth, on scenes that no patch was trained on")
    stdout_console.print(
        create_table(["view", "healthy", "before", "after", "change", "recovered"], rows)
    )

"""Renders the HTML report from the template page.html."""

import base64
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ce_console.charts import render_charts
from ce_console.scene_images import ReportImage, ViewComparison, render_scene_images
from ce_core.detections import DEFAULT_MIN_SCORE
from ce_core.files import write_atomically
from ce_core.formats.object_map import ObjectMap
from ce_core.protocols import PatchStatus
from ce_policy.run_log import RunLog

_REFUSED_STATUSES = (
    PatchStatus.REFUSED,
    PatchStatus.TOO_FEW_LOCATIONS,
    PatchStatus.UNSUPPORTED,
    PatchStatus.FAILED,
)
"""The summary counts all of these as refused."""


@dataclass(frozen=True)
class TeachingSummary:
    class_name: str
    box_count: int
    ap50: float
    old_class_map50_change: float
    """The change in the old classes' mAP50."""
    images: list[ReportImage]


@dataclass(frozen=True)
class MapSummary:
    object_map: ObjectMap
    svg: bytes
    metrics: Mapping[str, str]
    """Formatted scores against ground truth, by caption."""


def write_report(
    path: Path,
    title: str,
    example_scene: list[ViewComparison],
    run_log: RunLog,
    *,
    teaching_summary: TeachingSummary | None = None,
    longest_gap_seconds: float | None = None,
    map_summary: MapSummary | None = None,
) -> None:
    """`longest_gap_seconds` is the longest interval between two detection results of a view."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["percent"] = lambda fraction, sign="": f"{100 * fraction:{sign}.1f}"
    views = list(
        dict.fromkeys(
            [comparison.view for comparison in example_scene]
            + [row.view for row in run_log.agreement]
        )
    )
    view_images, result_images = render_scene_images(example_scene) if example_scene else ([], [])
    status_counts = Counter(report.status for report in run_log.patches)
    page = environment.get_template("page.html").render(
        title=title,
        true_scores=run_log.truth,
        view_images=view_images,
        result_images=result_images,
        charts=render_charts(run_log, views),
        round_count=max((row.round for row in run_log.agreement), default=0),
        reports=run_log.patches,
        applied_reports=[report for report in run_log.patches if report.accepted],
        refused_count=sum(status_counts[status] for status in _REFUSED_STATUSES),
        cancelled_count=status_counts[PatchStatus.CANCELLED],
        removed_count=status_counts[PatchStatus.REMOVED],
        unanswered_requests=run_log.list_unanswered_requests(),
        PatchStatus=PatchStatus,
        teaching=teaching_summary,
        longest_gap_seconds=longest_gap_seconds,
        map_summary=map_summary,
        min_score=DEFAULT_MIN_SCORE,
    )
    write_atomically(path, page.encode(errors="replace"))

"""The agreement and reward curves, as SVG."""

import io
from collections import defaultdict

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ce_policy.run_log import RunLog, sanitize_xml_text

PLOT_STYLE = {
    "svg.fonttype": "none",  # Use the browser's fonts, which cover every writing system.
    "text.parse_math": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e9ee",
}


def render_charts(run_log: RunLog, views: list[str]) -> tuple[bytes, bytes]:
    agreement_by_view: dict[str, dict[int, float]] = defaultdict(dict)
    for row in run_log.agreement:
        agreement_by_view[row.view][row.round] = row.agreement
    rounds = sorted({row.round for row in run_log.agreement})
    rewards: dict[str, dict[int, float]] = {view: dict.fromkeys(rounds, 0.0) for view in views}
    for decision in run_log.decisions:
        if decision.reward and decision.round in rewards.setdefault(
            decision.view, dict.fromkeys(rounds, 0.0)
        ):
            rewards[decision.view][decision.round] += decision.reward
    cumulative_rewards = {
        view: dict(zip(rounds, np.cumsum(list(by_round.values())), strict=True))
        for view, by_round in rewards.items()
    }
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        agreement_axes = _plot_series(
            {view: agreement_by_view[view] for view in views}, "agreement with the other views"
        )
        _mark_patch_events(agreement_axes, run_log, agreement_by_view, views)
        agreement_axes.set_ylim(0, 1.02)
        agreement_axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _encode_svg(agreement_axes), _encode_svg(
            _plot_series(cumulative_rewards, "cumulative reward")
        )


def _mark_patch_events(
    axes: Axes, run_log: RunLog, agreement_by_view: dict[str, dict[int, float]], views: list[str]
) -> None:
    for report in run_log.patches:
        curve = agreement_by_view[report.view]
        if report.patch and curve:
            nearest_round = min(curve, key=lambda round_number: abs(round_number - report.round))
            colour, marker = f"C{views.index(report.view)}", "^" if report.accepted else "v"
            axes.scatter(
                nearest_round,
                curve[nearest_round],
                110,
                colour,
                marker=marker,
                edgecolors="black",
                zorder=3,
            )


def _plot_series(series: dict[str, dict[int, float]], y_label: str) -> Axes:
    axes = Figure((6.4, 3.4), layout="constrained").subplots()
    lines = [
        axes.plot(list(points), list(points.values()), marker=".")[0] for points in series.values()
    ]
    axes.set(xlabel="policy round", ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    names = list(map(sanitize_xml_text, series))
    axes.legend(lines, names, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return axes


def _encode_svg(axes: Axes) -> bytes:
    stream = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()

"""Renders the report of a flight from the files in its run directory."""

import io
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ce_console.charts import PLOT_STYLE
from ce_console.report import MapSummary, write_report
from ce_core.drawing import get_colour
from ce_core.files import REPORT_FILE_NAME, RUN_LOG_FILE_NAME
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_core.outputs import rotate_output
from ce_policy.run_log import RunLog, sanitize_xml_text

_MAX_ANNOTATED_OBJECTS = 150  # With more objects, the id labels would hide the boxes.


def write_flight_report(
    run_directory: Path,
    title: str,
    true_positions: np.ndarray | None = None,
    metrics: Mapping[str, str] = {},
) -> ObjectMap | None:
    """Write report.html and return the map, or return None if the run has no map.

    `true_positions` has shape (objects, 2), in metres in the map frame.
    """
    if not (run_directory / OBJECTS_FILE_NAME).exists():
        return None
    object_map, run_log_path = (
        ObjectMap.load(run_directory / OBJECTS_FILE_NAME),
        run_directory / RUN_LOG_FILE_NAME,
    )
    run_log = RunLog.load(run_log_path) if run_log_path.exists() else RunLog()
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        map_summary = MapSummary(object_map, _render_map_svg(object_map, true_positions), metrics)
    rotate_output(run_directory / REPORT_FILE_NAME)
    write_report(run_directory / REPORT_FILE_NAME, title, [], run_log, map_summary=map_summary)
    return object_map


def _render_map_svg(object_map: ObjectMap, true_positions: np.ndarray | None) -> bytes:
    figure = Figure((11, 8.5), layout="constrained")
    axes, legend_lines = figure.subplots(), []
    counts = Counter(map_object.class_name for map_object in object_map.objects)
    colours = {name: get_colour(index) for index, name in enumerate(sorted(counts))}
    for view, path in object_map.paths.items():
        legend_lines += axes.plot(
            *path[:, :2].T, linewidth=1.2, zorder=4, label=sanitize_xml_text(f"path of {view}")
        )
        axes.plot(*path[-1, :2], "^", color=legend_lines[-1].get_color())
    for map_object in object_map.objects:
        corner = np.subtract(map_object.position, np.divide(map_object.size, 2)).tolist()
        colour = (*colours[map_object.class_name], 0.75)
        axes.add_patch(
            Rectangle(corner, *map_object.size, fc=colour, ec="#1b2430", lw=0.5, zorder=3)
        )
        if len(object_map.objects) <= _MAX_ANNOTATED_OBJECTS:
            axes.annotate(
                str(map_object.id), map_object.position, (3, 3), textcoords="offset points", size=9
            )
    legend_patches = [
        Patch(fc=colours[name], label=sanitize_xml_text(f"{counts[name]} {name}"))
        for name in colours
    ]
    if true_positions is not None:
        legend_lines += axes.plot(*true_positions.T, "k+", zorder=4, label="true position")
    origin_text = " of {:.6f}, {:.6f}".format(*object_map.origin) if object_map.origin else ""
    axes.set(
        xlabel=f"metres east{origin_text}", ylabel="metres north", aspect="equal", axisbelow=True
    )
    axes.autoscale()
    axes.legend(
        handles=[*legend_patches, *legend_lines],
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    stream = io.BytesIO()
    figure.savefig(
        stream, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None}
    )
    return stream.getvalue()

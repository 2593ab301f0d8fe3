"""Consistency and reward on the six training scenes, for each iteration of the policy."""

from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ce_console.charts import PLOT_STYLE
from ce_data.metrics import GroundTruth, evaluate_detections
from ce_experiments.paper.scenes import SIDE_PIXELS_BY_AIRCRAFT_COUNT, render_view_image
from ce_experiments.rotated_views import ROTATED_VIEWS, unrotate_detections
from ce_fleet.offline import OfflineFleet
from ce_policy.rounds import BasePolicy
from ce_sim.airport import Airport

ITERATION_COUNT = 10


@dataclass(frozen=True)
class IterationMetrics:
    consistency: float
    by_scene: list[float]
    rewards: list[float]
    """By scene, as in the paper's equation 7: the cloud-edge gap, averaged over classes."""
    true_map50: float
    """Over the detections of all four views."""


def run_iterations(
    fleet: OfflineFleet, policy: BasePolicy | None, airports: list[Airport]
) -> list[IterationMetrics]:
    """Measure the initial state and, if `policy` is given, the state after each of its rounds."""
    scenes = [
        {
            view: fleet.extract_features(view, render_view_image(view, airport))
            for view in ROTATED_VIEWS
        }
        for airport in airports
    ]
    ground_truths = [
        GroundTruth(airport.boxes, airport.labels) for airport in airports for _ in ROTATED_VIEWS
    ]

    def compute_metrics() -> IterationMetrics:
        # A first pass updates the fusion weights to the reliability of the current models.
        for scene in scenes:
            fleet.fuse_scene(scene)
        counts = np.array(
            [fleet.fuse_scene(scene)[0].count_consistent_detections() for scene in scenes]
        )
        detections = [
            unrotate_detections(
                fleet.views[view].detector.decode_detections(frame.frame_features),
                view,
                *airport.image.shape[:2],
            )
            for scene, airport in zip(scenes, airports, strict=True)
            for view, frame in scene.items()
        ]
        consistent_counts, pair_counts = counts.sum(1).T
        gaps = np.ma.masked_where(counts[..., 1] == 0, 1 - counts[..., 0] / counts[..., 1].clip(1))
        return IterationMetrics(
            float(consistent_counts.sum() / pair_counts.sum()),
            (consistent_counts / pair_counts.clip(1)).tolist(),
            gaps.mean(1).filled(0).tolist(),
            evaluate_detections(detections, ground_truths, detections[0].classes).map50,
        )

    iterations = [compute_metrics()]
    for _ in range(ITERATION_COUNT if policy else 0):
        assert policy is not None
        fleet.run_round(scenes, policy)
        iterations.append(compute_metrics())
    return iterations


def plot_curves(runs: dict[str, list[IterationMetrics]], output_path: Path) -> None:
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure((9.6, 5.6), layout="constrained")
        columns = figure.subplots(2, len(runs), sharex=True, sharey="row").T
        for (top, bottom), (name, iterations) in zip(columns, runs.items(), strict=True):
            lines = top.plot([metrics.by_scene for metrics in iterations], marker=".")
            bottom.plot([metrics.rewards for metrics in iterations], marker=".")
            top.set(title=name)
            top.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            bottom.set(xlabel="iteration")
        columns[0, 0].set(ylabel="consistency")
        columns[0, 1].set(ylabel="the paper's reward (gap)")
        names = [f"{count} aircraft" for count in SIDE_PIXELS_BY_AIRCRAFT_COUNT]
        figure.legend(lines, names, frameon=False, loc="outside right center")
        figure.savefig(output_path, dpi=100, metadata={"Software": None})

"""Plots accuracy against pruning rate for five criteria, with the nodes' code in one process.

Usage: python benchmarks/pruning_curves.py MODEL TRAIN TEST OUTPUT_DIRECTORY SEED...

Each curve is stored as a file in OUTPUT_DIRECTORY, so that several processes can share the work.
The last one to finish prints the table and writes pruning.png.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

from ce_console.charts import PLOT_STYLE
from ce_core.config.settings import PruningSettings
from ce_models.training.hardware import autocast
from ce_pruning.data_partition import partition_indices
from ce_pruning.local import create_local_fleet, run_local_round
from ce_pruning.paper import PaperPruningScheduler
from ce_pruning.scheduler import PruningScheduler
from ce_pruning.session import PruningSession
from ce_pruning.tasks import PruningTask, load_task

METHODS = ("ours", "central Taylor", "paper preset", "L1", "random")
RATES, TUNED_RATES = range(5, 95, 5), (60, 80, 90)
ROUND_COUNT, SAMPLES_PER_ROUND = 5, 960
"""Fine-tuning rounds and images per round, which total a tenth of an epoch."""
TEST_SAMPLE_COUNT = 2500


def compute_l1_ranks(session: PruningSession) -> np.ndarray:
    """The L1 norm of each channel's filters, divided by the mean of its group."""
    tensors, sums = session.load_tensors(), [0.0] * len(session.widths)
    for layer in session.coupling.layers:
        if layer.target >= 0:
            weight = np.abs(tensors[layer.weight].astype(np.float32))
            sums[layer.target] += weight.reshape(len(weight), -1).sum(1)
    return np.concatenate([group_norms / np.mean(group_norms) for group_norms in sums])


@torch.no_grad()
def compute_accuracy(session: PruningSession, batches: list[Any]) -> float:
    network = session.task.build_network(session.load_tensors())
    with autocast(session.task.device):
        logits = [
            network(torch.tensor(batch.images, device=session.task.device))[0] for batch in batches
        ]
    labels = np.concatenate([batch.labels for batch in batches])
    return float(np.mean(torch.cat(logits).argmax(1).cpu().numpy() == labels))


def compute_curve(
    task: PruningTask, data: Any, test_batches: list[Any], method: str, seed: int
) -> dict[str, Any]:
    """The paper preset runs many rounds, so each of its UAVs processes only one batch per round."""
    uav_count, rng = 1 if method == "central Taylor" else 10, np.random.default_rng(seed)
    partitions = partition_indices(data.labels, uav_count, 0, seed)
    points: dict[str, dict[int, float]] = {"pruned": {}, "tuned": {}}
    with tempfile.TemporaryDirectory() as temporary_directory:
        fleet = create_local_fleet(data, partitions, 3, Path(temporary_directory))
        names = [uav.name for edge in fleet for uav in edge]
        settings = PruningSettings(ratio=0.9, tuning=False, seed=seed, minutes=0.01)
        session = PruningSession(
            task,
            settings,
            names,
            partial(run_local_round, fleet),
            Path(temporary_directory),
            validation_data=data.select_subset([0]),
        )
        session.register_clients()
        rank_functions: dict[str, Callable[[], np.ndarray]] = {
            "L1": partial(compute_l1_ranks, session),
            "random": lambda: rng.random(session.widths.sum()),
        }
        scheduler = PruningScheduler(session, 0, rank_functions.get(method))
        for rate in RATES:
            if method == "paper preset":
                PaperPruningScheduler(session, 0).prune_to_ratio(rate / 100)
            else:
                scheduler.prune_to_cost(1 - rate / 100)
                session.calibrate_model(task.rank_sample_count // 2)
            if not rate % 10:
                points["pruned"][rate] = compute_accuracy(session, test_batches)
            if rate in TUNED_RATES:
                session.state.best = session.state.current
                for round_index in range(ROUND_COUNT):
                    session.run_training_round(
                        0,
                        task.learning_rate * (1 - round_index / ROUND_COUNT) / 2,
                        SAMPLES_PER_ROUND,
                    )
                session.calibrate_model(task.rank_sample_count // 2)
                points["tuned"][rate] = compute_accuracy(session, test_batches)
                session.state.current = session.state.best
    return points


def write_results(output_directory: Path, seeds: list[int], original_accuracy: float) -> None:
    titles = {"pruned": "without fine-tuning", "tuned": "after a tenth of an epoch of fine-tuning"}
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure((9.6, 4.2), layout="constrained")
        for axes, (kind, title) in zip(
            figure.subplots(1, 2, sharey=True), titles.items(), strict=True
        ):
            for method in METHODS:
                runs = [
                    json.loads((output_directory / f"{method}.{seed}.json").read_text())[kind]
                    for seed in seeds
                ]
                rates = [0, *map(int, runs[0])]
                scores = 100 * np.array([[original_accuracy, *run.values()] for run in runs])
                mean, style = scores.mean(0), "--" if method == "central Taylor" else "-"
                (line,) = axes.plot(rates, mean, style, marker=".", label=method)
                axes.fill_between(
                    rates, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15
                )
                cells = (
                    f"{rate}%: {accuracy:.1f}±{std:.1f}"
                    for rate, accuracy, std in zip(rates, mean, scores.std(0), strict=True)
                )
                print(f"{kind:7}{method:15}", *cells)
            axes.set(title=title, xlabel="filters pruned, %")
        figure.axes[0].set(ylabel="accuracy, %")
        figure.axes[1].legend(frameon=False)
        figure.savefig(output_directory / "pruning.png", dpi=100, metadata={"Software": None})


def main(
    model_path: Path, training_path: Path, test_path: Path, output_directory: Path, seeds: list[int]
) -> None:
    task = load_task(model_path, "auto", 0)
    data = task.load_data(training_path, for_evaluation=False)
    test_data = task.load_data(test_path, for_evaluation=True)
    test_data = test_data.select_subset(
        np.arange(0, len(test_data), max(len(test_data) // TEST_SAMPLE_COUNT, 1))
    )
    batches = list(task.generate_batches(test_data, 0, "rank"))
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = {
        (method, seed): output_directory / f"{method}.{seed}.json"
        for method in sorted(METHODS, reverse=True)
        for seed in seeds
    }
    for (method, seed), path in paths.items():
        if not path.exists():
            path.touch()
            path.write_text(json.dumps(compute_curve(task, data, batches, method, seed)))
    if all(path.stat().st_size for path in paths.values()):
        with tempfile.TemporaryDirectory() as temporary_directory:
            unpruned_session = PruningSession(
                task, PruningSettings(), [], partial(run_local_round, []), Path(temporary_directory)
            )
            write_results(output_directory, seeds, compute_accuracy(unpruned_session, batches))


if __name__ == "__main__":
    model_path, training_path, test_path, output_directory = map(Path, sys.argv[1:5])
    main(model_path, training_path, test_path, output_directory, list(map(int, sys.argv[5:])))

"""`ce paper`: reruns the adaptation paper's experiments and prints their tables."""

from pathlib import Path

from ce_cli.output import create_table, print_result, print_status, stdout_console
from ce_core.outputs import claim_output_directory
from ce_experiments.paper.runner import REPORTED_CLASSES, PaperResults, run_experiments

_PRINTED_ITERATIONS = 0, 1, 2, 3, 5, 10


def run_paper(output_directory: Path, seed: int) -> None:
    with claim_output_directory(output_directory):
        results = run_experiments(output_directory, seed, print_status)
    _print_iterations(results)
    _print_scores(results)
    print_result(f"wrote curves.png and results.json to {output_directory}")


def _print_iterations(results: PaperResults) -> None:
    rows = []
    for name, run in results.iterations.items():
        iterations = (run[index] for index in _PRINTED_ITERATIONS)
        cells = (f"{100 * row.consistency:.0f} / {100 * row.true_map50:.0f}" for row in iterations)
        rows.append([name, *cells])
    print_result("\nconsistency (%) / true mAP50 on the six scenes, by iteration")
    stdout_console.print(create_table(["", *map(str, _PRINTED_ITERATIONS)], rows))


def _print_scores(results: PaperResults) -> None:
    rows = []
    for name, metrics in results.scores.items():
        cells = (
            f"{100 * score.precision:.1f}/{100 * score.recall:.1f}/{100 * score.ap50:.1f}"
            for score in (metrics.classes[class_name] for class_name in REPORTED_CLASSES)
        )
        rows.append([name, *cells, f"{100 * metrics.map50:.1f}"])
    scene_count = results.test_scene_count
    print_result(f"\nprecision / recall / AP50 on {scene_count} test scenes, over the four views")
    stdout_console.print(create_table(["", *REPORTED_CLASSES, "mAP50"], rows))

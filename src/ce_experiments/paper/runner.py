"""Trains and scores the model variants of the paper's Tables 5 to 7."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ce_core.files import write_atomically
from ce_core.outputs import rotate_outputs
from ce_data.metrics import DetectionMetrics, GroundTruth, evaluate_detections
from ce_detector import Detector
from ce_experiments.paper import variants
from ce_experiments.paper.curves import IterationMetrics, plot_curves, run_iterations
from ce_experiments.paper.scenes import generate_scenes, render_view_image
from ce_experiments.rotated_views import ROTATED_VIEWS, unrotate_detections
from ce_fleet.offline import OfflineFleet
from ce_policy.factory import create_policy
from ce_policy.paper import PaperPolicy
from ce_sim.airport import Airport

REPORTED_CLASSES = "A321", "A330", "other-airplane"
_PAPER_RUN_NAME, _DEFAULT_RUN_NAME = "paper preset", "our default"

ModelVariants = dict[str, dict[str, variants.ModelVariant]]
"""By table row name, then by view."""


@dataclass(frozen=True)
class PaperResults:
    iterations: dict[str, list[IterationMetrics]]
    """By run name, on the six training scenes."""
    scores: dict[str, DetectionMetrics]
    """By model variant, on the test scenes of all four views."""
    test_scene_count: int


def run_experiments(
    output_directory: Path, seed: int, report_callback: Callable[[str], None]
) -> PaperResults:
    """Run all experiments, and write curves.png and results.json to `output_directory`."""
    detector = Detector.load()
    training_airports, test_airports = generate_scenes(seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs, models = _train_variants(
            detector, training_airports, Path(temporary_directory), seed, report_callback
        )
    scores = _score_variants(detector, models, test_airports)

    for old_path, new_path in rotate_outputs(
        [output_directory / "curves.png", output_directory / "results.json"]
    ).items():
        report_callback(f"note: kept an earlier {old_path.name} as {new_path}")
    plot_curves(
        {name: runs[name] for name in (_PAPER_RUN_NAME, _DEFAULT_RUN_NAME)},
        output_directory / "curves.png",
    )
    document = {
        "iterations": {name: [asdict(metrics) for metrics in run] for name, run in runs.items()},
        "tables": {name: asdict(metrics) for name, metrics in scores.items()},
    }
    write_atomically(output_directory / "results.json", json.dumps(document).encode())
    return PaperResults(runs, scores, len(test_airports))


def _train_variants(
    detector: Detector,
    training_airports: list[Airport],
    temporary_directory: Path,
    seed: int,
    report_callback: Callable[[str], None],
) -> tuple[dict[str, list[IterationMetrics]], ModelVariants]:
    runs, model = {}, detector.model
    models: ModelVariants = {}
    for name, preset, policy in (
        ("original", "paper", None),
        (_PAPER_RUN_NAME, "paper", PaperPolicy(seed)),
        ("no RL", "paper", PaperPolicy(seed, always_transfer=True)),
        (_DEFAULT_RUN_NAME, "default", create_policy("default", seed, is_offline=True)),
    ):
        report_callback(f"running {name}")
        fleet = OfflineFleet(
            detector, ROTATED_VIEWS, temporary_directory / name, preset=preset, seed=seed
        )
        runs[name] = run_iterations(fleet, policy, training_airports)
        models[name] = {
            view: adaptive_view.detector.decode_detections
            for view, adaptive_view in fleet.views.items()
        }
        if policy is None:
            examples = {
                view: adaptive_view.cache.get_examples()
                for view, adaptive_view in fleet.views.items()
            }
    del runs["original"]

    fits = {
        name: {
            view: variants.fit_class_rows(
                model, examples[view], REPORTED_CLASSES, seed, **fit_options
            )
            for view in examples
        }
        for name, fit_options in (
            ("bias", {"train_weights": False}),
            ("weight and bias", {}),
            ("with box rows", {"train_boxes": True}),
        )
    }
    fits["distillation"] = {
        view: variants.distil_biases(model, fit) for view, fit in fits["bias"].items()
    }
    for name, by_view in fits.items():
        models[name] = {
            view: variants.create_fitted_variant(model, fit) for view, fit in by_view.items()
        }
    models["head pruning"] = dict.fromkeys(
        ROTATED_VIEWS, variants.create_pruned_head_variant(detector)
    )
    models[_DEFAULT_RUN_NAME] = models.pop(_DEFAULT_RUN_NAME)
    return runs, models


def _score_variants(
    detector: Detector, models: ModelVariants, test_airports: list[Airport]
) -> dict[str, DetectionMetrics]:
    detections: dict[str, list] = {name: [] for name in models}
    for airport in test_airports:
        for view in ROTATED_VIEWS:
            features = detector.extract_features(render_view_image(view, airport))
            for name, by_view in models.items():
                detections[name].append(
                    unrotate_detections(by_view[view](features), view, *airport.image.shape[:2])
                )
    ground_truths = [
        GroundTruth(airport.boxes, airport.labels)
        for airport in test_airports
        for _ in ROTATED_VIEWS
    ]
    return {
        name: evaluate_detections(run, ground_truths, detector.classes)
        for name, run in detections.items()
    }

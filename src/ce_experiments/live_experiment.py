"""Runs four rotated views, some with faults, on live nodes, and scores them on ground truth.

The demo uses generated airports, and benchmarks/live_loop.py real images. Every stage ends after a
number of scenes or requests, so a slower machine takes longer but does the same work.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import yaml

from ce_console.scene_images import ViewComparison, select_report_scene
from ce_core.config.deployment import create_node_specs
from ce_core.config.fleet import Fleet, load_fleet
from ce_core.detections import Detections
from ce_core.files import PATCH_DIRECTORY_NAME, write_atomically
from ce_core.images import encode_image, read_image
from ce_data.datasets import Sample
from ce_data.metrics import evaluate_detections
from ce_detector import Detector
from ce_experiments.progress import ProgressCallbacks
from ce_experiments.repair_monitor import RepairMonitor
from ce_experiments.rotated_views import ROTATED_VIEWS, rotate_image, unrotate_detections
from ce_fleet.offline import OfflineFleet, Scene
from ce_fleet.supervisor.running_fleet import run_fleet
from ce_policy.run_log import GroundTruthScore
from ce_sources.image_directories import list_scenes

FUSED_VIEW_NAME = "fused"
_SCENE_RATE_HZ = 5.0
_FUSION_DEADLINE_SECONDS = 60.0  # Long, so that a slow machine's results are not dropped as late.

FaultFunction = Callable[[np.ndarray, np.random.Generator], np.ndarray]
DetectionsByView = dict[str, list[Detections]]
"""The detections in each test scene, by view name and under `FUSED_VIEW_NAME`."""


@dataclass(frozen=True)
class LiveExperiment:
    model_path: Path
    output_directory: Path
    """Must be empty: existing patches would be scored as part of the unpatched fleet."""
    training_samples: Sequence[Sample]
    """The images that the fleet adapts on. Their labels are not used."""
    test_samples: Sequence[Sample]
    faults: Mapping[str, FaultFunction]
    """By view."""
    progress: ProgressCallbacks

    @cached_property
    def detector(self) -> Detector:
        return Detector.load(self.model_path)

    @cached_property
    def fleet(self) -> Fleet:
        for view in ROTATED_VIEWS:
            self.set_camera_fault(view, self.faults.get(view))
        document = {
            "model": str(self.model_path.absolute()),
            "output": ".",
            "source": {"rate": _SCENE_RATE_HZ},
            "fusion": {"deadline": _FUSION_DEADLINE_SECONDS},
            "views": {
                view: {"folder": f"learn/{view}", "rotation": settings.rotation}
                for view, settings in ROTATED_VIEWS.items()
            },
        }
        path = self.output_directory / "fleet.yaml"
        path.write_text(yaml.safe_dump(document, sort_keys=False))
        return load_fleet(path)

    @cached_property
    def test_scene_paths(self) -> list[dict[str, Path]]:
        return self._write_test_scenes(
            "test", {view: self.faults.get(view) for view in ROTATED_VIEWS}
        )

    def set_camera_fault(self, view: str, fault: FaultFunction | None) -> None:
        """Rewrite the images that the view's source plays. This also works while the fleet runs."""
        _write_view_images(
            self.output_directory / "learn" / view, self.training_samples, view, fault
        )

    def detect_test_scenes(self, stage_name: str) -> DetectionsByView:
        """Detect with the patches that `save_patches` saved as `stage_name`, if there are any."""
        return self._detect_scenes(self._unpatched_scenes, self.output_directory / stage_name)

    def detect_healthy_scenes(self) -> DetectionsByView:
        """Detect with the unpatched fleet, on the test scenes without the faults."""
        paths = self._write_test_scenes("healthy", dict.fromkeys(self.faults))
        pairs = zip(self._unpatched_scenes, self._extract_features(paths), strict=True)
        scenes = [faulty | healthy for faulty, healthy in pairs]
        return self._detect_scenes(scenes, self.output_directory / "before")

    def save_patches(self, stage_name: str) -> None:
        if (patch_directory := self.output_directory / PATCH_DIRECTORY_NAME).exists():
            shutil.copytree(
                patch_directory, self.output_directory / stage_name / PATCH_DIRECTORY_NAME
            )

    @contextmanager
    def run_nodes(self) -> Iterator[RepairMonitor]:
        with run_fleet(
            self.fleet, create_node_specs(self.fleet, list(ROTATED_VIEWS), include_ground=True)
        ) as running_fleet:
            monitor = RepairMonitor(running_fleet, self.fleet, self.progress)
            running_fleet.spin_until(running_fleet.is_ready)
            yield monitor

    def unrotate_results(self, results: DetectionsByView) -> DetectionsByView:
        return {FUSED_VIEW_NAME: results[FUSED_VIEW_NAME]} | {
            view: [
                unrotate_detections(detections, view, sample.width, sample.height)
                for detections, sample in zip(results[view], self.test_samples, strict=True)
            ]
            for view in ROTATED_VIEWS
        }

    def select_example_scene(
        self, before: DetectionsByView, after: DetectionsByView
    ) -> list[ViewComparison]:
        return select_report_scene(
            [
                ViewComparison(
                    view, ROTATED_VIEWS[view], paths[view], before[view][index], after[view][index]
                )
                for view in ROTATED_VIEWS
            ]
            for index, paths in enumerate(self.test_scene_paths)
        )

    @cached_property
    def _unpatched_scenes(self) -> list[Scene]:
        """Cached, so that only a patched view runs the network on the test scenes again."""
        return self._extract_features(self.test_scene_paths)

    def _write_test_scenes(
        self, directory_name: str, faults: Mapping[str, FaultFunction | None]
    ) -> list[dict[str, Path]]:
        directories = {view: self.output_directory / directory_name / view for view in faults}
        for view, directory in directories.items():
            _write_view_images(directory, self.test_samples, view, faults[view])
        return list(list_scenes(directories).values())

    def _extract_features(self, scene_paths: Sequence[Mapping[str, Path]]) -> list[Scene]:
        fleet = OfflineFleet(
            self.detector, ROTATED_VIEWS, self.output_directory / "before" / PATCH_DIRECTORY_NAME
        )
        return [
            {view: fleet.extract_features(view, read_image(path)) for view, path in scene.items()}
            for scene in self.progress.track_items(scene_paths, "detecting")
        ]

    def _detect_scenes(self, scenes: Sequence[Scene], stage_directory: Path) -> DetectionsByView:
        """Runs in this process without a policy, so no patch is trained on these scenes."""
        fleet = OfflineFleet(self.detector, ROTATED_VIEWS, stage_directory / PATCH_DIRECTORY_NAME)
        results: DetectionsByView = {name: [] for name in (*ROTATED_VIEWS, FUSED_VIEW_NAME)}
        for scene in map(dict, self.progress.track_items(scenes, "scoring")):
            results[FUSED_VIEW_NAME].append(
                fleet.fuse_scene(scene)[0].fused_detections.rescore_for_output(0)
            )
            for view, frame in scene.items():
                results[view].append(
                    fleet.views[view]
                    .detector.decode_detections(frame.frame_features)
                    .rescore_for_output(0)
                )
        return results


def compute_true_scores(
    before: DetectionsByView,
    after: DetectionsByView,
    healthy: DetectionsByView,
    samples: Sequence[Sample],
    class_names: tuple[str, ...],
) -> list[GroundTruthScore]:
    """Score unrotated detections. Classes that the model lacks are excluded from the mean."""

    def compute_map50(detections: list[Detections]) -> float:
        scores = evaluate_detections(detections, samples, class_names).classes
        return float(
            np.mean(
                [
                    metrics.ap50
                    for name, metrics in scores.items()
                    if metrics.objects and name in detections[0].classes
                ]
            )
        )

    return [
        GroundTruthScore(
            view,
            compute_map50(before[view]),
            compute_map50(after[view]),
            compute_map50(healthy[view]),
        )
        for view in [*ROTATED_VIEWS, FUSED_VIEW_NAME]
    ]


def _write_view_images(
    image_directory: Path, samples: Sequence[Sample], view: str, fault: FaultFunction | None
) -> None:
    rng = np.random.default_rng(0)
    for index, sample in enumerate(samples):
        image = read_image(sample.path)
        view_image = rotate_image(fault(image, rng) if fault else image, view)
        write_atomically(image_directory / f"{index:05}.jpg", encode_image(view_image, ".jpg"))

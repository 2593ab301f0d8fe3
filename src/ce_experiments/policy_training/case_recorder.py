"""Records a fault case: runs every action sequence on an in-process fleet with one faulty view."""

import random
import tempfile
import time
import zlib
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ce_core.formats.patch_file import CLASS_PATCH_TYPE
from ce_core.protocols import Transfer
from ce_data.metrics import GroundTruth, evaluate_detections
from ce_detector import Detector
from ce_detector.patching.job import PatchCandidate
from ce_detector.patching.transfer import train_candidate, validate_candidate
from ce_experiments.policy_training.fault_scenarios import FAULTS, WRONG_SCENE_FAULT, FaultScenario
from ce_experiments.rotated_views import ROTATED_VIEWS, rotate_image
from ce_fleet.offline import OfflineFleet, Scene
from ce_policy.action_space import ACTIONS
from ce_policy.cases import EpisodeStep, FaultCase
from ce_policy.policy import MIN_DECISION_SCENES
from ce_policy.reward import compute_reward
from ce_policy.state import SceneHistory, ViewState
from ce_sim.airport import Airport, generate_airport

_FIRST_SEEDS = 3_000_000, 3_100_000  # For training and test scenarios.
_TRAINING_POOL_SIZE, _TEST_SCENE_COUNT, _SCENE_SIDE_PIXELS = 64, 32, 640
_STATES_PER_STEP = 8
_FAULTY_VIEW, *_HEALTHY_VIEWS = ROTATED_VIEWS


def record_case(scenario: FaultScenario, scene_count: int = 40) -> FaultCase:
    """The faulty view trains on `scene_count` scenes, and is scored on separate test scenes."""
    seed = zlib.crc32(scenario.name.encode())
    rng, sampling_rng = np.random.default_rng(seed), random.Random(seed)
    detector, airports, healthy_scenes = _generate_scene_pool(scenario.is_test)
    fault = FAULTS[scenario.fault_name]
    test_airports = airports[_TRAINING_POOL_SIZE:]
    ground_truths = [GroundTruth(airport.boxes, airport.labels) for airport in test_airports]
    base_features = [
        detector.extract_features(fault(airport.image, scenario.severity, rng))
        for airport in test_airports
    ]
    candidates: dict[str, tuple[PatchCandidate | None, float]] = {}
    steps: dict[str, EpisodeStep] = {}

    with tempfile.TemporaryDirectory() as temporary_directory:
        fleet = OfflineFleet(detector, ROTATED_VIEWS, Path(temporary_directory), seed=seed)
        adaptive_view, training_scenes = fleet.views[_FAULTY_VIEW], []
        for index in sampling_rng.sample(range(_TRAINING_POOL_SIZE), scene_count):
            image = airports[index - (scenario.fault_name == WRONG_SCENE_FAULT)].image
            frame = fleet.extract_features(_FAULTY_VIEW, fault(image, scenario.severity, rng))
            training_scenes.append(healthy_scenes[index] | {_FAULTY_VIEW: frame})
            fleet.fuse_scene(training_scenes[-1])

        def record_subtree(
            action_path: str, step: EpisodeStep, scenes: list[Scene], test_features: list
        ) -> None:
            escalation_level, current_detector = int(action_path[-1:] or 0), adaptive_view.detector
            test_features = [
                current_detector.refresh_features(features) for features in test_features
            ]
            map50 = evaluate_detections(
                [current_detector.decode_detections(features) for features in test_features],
                ground_truths,
                current_detector.classes,
            ).map50
            states = _sample_states(fleet, scenes, escalation_level, sampling_rng)
            steps[action_path] = replace(step, states=states, true_map50=map50)
            for action in range(len(ACTIONS) - 1, escalation_level, -1):
                adaptive_view.active_model.detector, patch_type = current_detector, ACTIONS[action]
                request = Transfer(_FAULTY_VIEW, 1, patch_type, deficit=states[0].deficit)
                job, start_time = (
                    adaptive_view.patch_trainer.create_job(request),
                    time.process_time(),
                )
                # Other patch types are trained from the base model, so their candidate is reused.
                if patch_type == CLASS_PATCH_TYPE or patch_type not in candidates:
                    candidates[patch_type] = (
                        train_candidate(patch_type, job),
                        time.process_time() - start_time,
                    )
                candidate, seconds = candidates[patch_type]
                start_time = time.process_time()
                validation = validate_candidate(job, candidate)
                seconds += time.process_time() - start_time
                report = adaptive_view.patch_trainer.finish_transfer(
                    request, job, replace(validation, cpu_seconds=seconds)
                )
                next_step = EpisodeStep(
                    [], 0.0, compute_reward(report), report.seconds, report.size
                )
                record_subtree(
                    action_path + str(action),
                    next_step,
                    [dict(scene) for scene in scenes],
                    test_features,
                )

        record_subtree("", EpisodeStep([], 0.0), training_scenes, base_features)
    return FaultCase(scenario.fault_name, steps)


def _sample_states(
    fleet: OfflineFleet, scenes: list[Scene], last_action_index: int, rng: random.Random
) -> list[ViewState]:
    scene_counts, states = [fleet.fuse_scene(scene)[1] for scene in scenes], []
    for _ in range(_STATES_PER_STEP):
        history, start = SceneHistory(), rng.randrange(len(scene_counts))
        for counts in (scene_counts * 2)[start : start + MIN_DECISION_SCENES]:
            history.add_scene(counts, counts.views.index(_FAULTY_VIEW))
        states.append(history.compute_state(last_action_index))
    return states


@lru_cache(1)
def _generate_scene_pool(is_test: bool) -> tuple[Detector, list[Airport], list[Scene]]:
    """Return the detector, all airports, and the healthy views' features of the training ones."""
    detector, first_seed = Detector.load(device="cpu", threads=1), _FIRST_SEEDS[is_test]
    airports = [
        generate_airport(first_seed + index, _SCENE_SIDE_PIXELS)
        for index in range(_TRAINING_POOL_SIZE + _TEST_SCENE_COUNT)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        fleet = OfflineFleet(detector, ROTATED_VIEWS, Path(temporary_directory))
        healthy_scenes = [
            {
                view: fleet.extract_features(view, rotate_image(airport.image, view))
                for view in _HEALTHY_VIEWS
            }
            for airport in airports[:_TRAINING_POOL_SIZE]
        ]
    return detector, airports, healthy_scenes

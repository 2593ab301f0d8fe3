import random

from ce_detector.patching.methods import sensor
from ce_experiments.policy_training import case_recorder
from ce_experiments.policy_training.fault_scenarios import FAULT_SCENARIOS, FaultScenario
from ce_policy.cases import EpisodeStep, FaultCase
from ce_policy.state import ViewState
from ce_policy.training import NO_FAULT, compare_policies, train_dqn

ACTION_PATHS = ["", "1", "2", "3", "12", "13", "23", "123"]


def create_synthetic_case(fault, loss, effective_action):
    """Only `effective_action` helps, and the drifting statistic indicates which action that is."""
    steps = {}
    for path in ACTION_PATHS:
        remaining_loss = 0.0 if str(effective_action) in path else loss
        drift = (0.0, 3.0 * (effective_action == 1), 3.0 * (effective_action == 2), 0.0, 0.0, 0.0)
        state = ViewState(
            1 - remaining_loss, remaining_loss, 0.0, remaining_loss, drift, int(path[-1:] or 0)
        )
        seconds = {"": 0, "1": 100, "2": 300, "3": 50}[path[-1:]]
        steps[path] = EpisodeStep(
            [state],
            1 - remaining_loss,
            loss * path.endswith(str(effective_action)) - seconds / 1e4,
            seconds,
        )
    return FaultCase(fault, steps)


def test_dqn_beats_thresholds_when_the_drift_determines_the_patch_type():
    rng = random.Random(0)
    training, testing = (
        [
            create_synthetic_case(NO_FAULT, 0, 0),
            *(
                create_synthetic_case("x", rng.uniform(0.1, 0.3), 1 + index % 2)
                for index in range(12)
            ),
        ]
        for _ in range(2)
    )
    outcomes = {
        name: rows[0]
        for name, rows in compare_policies(
            training, testing, [train_dqn(training, 0, 2500)]
        ).items()
    }
    assert outcomes["never"].tolist() == [0, 0, 0]
    assert outcomes["always"][1] == 4 * 300
    assert outcomes["dqn"][2] > outcomes["threshold"][2] > outcomes["random"][2]


def test_fault_types_are_disjoint_from_training_fault_types():
    training, testing = (
        {scenario.fault_name for scenario in FAULT_SCENARIOS if scenario.is_test == is_test}
        for is_test in (False, True)
    )
    assert training & testing == {NO_FAULT}


def test_recorded_case_covers_every_action_path_and_round_trips(monkeypatch):
    monkeypatch.setattr(case_recorder, "_TRAINING_POOL_SIZE", 12)
    monkeypatch.setattr(case_recorder, "_TEST_SCENE_COUNT", 6)
    generate_uncached_pool = case_recorder._generate_scene_pool.__wrapped__
    monkeypatch.setattr(case_recorder, "_generate_scene_pool", generate_uncached_pool)
    monkeypatch.setattr(sensor, "_MAX_STEPS", 8)
    case = FaultCase.from_json(
        case_recorder.record_case(FaultScenario(False, "haze", 0.9), scene_count=12).to_json()
    )
    assert sorted(case.steps) == sorted(ACTION_PATHS)
    assert case.compute_outcome("1").map50_gain > 0.05 and case.steps["1"].reward > 0
    assert case.steps["1"].states[0].deficit < case.steps[""].states[0].deficit
    assert (
        case.compute_outcome("12").cpu_seconds
        > case.compute_outcome("2").cpu_seconds
        > case.compute_outcome("3").cpu_seconds
    )

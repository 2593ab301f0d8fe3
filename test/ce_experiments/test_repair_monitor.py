from ce_experiments.repair_monitor import RepairProgress
from ce_policy.policy import MIN_DECISION_SCENES


def record_scenes(progress, scene_count):
    for _ in range(scene_count):
        progress.record_scene()
    return progress.is_finished


def test_a_repair_waits_for_a_pending_request_and_then_for_the_next_decision():
    progress = RepairProgress(requested_action_ids={1})
    assert not record_scenes(progress, 10_000)
    progress.answered_action_ids.add(1)
    assert not record_scenes(progress, MIN_DECISION_SCENES)
    assert record_scenes(progress, MIN_DECISION_SCENES)


def test_a_repair_ends_at_the_request_limit_even_if_reports_are_lost():
    assert record_scenes(RepairProgress({1, 2, 3}, {1, 2, 3}), 1)
    assert not record_scenes(RepairProgress({1, 2, 3}, {1, 2}), 1)
    assert record_scenes(RepairProgress({1, 2, 3, 4}), 1)

import itertools
from dataclasses import replace

import pytest

from builders import make_agreement_counts
from ce_core.formats.patch_file import AUTOMATIC_PATCH_TYPES
from ce_core.protocols import CANCELLED_REASON, PatchReport, PatchStatus
from ce_policy.factory import create_policy
from ce_policy.paper import PaperPolicy
from ce_policy.policy import MIN_DECISION_SCENES
from ce_policy.reward import compute_cost
from ce_policy.rounds import SCENES_PER_ROUND
from ce_policy.run_log import RequestState

FRAME_IDS = itertools.count(1)
WARM_UP_ROUNDS = MIN_DECISION_SCENES // SCENES_PER_ROUND


@pytest.fixture
def policy():
    return create_policy("default", 0)


def run_rounds(policy, round_count, agreed_count, drift=0.0, now=0.0):
    requests = []
    for _ in range(round_count):
        for _ in range(SCENES_PER_ROUND):
            policy.record_scene(
                make_agreement_counts(agreed_count, frame_number=next(FRAME_IDS), drift=drift)
            )
        requests += policy.close_round(now)
    return requests


def send_report(policy, request, *, accepted):
    metrics = 0.4, 0.7, 0.5, 0.8, 10.0, 1000 * accepted
    policy.handle_report(
        PatchReport(request.view, request.action, request.remedy, "", accepted, "reason", *metrics)
    )
    return next(
        decision
        for decision in reversed(policy.run_log.decisions)
        if decision.action == request.remedy
    )


def test_healthy_fleet_is_never_patched_and_logs_one_skip_per_view(policy):
    assert run_rounds(policy, 200, agreed_count=10) == []
    assert [decision.action for decision in policy.run_log.decisions] == ["skip"] * 3


def test_only_the_faulty_view_gets_a_request_and_one_at_a_time(policy):
    assert run_rounds(policy, WARM_UP_ROUNDS - 1, 6, -1.5) == []
    [request] = run_rounds(policy, 20, 6, -1.5)
    assert request.view == "c" and request.remedy in AUTOMATIC_PATCH_TYPES[:2]


@pytest.mark.parametrize("accepted", [True, False])
def test_reward_is_the_gain_minus_the_cost_and_updates_the_dqn(policy, accepted):
    [request], update_count = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5), policy.dqn.update_count
    expected = 0.3 * accepted - compute_cost(10, 1000 * accepted)
    assert send_report(policy, request, accepted=accepted).reward == pytest.approx(expected)
    run_rounds(policy, WARM_UP_ROUNDS, 10, -1.5)
    assert policy.dqn.update_count == update_count + 1


def test_refused_patches_are_retried_with_backoff(policy):
    request_rounds = []
    for _ in range(300):
        for request in run_rounds(policy, 1, 6, -1.5):
            request_rounds.append(policy.round_number)
            send_report(policy, request, accepted=False)
    assert 3 <= len(request_rounds) <= 12 and request_rounds[-1] > 60


def test_request_excludes_frames_from_before_a_change(policy):
    assert run_rounds(policy, 10, agreed_count=10) == []
    change_frame_id = next(FRAME_IDS)
    [request] = run_rounds(policy, WARM_UP_ROUNDS + 1, 6, -1.5)
    assert change_frame_id < request.since <= change_frame_id + SCENES_PER_ROUND


def test_rollback_resets_the_escalation_after_a_longer_delay(policy):
    [first] = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5)
    send_report(policy, first, accepted=True)
    policy.handle_report(PatchReport("c", 0, first.remedy, "", False, "rolled back"))
    assert run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5) == []
    [second] = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5)
    assert second.remedy == first.remedy and second.since > first.since


def test_request_without_a_report_times_out(policy):
    assert (
        len(run_rounds(policy, 10, 6, -1.5)) == len(run_rounds(policy, 1, 6, -1.5, now=1000)) == 1
    )
    assert RequestState.NO_REPORT in [decision.outcome for decision in policy.run_log.decisions]


def test_request_is_unfinished_until_its_report_arrives(policy):
    [request] = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5)
    [decision] = policy.run_log.list_unanswered_requests()
    assert (decision.view, decision.action, decision.outcome) == (
        "c",
        request.remedy,
        RequestState.UNFINISHED,
    )
    send_report(policy, request, accepted=True)
    assert policy.run_log.list_unanswered_requests() == []


@pytest.mark.parametrize("drift", [0.0, -1.5], ids=["image changes", "image stays"])
def test_request_is_cancelled_once_when_the_fault_ends(policy, drift):
    [request], update_count = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5), policy.dqn.update_count
    assert run_rounds(policy, 10, 10, drift) == [replace(request, cancel=True)]
    policy.handle_report(
        PatchReport("c", request.action, request.remedy, "", False, CANCELLED_REASON)
    )
    assert run_rounds(policy, 10, 10, drift) == [] and not policy.pending_transfers
    assert CANCELLED_REASON in [decision.outcome for decision in policy.run_log.decisions]
    assert policy.dqn.update_count == update_count
    [next_request] = run_rounds(policy, WARM_UP_ROUNDS + 1, 6, -3.0)
    assert not next_request.cancel and next_request.since > request.since


def test_request_stays_pending_if_the_fault_only_changes_or_pauses(policy):
    run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5)
    assert (
        run_rounds(policy, 10, 8, -0.5)
        + run_rounds(policy, 1, 10)
        + run_rounds(policy, 10, 6, -1.5)
        == []
    )
    assert len(policy.pending_transfers) == 1


def test_failure_or_restart_repeats_the_request_without_a_dqn_update(policy):
    [first], update_count = run_rounds(policy, WARM_UP_ROUNDS, 6, -1.5), policy.dqn.update_count
    policy.handle_report(
        PatchReport("c", first.action, first.remedy, "", False, "failed: no memory")
    )
    [second] = run_rounds(policy, 2, 6, -1.5)
    policy.record_scene(make_agreement_counts(6, frame_number=10**18, drift=-1.5))
    [third] = policy.close_round()
    assert first.remedy == second.remedy == third.remedy and policy.dqn.update_count == update_count


def test_scenes_with_few_objects_eventually_lead_to_a_decision(policy):
    sparse_scene, empty_scene = (
        replace(
            make_agreement_counts(0, drift=-1.5), counts=make_agreement_counts(0).counts // divisor
        )
        for divisor in (10, 99)
    )
    for scene in ([sparse_scene] + [empty_scene] * 20) * MIN_DECISION_SCENES:
        policy.record_scene(scene)
    policy.close_round()
    assert [decision.view for decision in policy.run_log.decisions] == [*"abc"]


def test_paper_policy_follows_the_published_state_reward_and_freezing():
    policy = PaperPolicy(seed=0)
    for agreed_count in (1, 2, 3, 4, 5, 6, 8, 1):
        requests = run_rounds(policy, 1, agreed_count)
        assert [(request.view, request.class_name) for request in requests] in (
            [],
            [(view, "jet") for view in "abc"],
        )
        for request in requests:
            policy.handle_report(
                PatchReport(request.view, request.action, "class", "jet", True, "applied")
            )
    decisions = list(policy.run_log.decisions)
    assert (decisions[0].edge, decisions[0].cloud, decisions[0].gap) == pytest.approx((0.7, 1, 0.3))
    assert {decision.action for decision in decisions[:-1]} == {"skip", "transfer"}
    expected_reward = decisions[0].gap
    for decision, next_decision in itertools.pairwise(decisions):
        expected_reward = next_decision.gap if decision.action == "transfer" else expected_reward
        assert decision.reward == pytest.approx(expected_reward)
    assert (len(decisions), decisions[-1].action, policy.frozen_classes) == (7, "freeze", {"jet"})


@pytest.mark.parametrize(
    ("accepted", "reason", "patch_id", "expected"),
    [
        (True, "applied", "1a", PatchStatus.APPLIED),
        (False, "rolled back by an operator", "1a", PatchStatus.REMOVED),
        (False, "refused: lower mAP50 on the guard set", "", PatchStatus.REFUSED),
        (False, "refused: the view has no such remedy", "", PatchStatus.UNSUPPORTED),
        (False, "cancelled: the fault has gone", "", PatchStatus.CANCELLED),
        (False, "failed: out of memory", "", PatchStatus.FAILED),
    ],
)
def test_stored_report_fields_decode_to_a_status(accepted, reason, patch_id, expected):
    assert PatchReport("c", 1, "sensor", "", accepted, reason, patch=patch_id).status is expected

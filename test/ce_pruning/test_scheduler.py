"""Complete in-process runs, on the same code that the nodes run."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ce_classifier import training
from ce_classifier.classifier import Classifier
from ce_core.config.settings import PruningSettings
from ce_core.errors import InputError
from ce_core.output_kinds import PRUNED_MODEL
from ce_pruning import scheduler
from ce_pruning.blobs import BlobStore
from ce_pruning.data_partition import ClientDataset, partition_indices
from ce_pruning.local import create_local_fleet, run_local_round
from ce_pruning.presets import create_scheduler
from ce_pruning.result import run_pruning
from ce_pruning.session import PruningSession
from ce_pruning.tasks import load_task
from ce_pruning.tasks import task as task_module
from ce_pruning.uav import PruningClient


@pytest.fixture(scope="module")
def task(classifier):
    return load_task(classifier, "reference", 0)


@pytest.fixture(scope="module")
def data(task, stripes):
    return task.load_data(stripes, for_evaluation=False)


@pytest.fixture
def create_session(task, data, tmp_path, monkeypatch):
    """A factory that returns a session and the list of requests that it sends."""

    monkeypatch.setattr(scheduler, "_STEPS_PER_STAGE", 4)
    monkeypatch.setattr(scheduler, "_MAX_TICKS", 8)
    monkeypatch.setattr(task_module, "_MIN_BENCHMARK_SECONDS", 0)

    def create_session(budget=32, fail_at=None, **overrides):
        partitions = partition_indices(data.labels, 2, 0, 0)
        edges = create_local_fleet(data, partitions, 2, tmp_path, device="reference", budget=budget)
        requests = []

        def send_request(request, timeout_seconds):
            requests.append(request)
            if len(requests) == fail_at:
                raise KeyboardInterrupt
            return run_local_round(edges, request, timeout_seconds)

        names = [uav.name for uav in itertools.chain(*edges)]
        return PruningSession(
            task, PruningSettings(**overrides), names, send_request, tmp_path
        ), requests

    return create_session


@settings(max_examples=6)
@given(st.lists(st.integers(0, 4), min_size=24, max_size=24), st.integers(1, 3))
def test_distributed_ranks_equal_central_ranks_for_any_partition(
    task, data, tmp_path_factory, uav_indices, edge_count
):
    def collect_ranks(partitions, edge_count):
        directory = tmp_path_factory.mktemp("ranks")
        fleet = create_local_fleet(data, partitions, edge_count, directory, device="reference")
        names = [uav.name for uav in itertools.chain(*fleet)]
        all_clients_settings = PruningSettings(sample=1, quorum=0.01)
        session = PruningSession(
            task,
            all_clients_settings,
            names,
            partial(run_local_round, fleet),
            directory,
            validation_data=data,
        )
        return session.collect_ranks("rank", 0, 0)[0]

    image_indices = np.arange(24) * 6
    # Disable bfloat16, whose rounding depends on the batch size.
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training, "autocast", lambda _: torch.autocast("cpu", enabled=False))
        central = collect_ranks([image_indices], 1)
        distributed = collect_ranks(
            [image_indices[np.array(uav_indices) == uav] for uav in range(5)], edge_count
        )
    assert distributed == pytest.approx(central, rel=2e-3, abs=1e-4 * central.mean())
    assert np.count_nonzero(central) > 1152


def test_without_fine_tuning_no_weights_are_sent_and_budgets_hold(create_session, tmp_path):
    session, requests = create_session(budget=10, macs=0.5, tuning=False, minutes=0.01)
    result = run_pruning(session, tmp_path / "out")
    assert 0.4 < result["macs"] / result["original"]["macs"] <= 0.5 and result["goal_met"]
    assert {request.snapshot.weights_blob for request in requests} == {
        requests[0].snapshot.original_blob
    }
    for uav in result["nodes"].values():
        assert 0 < uav["samples"] <= 10 * uav["rounds"]
    assert Classifier.load(tmp_path / "out", device="reference").model.identity == result["model"]
    assert PRUNED_MODEL.matches_file(tmp_path / "out")


def test_result_never_scores_below_the_floor(create_session, tmp_path):
    result = run_pruning(create_session(ratio=0.96, floor=0.7, tuning=False)[0], tmp_path / "out")
    assert not result["goal_met"] and not result["stages"][0]["passed"], result["stages"]
    assert result["accuracy"] >= 0.7 and 0 < result["filters_pruned"] < 0.96, result["stages"]


def test_without_a_goal_the_result_is_the_smallest_model_within_tolerance(create_session, tmp_path):
    result = run_pruning(create_session(tolerance=0.3, tuning=False)[0], tmp_path / "out")
    passed = [stage["macs"] for stage in result["stages"] if stage["passed"]]
    assert result["macs"] == min(passed) < 0.7 * result["original"]["macs"]
    assert result["accuracy"] >= result["original"]["accuracy"] - 0.3


def test_model_outside_tolerance_is_not_deployed(create_session, tmp_path):
    session, requests = create_session(ratio=0.96, tuning=False, minutes=0.01)
    views = run_pruning(session, tmp_path / "out", deploy=True)["views"]
    assert len(views) == 2 and all(text.startswith("not offered") for text in views.values())
    assert "adopt" not in {request.parameters.work for request in requests}


def test_unreachable_goal_is_rejected_before_any_round(create_session, tmp_path):
    session, requests = create_session(ratio=0.99)
    with pytest.raises(InputError, match=r"the narrowest model has 0\.965"):
        run_pruning(session, tmp_path / "out")
    assert not requests


def test_interrupted_run_resumes_and_its_checkpoint_rejects_other_settings(
    create_session, tmp_path
):
    session, first_requests = create_session(ratio=0.7, fail_at=6)
    with pytest.raises(KeyboardInterrupt):
        run_pruning(session, tmp_path / "out")
    with pytest.raises(InputError, match="different model, data or settings"):
        create_session(ratio=0.5)
    session, resumed_requests = create_session(ratio=0.7)
    result = run_pruning(session, tmp_path / "out")
    assert (
        resumed_requests[0].parameters.round == 7
        and resumed_requests[0].parameters.run == first_requests[0].parameters.run
    )
    assert resumed_requests[0].snapshot.identity == first_requests[-1].snapshot.identity
    assert result["filters_pruned"] >= 0.7 and result["goal_met"]


def test_paper_preset_downloads_all_weights_in_each_round(create_session):
    session, requests = create_session(ratio=0.25, tuning=False)
    create_scheduler("paper", session, 0).run_schedule()
    ranked = [request.snapshot for request in requests if request.parameters.work == "signed_rank"]
    assert len(ranked) == 1152 * 0.25 / 32 == len({snapshot.weights_blob for snapshot in ranked})
    assert session.pruned_filter_fraction == 0.25


def test_missing_quorum_ends_the_run_and_names_the_cause(task, data, tmp_path):
    empty_client = PruningClient(
        "u", BlobStore(tmp_path / "files"), lambda *_: ClientDataset([], [])
    )
    session = PruningSession(
        task,
        PruningSettings(deadline=1),
        ["u"],
        partial(run_local_round, [[empty_client]]),
        tmp_path,
    )
    with pytest.raises(InputError, match=r"no quorum .*u: the UAV has no training images"):
        session.collect_ranks("rank", 0, 0)

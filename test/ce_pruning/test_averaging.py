"""Validation and merging of replies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ce_core.errors import InputError
from ce_pruning.averaging import ServerMomentum, average_tensors, merge_replies
from ce_pruning.rounds import RoundParameters, RoundReply, RoundRequest, compute_layout_hash
from ce_pruning.snapshot import ModelSnapshot

PLAN = np.arange(11) % 3 > 0


def make_statistics(values, counter=0):
    return {
        "n.running_mean": values.mean(0, dtype=np.float32),
        "n.running_var": values.var(0, dtype=np.float32),
        "n.num_batches_tracked": np.array(counter),
    }


def make_request(round_type="train", tensors=None, round_number=4):
    expected = compute_layout_hash(tensors or make_statistics(np.ones((2, 3))))
    parameters = RoundParameters(
        run="r", round=round_number, work=round_type, uavs=("a", "b"), layout=expected
    )
    return RoundRequest(
        parameters, ModelSnapshot("0" * 32, "1" * 32, PLAN | True, PLAN, {"u.limit": np.ones(())})
    )


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(0, 99))
def test_merged_statistics_equal_pooled_statistics_in_any_grouping(counts, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(rng.normal(0, 5), 1, (count, 3)) * [1, 10, 0] for count in counts]
    states = [make_statistics(part, n) for n, part in enumerate(parts)]
    split_index = 1 + seed % (len(counts) - 1)
    edges = [
        average_tensors(states[edge_slice], counts[edge_slice])
        for edge_slice in (slice(split_index), slice(split_index, None))
    ]
    pooled = make_statistics(np.concatenate(parts))
    for merged in (
        average_tensors(states, counts),
        average_tensors(edges, [sum(counts[:split_index]), sum(counts[split_index:])]),
    ):
        assert (
            compute_layout_hash(merged) == compute_layout_hash(pooled)
            and (merged["n.running_var"] > 0).all()
        )
        for name in ("n.running_mean", "n.running_var"):
            assert merged[name] == pytest.approx(pooled[name], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("round_type", "expected"), [("rank", 1.75), ("signed_rank", 2.5)])
def test_cloud_weights_edges_equally_only_for_signed_ranks(round_type, expected):
    request = make_request(round_type, {"ranks": np.ones(1)})
    edges = [
        RoundReply.from_request(request, {"ranks": np.array([r])}, count=n)
        for r, n in ((1.0, 30), (4.0, 10))
    ]
    edges.append(RoundReply.from_request(request, {}, missing={"c": "no answer"}))
    merged = merge_replies(request, edges, {"d": "late"}, {}, in_cloud=True)
    assert merged.tensors["ranks"] == [expected]
    assert (merged.metadata.count, set(merged.metadata.missing)) == (40, {"c", "d"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n.running_mean": np.float32([0, np.nan, 0])}, "not finite"),
        ({"n.running_var": np.float32([1, np.inf, 1])}, "not finite"),
        ({"n.running_var": np.float32([1, -1, 1])}, "negative"),
        ({"n.running_var": np.float32([1, 1])}, "differ from the request"),
        ({"n.num_batches_tracked": np.array(1.5)}, "differ from the request"),
        ({"image": np.zeros(3)}, "differ from the request"),
    ],
)
def test_malformed_tensors_are_rejected(change, cause):
    valid_tensors = make_statistics(np.ones((2, 3)))
    RoundReply.from_request(make_request(), valid_tensors, count=2).validate_against(make_request())
    with pytest.raises(InputError, match=f"malformed: .*{cause}"):
        RoundReply.from_request(make_request(), valid_tensors | change, count=2).validate_against(
            make_request()
        )


def test_reply_to_another_round_or_model_is_stale():
    valid_tensors = make_statistics(np.ones((2, 3)))
    for reply in (
        RoundReply.from_request(make_request(round_number=3), valid_tensors, count=1),
        RoundReply.from_request(make_request(), valid_tensors, model="other"),
    ):
        with pytest.raises(InputError, match="stale"):
            reply.validate_against(make_request())


def test_request_round_trips_through_its_file(tmp_path):
    (tmp_path / "order").write_bytes(make_request().encode())
    loaded = RoundRequest.load(tmp_path / "order")
    assert (loaded.parameters, loaded.snapshot.identity) == (
        make_request().parameters,
        make_request().snapshot.identity,
    )
    assert loaded.snapshot.plan.tolist() == PLAN.tolist()


def test_momentum_applies_to_weights_and_not_to_statistics():
    def make_tensors(value):
        return {"w": np.float16([value]), **make_statistics(np.full((2, 1), value), counter=value)}

    momentum = ServerMomentum(0.5)
    assert momentum.apply_momentum(make_tensors(0), make_tensors(2))["w"] == [3]
    updated = momentum.apply_momentum(make_tensors(3), make_tensors(4))
    assert updated["w"] == [5] and compute_layout_hash(updated) == compute_layout_hash(
        make_tensors(4)
    )
    assert updated["n.running_mean"] == [4] and updated["n.num_batches_tracked"] == 4

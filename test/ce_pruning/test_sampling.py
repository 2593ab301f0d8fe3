"""Data partitioning and client sampling."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ce_pruning.client_sampler import ClientSampler
from ce_pruning.data_partition import partition_indices

LABELS = np.arange(2000) % 10
NAMES = [f"u{number}" for number in range(10)]


@given(st.integers(1, 12), st.sampled_from([0, 0.05, 0.5, 100]), st.integers(0, 99))
def test_every_image_is_assigned_to_exactly_one_uav(uav_count, concentration, seed):
    assert sorted(
        np.concatenate(partition_indices(LABELS, uav_count, concentration, seed))
    ) == list(range(len(LABELS)))


def test_lower_concentration_gives_more_label_skew():
    def compute_majority_fraction(concentration):
        partitions = filter(len, partition_indices(LABELS, 10, concentration, 0))
        return np.mean(
            [np.bincount(LABELS[indices]).max() / len(indices) for indices in partitions]
        )

    assert (
        0.099
        < compute_majority_fraction(0)
        < 0.101
        < compute_majority_fraction(5)
        < compute_majority_fraction(0.5)
        < compute_majority_fraction(0.05)
    )


@given(st.floats(0.01, 1), st.integers(0, 99))
def test_all_uavs_are_sampled_equally_often(sample_fraction, seed):
    sampler = ClientSampler(NAMES, sample_fraction, 0.5, seed)
    samples = [sampler.sample_clients() for _ in range(30)]
    assert {len(set(sample)) for sample in samples} == {max(round(10 * sample_fraction), 1)}
    assert np.ptp([Counter(sum(samples, ()))[name] for name in NAMES]) <= 1


def test_unresponsive_uavs_are_sampled_in_addition_and_excluded_from_the_quorum():
    sampler = ClientSampler(NAMES, 0.3, 0.5, 0)
    assert not sampler.check_quorum(NAMES, NAMES[:6])
    samples = [sampler.sample_clients() for _ in range(4)]
    assert {len(set(sample) - sampler.unresponsive_uavs) for sample in samples} == {3}
    assert sampler.unresponsive_uavs <= set(sum(samples, ()))
    assert sampler.check_quorum(NAMES[:9], NAMES[1:6]) and sampler.unresponsive_uavs == set(
        NAMES[1:6]
    )

import numpy as np

from outlast_observability.report.thinning import extremes


def test_every_lone_spike_and_both_ends_survive():
    x, y = np.arange(200_000.0), np.random.default_rng(0).normal(size=200_000)
    spikes = [1, 666, 77_777, 199_998]
    y[spikes] = 50, -50, 9, 50
    kept = extremes(x, y, buckets=300)
    assert len(kept) <= 602
    assert {0, *spikes, 199_999} <= set(kept.tolist())


def test_points_that_crowd_into_a_few_buckets_are_thinned_too():
    x = np.concatenate([np.zeros(1000), np.full(1000, 1e6)])
    assert extremes(x, np.arange(2000.0), buckets=300).tolist() == [0, 999, 1000, 1999]

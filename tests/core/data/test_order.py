from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_core.data.mix import MAX_CYCLE, mix_by
from outlast_core.data.order import TrainingOrder, ValidationOrder
from outlast_core.data.permutation import Permutation

written_weights = st.lists(st.integers(1, 200).map(lambda n: n / 100), min_size=1, max_size=12)
any_weights = st.lists(
    st.one_of(st.integers(1, 10**12), st.floats(1e-9, 1e3)), min_size=1, max_size=40
)


def largest_error(weights, counts):
    shares = [Fraction(str(weight)) for weight in weights]
    per_share = sum(counts) / sum(shares)
    return max(abs(count - share * per_share) for count, share in zip(counts, shares, strict=True))


def walk(weights, start, slots):
    """Checks that each source goes on with no repeat and no gap, and yields the counts."""
    mix = mix_by(weights)
    counts = mix.counts(start)
    assert sum(counts) == start
    for slot in range(start, start + slots):
        source, position = mix.draw(slot)
        assert position == counts[source]
        counts[source] += 1
        yield counts
    assert counts == mix.counts(start + slots)


@given(st.integers(1, 600), st.integers(0, 2**53))
def test_a_permutation_gives_every_index_once(size, seed):
    shuffle = Permutation(size, seed)
    assert sorted(shuffle[index] for index in range(size)) == list(range(size))


@pytest.mark.parametrize("size", [3, 5, 70])
def test_over_many_keys_an_index_lands_everywhere_equally_often(size):
    landed = np.bincount([Permutation(size, key)[1] for key in range(3000)], minlength=size)
    chi_square = ((landed - 3000 / size) ** 2 / (3000 / size)).sum()
    assert chi_square < size + 5 * (2 * size) ** 0.5


def test_neighbours_in_a_huge_source_are_spread_and_unrelated():
    size = 488_281_250
    places = np.array([Permutation(size, 0)[index] / size for index in range(4000)])
    assert np.histogram(places, 10, (0, 1))[0].min() > 320
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.06


@settings(max_examples=40)
@given(written_weights, st.integers(0, 10**12))
def test_a_mix_of_weights_as_people_write_them_is_within_one_sample(weights, start):
    assert all(largest_error(weights, counts) < 1 for counts in walk(weights, start, 100))


@settings(max_examples=40)
@given(any_weights, st.integers(0, 10**15))
def test_a_mix_of_any_weights_is_within_two_samples(weights, start):
    assert all(largest_error(weights, counts) < 2 for counts in walk(weights, start, 30))


@given(st.lists(st.integers(MAX_CYCLE, 10**10), min_size=1, max_size=30), st.integers(1, 9))
def test_a_mix_by_size_ends_each_epoch_with_every_source(sizes, epochs):
    assert mix_by(sizes).counts(epochs * sum(sizes)) == [epochs * size for size in sizes]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 99))
def test_each_epoch_has_every_sample_once(sizes, seed):
    order, epoch = TrainingOrder(sizes, sizes, seed), sum(sizes)
    everything = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    for first in 0, epoch, 1000 * epoch:
        assert sorted(order[first + slot] for slot in range(epoch)) == everything


def test_each_seed_source_and_epoch_has_its_own_shuffle():
    shuffles = set()
    for seed in 0, 1:
        order = TrainingOrder([30, 30], [1, 1], seed)
        samples = [order[slot] for slot in range(120)]
        for wanted in 0, 1:
            indices = tuple(index for source, index in samples if source == wanted)
            shuffles |= {indices[:30], indices[30:]}
    assert len(shuffles) == 8


def test_the_order_never_changes_between_versions():
    """Stored jobs resume on it."""
    weighted = TrainingOrder([10**9, 77], [0.6, 0.4], seed=0)
    assert [weighted[slot] for slot in (0, 1, 2, 10**9 + 1)] == [
        (0, 687348786),
        (1, 33),
        (0, 775460224),
        (1, 32),
    ]
    sizes = [300_000_007, 123_457, 99_999_989]
    assert [TrainingOrder(sizes, sizes, 7)[slot] for slot in (0, 1, 2, 10**9)] == [
        (0, 148647484),
        (2, 55367661),
        (0, 127813621),
        (2, 66956947),
    ]
    assert [ValidationOrder([1000, 500], [2, 1], 3)[row] for row in range(3)] == [
        (0, 179),
        (0, 521),
        (1, 168),
    ]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 50)), max_size=6), st.integers(0, 200))
def test_validation_is_distinct_samples_capped_by_what_exists(sources, limit):
    sizes, weights = [size for size, _ in sources], [weight for _, weight in sources]
    order = ValidationOrder(sizes, weights, limit)
    samples = {order[row] for row in range(len(order))}
    assert len(samples) == len(order) == min(limit, sum(sizes))
    assert all(index < sizes[source] for source, index in samples)


def test_validation_follows_the_weights_until_a_source_is_spent():
    order = ValidationOrder([1000, 1000, 4], [3, 1, 4], 44)
    counts = Counter(order[row][0] for row in range(44))
    assert counts[2] == 4
    assert abs(counts[0] - 30) <= 1

"""What phases do to the order of samples."""

from collections import Counter, defaultdict
from itertools import batched

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_core.data.mix import phase_mix_by
from outlast_core.data.quota import Quota
from tests.core.courses import course_of, reader_of, sources, spec_of, steps_of
from tests.core.data.test_order import largest_error

STEPS = 16
sizes = st.sampled_from([3, 7, 12, 29, 61])


def mixes(weights):
    by_size = st.dictionaries(sizes, st.none(), min_size=1)
    return st.dictionaries(sizes, weights, min_size=1) | by_size


phase = st.fixed_dictionaries(
    {"fromStep": st.integers(1, STEPS), "learningRate": st.just(0.1)},
    optional={
        "globalBatchSize": st.integers(1, 9),
        "sources": mixes(st.floats(0.001, 1) | st.integers(1, 9)),
        "skipSteps": st.integers(1, 3),
    },
)


@settings(max_examples=40)
@given(mixes(st.integers(1, 100).map(lambda n: n / 100)), st.lists(phase, max_size=6))
def test_no_source_repeats_or_skips_and_each_mix_is_within_one_sample(first, phases):
    written = [p | ({"sources": sources(p["sources"])} if "sources" in p else {}) for p in phases]
    job = course_of(spec_of(first=first, steps=STEPS, phases=written))
    read, seen = reader_of(job), defaultdict(list)
    batch, size, mix, counts = 0, 7, {s: w or s for s, w in first.items()}, Counter()
    for step in range(1, STEPS + 1):
        starting = [each for each in phases if each["fromStep"] == step]
        given = {key: value for each in starting for key, value in each.items()}
        size = given.get("globalBatchSize", size)
        if (wanted := {s: w or s for s, w in given.get("sources", mix).items()}) != mix:
            mix, counts = wanted, Counter()
        for _ in range(1 + sum(each.get("skipSteps", 0) for each in starting)):
            samples = read(batch := batch + 1)
            assert len(samples) == size
            for source, index in samples:
                assert source in mix
                seen[source].append(index)
                counts[source] += 1
                assert largest_error(mix.values(), [counts[each] for each in mix]) < 1
        assert job.training.batch_at(step) == batch
    for source, indices in seen.items():
        # Fewer than its size are distinct, and as many are therefore all of them.
        for epoch in batched(indices, source, strict=False):
            assert len(set(epoch)) == len(epoch)
            assert max(epoch) < source


@settings(max_examples=15)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=8))
def test_a_quota_finds_any_place_of_the_order_that_is_written_out(shares):
    mix, period, counts = Quota(shares), sum(shares), [0] * len(shares)
    for slot in range(period + 3):
        assert mix.counts(slot) == counts
        ready = [s for s, share in enumerate(shares) if counts[s] * period // share <= slot]
        source = min(ready, key=lambda s: -(-(counts[s] + 1) * period // shares[s]))
        assert mix.draw(slot) == (source, counts[source])
        counts[source] += 1


@settings(max_examples=20)
@given(st.lists(st.floats(0.001, 1), min_size=2, max_size=20), st.integers(0, 10**12))
def test_late_in_a_phase_weights_of_many_digits_are_still_within_one_sample(weights, start):
    mix = phase_mix_by(weights)
    counts = mix.counts(start)
    for slot in range(start, start + 8):
        source, position = mix.draw(slot)
        assert position == counts[source]
        counts[source] += 1
    assert counts == mix.counts(start + 8)
    assert largest_error(weights, counts) < 1


def test_a_phase_that_restates_the_mix_or_the_batch_changes_nothing():
    first = {12: 0.3, 29: 0.7}
    again = {"fromStep": 4, "globalBatchSize": 7, "sources": sources({29: 0.7, 12: 0.3})}
    plain, phased = (course_of(spec_of(first=first, steps=9, phases=p)) for p in ([], [again]))
    assert steps_of(phased) == steps_of(plain)


def test_the_order_in_a_phase_never_changes_between_versions():
    """Stored jobs resume on it."""
    mix = sources({1000: 0.123456789, 77: 0.5, 10**9: 1 / 3})
    phases = [{"fromStep": 10**6, "globalBatchSize": 4, "sources": mix}]
    job = course_of(spec_of(first={77: 0.4, 500: 0.6}, steps=10**7, phases=phases))
    assert reader_of(job)(5 * 10**6) == [
        (1000000000, 818557674),
        (77, 3),
        (1000000000, 553782445),
        (77, 34),
    ]

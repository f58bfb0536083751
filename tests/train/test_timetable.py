"""A pipeline's order of passes and transfers, for any size."""

from itertools import accumulate, chain

from hypothesis import given
from hypothesis import strategies as st

from outlast_core.planning.schedule import most_in_flight, passes_of
from outlast_train.parallel.timetable import timetable
from tests.train.jobs import make_layout

counts = st.integers(1, 30)


@st.composite
def layouts(draw):
    stages = draw(st.lists(st.integers(0, 9), min_size=2, max_size=7))
    return make_layout(stages=tuple(stages), interleave=draw(st.integers(1, 4)))


@given(layouts())
def test_the_stages_take_turns_through_all_layers(layout):
    chunks = [layout.chunks_of(stage) for stage in range(layout.pp)]
    assert tuple(sum(map(len, own)) for own in chunks) == layout.stage_layers
    in_turns = chain.from_iterable(zip(*chunks, strict=True))
    assert list(chain.from_iterable(in_turns)) == list(range(sum(layout.stage_layers)))


@given(layouts(), counts)
def test_each_pass_runs_once_and_no_more_are_held_than_planned(layout, count):
    for stage in range(layout.pp):
        passes = passes_of(layout, stage, count)
        for chunk in range(layout.interleave):
            for backward in False, True:
                indices = [each.micro_batch for each in passes if each[:2] == (backward, chunk)]
                assert indices == list(range(count))
        for place, each in enumerate(passes):
            assert each._replace(backward=False) in passes[: place + 1]
        held = max(accumulate(-1 if each.backward else 1 for each in passes))
        assert held == most_in_flight(layout, stage, count)
        assert layout.interleave > 1 or held == min(count, layout.pp - stage)


@given(layouts(), counts, st.booleans())
def test_both_ends_post_a_transfer_at_one_time_between_its_passes(layout, count, training):
    tables = [timetable(layout, stage, count, training) for stage in range(layout.pp)]
    slots = [{slot.work: slot for slot in table.slots} for table in tables]
    times = [{each: time for time, some in table.exchanges for each in some} for table in tables]
    everything = set().union(*times)
    assert len(everything) == (layout.pp * layout.interleave - 1) * count * (1 + training)
    for transfer in everything:
        source, target = transfer
        time = times[source.stage][transfer]
        assert time == times[target.stage][transfer]
        assert slots[source.stage][source.work].end == time
        assert slots[target.stage][target.work].start >= time


@given(layouts(), counts)
def test_interleaving_divides_the_idle_time(layout, further):
    count = layout.pp - 1 + further
    first_stage = timetable(layout, 0, count, True).slots
    assert first_stage[-1].end == 3 * (count * layout.interleave + layout.pp - 1)

import random
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_core.policy import actions as act
from outlast_core.policy.partners import copy_targets
from outlast_core.policy.seating import Seating
from tests.core.policy.world import World, sizes

PLACES = st.lists(
    st.tuples(st.sampled_from("xyz"), st.sampled_from("abcd")), min_size=2, max_size=40
)


def named(places):
    return {f"n{number}": tuple(place) for number, place in enumerate(places, start=1)}


def in_racks(racks):
    return named(("zone", rack) for rack in racks)


def racks_of(nodes, where):
    return "".join(where[node][1] for node in nodes)


def targets_of(team, places):
    where = {node: (*place, node) for node, place in places.items()}
    found = copy_targets([[node] for node in team], range(len(team)), where, where)
    return {team[place]: target for place, target in found}


def placed(places, **settings):
    world = World(count=len(places), **settings)
    world.places = places
    world.join(len(places))
    return world


@given(PLACES)
def test_each_node_holds_one_copy_and_copies_leave_their_zone_and_rack_if_they_can(places):
    where = named(places)
    targets = targets_of(list(where), where)
    assert sorted(targets.values()) == sorted(where)
    assert all(source != target for source, target in targets.items())
    for level in 1, 2:
        largest = max(Counter(place[:level] for place in places).values())
        inside = sum(where[a][:level] == where[b][:level] for a, b in targets.items())
        unavoidable = max(0, 2 * largest - len(places))
        # With an odd number, pairs may cost one more where some are unavoidable anyway.
        assert inside <= unavoidable + (len(places) % 2 if unavoidable else 0)


def test_spares_take_the_copies_that_would_stay_in_their_rack():
    where = in_racks("aaaabb")
    assert Counter(targets_of(list(where)[:4], where).values()) == {"n5": 2, "n6": 2}


def test_after_a_loss_new_copies_leave_their_rack_and_are_spread_evenly():
    where = {node: (*place, node) for node, place in in_racks("bbbccc").items()}
    holders = [["n1"], ["n2"], ["n3"], ["n4"], ["n5"], ["n6"]] * 2
    targets = list(copy_targets(holders, range(12), where, where))
    assert Counter(target for _, target in targets) == dict.fromkeys(where, 2)
    assert all(where[holders[place][0]][1] != where[target][1] for place, target in targets)


@given(PLACES, st.integers(1, 40))
def test_a_team_takes_the_fewest_zones_and_one_rack_if_one_will_do(places, size):
    where, size = named(places), min(size, len(places))
    team = Seating(where, size, stages=1).arrange(())
    assert len(set(team)) == size
    zones = sorted(Counter(zone for zone, _ in places).values(), reverse=True)
    fewest = next(count for count in (1, 2, 3) if sum(zones[:count]) >= size)
    assert len({where[node][0] for node in team}) == fewest
    if max(Counter(places).values()) >= size:
        assert len({where[node] for node in team}) == 1


@given(st.randoms(use_true_random=False), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_no_stage_spans_two_racks_that_hold_whole_stages(generator, stages_by_rack):
    racks = [rack for rack, n in zip("abcd", stages_by_rack, strict=False) for _ in range(3 * n)]
    generator.shuffle(racks)
    where = in_racks(racks)
    row = racks_of(Seating(where, len(racks), sum(stages_by_rack)).arrange(()), where)
    assert all(len(set(row[start : start + 3])) == 1 for start in range(0, len(row), 3))


def test_racks_of_odd_sizes_share_a_stage_and_leave_the_others_whole():
    where = in_racks("aaabbbbccccd")
    assert racks_of(Seating(where, 12, stages=3).arrange(()), where) == "aaadbbbbcccc"


@given(PLACES, st.integers(1, 4))
def test_an_order_that_is_as_close_as_any_is_kept(places, stages):
    seating = Seating(named(places), len(places), stages)
    seats = seating.arrange(())
    assert seating.spread(seats) <= seating.spread(list(named(places)))
    assert seating.arrange(seats) == seats


def test_the_nearest_spare_takes_a_lost_place_and_no_other_node_moves():
    world = placed(in_racks("abab"))
    world.places = in_racks("ababcb")
    world.join(2)
    before = world.training
    assert racks_of(before, world.places) == "aabb"
    world.run(5)
    world.kill(before[3])
    assert world.training == (*before[:3], "n6")


@pytest.mark.parametrize(("racks", "attempts"), [("abab", 2), ("aabb", 1)])
def test_places_that_come_late_reorder_the_ranks_once_if_that_helps(racks, attempts):
    world = World(count=4, steps=30)
    world.join(4)
    world.run(5)
    world.places = where = in_racks(racks)
    world.run(5)
    world.places = {}
    assert world.run_to_end() == "Succeeded"
    assert sizes(world) == [4] * attempts
    assert racks_of(world.job.latest.launch.nodes, where) == "aabb"
    assert not world.repeated


@settings(max_examples=60)
@given(
    PLACES.map(lambda places: places[:14]),
    st.sampled_from([1, 2]),
    st.sampled_from([4, 4.25, 4.5]),
    st.booleans(),
)
def test_a_lost_rack_or_zone_of_up_to_half_the_nodes_loses_no_snapshot(places, level, when, mute):
    world = placed(named(places), steps=30, interval=1000)
    world.store_up = False
    world.run(when)
    members = Counter(place[:level] for place in places)
    gone = max(members, key=lambda domain: members[domain] * (2 * members[domain] <= len(places)))
    lost = [node for node, place in world.places.items() if place[:level] == gone]
    if 2 * len(lost) > len(places):
        lost = lost[:1]
    if mute:
        world.silent.update(lost)
    else:
        world.kill(*lost)
    world.run(8)
    assert len(world.training) == len(places) - len(lost)
    assert "SnapshotLost" not in world.warnings()
    assert world.of_kind(act.Launch)[-1].start.step >= 3


def work_for(nodes):
    """Counts calls, as a clock would not on a busy machine."""
    generator, calls = random.Random(0), Counter()
    where = named((generator.choice("xyz"), generator.randrange(nodes // 32)) for _ in range(nodes))
    sys.setprofile(lambda *_: calls.update("."))
    try:
        seating = Seating(where, nodes * 7 // 8, stages=8)
        team = seating.arrange(())
        left = {node: where[node] for node in where.keys() - set(team[::16])}
        team = Seating(left, len(team), stages=8).refill(team)
        assert len(targets_of(team, left)) == len(team)
    finally:
        sys.setprofile(None)
    return calls.total()


def test_the_work_grows_with_the_nodes_and_little_faster():
    assert work_for(1024) < 10 * work_for(128)

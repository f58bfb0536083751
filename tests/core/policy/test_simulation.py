import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from outlast_api.jobfile import load_job
from outlast_core.output.experience import Experience
from outlast_core.policy.intervals import SNAPSHOT_BUDGET, Intervals
from outlast_core.policy.simulation.baseline import replay_baseline
from outlast_core.policy.simulation.cluster import Cluster
from outlast_core.policy.simulation.costs import SPOT_NOTICE_SECONDS, Costs
from outlast_core.policy.simulation.scenario import Job, Scenario
from outlast_core.policy.simulation.traces import (
    DAY_SECONDS,
    Event,
    Trace,
    read_datacentre,
    read_spot,
)

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
FREE_SAVES = Costs(pcie=math.inf, baseline_staging=math.inf)


@cache
def example(size, count, max_interval="5m"):
    overrides = [f"spec.nodes.count={count}", f"spec.checkpoint.maxInterval={max_interval}"]
    return Job(load_job(EXAMPLES / f"pretrain-{size}.yaml", overrides).spec)


def four_nodes(*events, seconds=3000, costs=FREE_SAVES):
    trace = Trace.of([*(Event(0, "up", m) for m in "abcd"), *map(Event._make, events)], seconds)
    return Scenario(example("7b", 4), trace, costs)


def ratio(scenario):
    return Cluster(scenario).replay().wasted / replay_baseline(scenario).wasted


def test_a_machine_is_down_until_the_last_of_its_faults_ends(tmp_path):
    changes = [(1, "start"), (2, "start"), (3, "end"), (4, "end"), (9, "start")]
    records = [{"node_id": "a", "event_time": t, "event_type": f"fault_{c}"} for t, c in changes]
    (path := tmp_path / "trace.json").write_text(json.dumps(records))
    [trace] = read_datacentre(path, size=400)
    assert trace.healthy() == [(0, 400), (DAY_SECONDS, 399), (4 * DAY_SECONDS, 400)]


def test_a_notice_comes_no_earlier_than_its_machine(tmp_path):
    (path := tmp_path / "spot.csv").write_text("5000,add,a\n60000,remove,a\n90000,add,b\n")
    events = read_spot(path).with_notice(120).events
    assert events == ((5, "up", "a"), (5, "notice", "a"), (60, "down", "a"))


def test_without_faults_only_the_start_is_waste():
    scenario = four_nodes()
    start = FREE_SAVES.node_start + FREE_SAVES.form_seconds() + FREE_SAVES.warm_up
    unfinished = (3000 - start) % scenario.job.plan(4).step_seconds
    assert Cluster(scenario).replay().wasted == pytest.approx(4 * (start + unfinished))
    assert replay_baseline(scenario).wasted == pytest.approx(4 * 120)


def test_a_node_that_the_planner_cannot_use_is_no_waste():
    job = example("67b", 61)
    scenario = Scenario(
        job, Trace.of([Event(0, "up", str(m)) for m in range(61)], 3000), FREE_SAVES
    )
    assert job.plan(61).nodes == 60
    assert replay_baseline(scenario).wasted == pytest.approx(61 * 120)


def test_the_baseline_loses_work_to_a_failure_but_not_to_a_notice():
    scenario = four_nodes((1000, "down", "a"))
    stored_at = 120 + 2 * 13 * scenario.job.plan(4).step_seconds
    assert replay_baseline(scenario).wasted == pytest.approx(4 * (120 + 1000 - stored_at) + 3 * 120)
    warned = replace(scenario, trace=scenario.trace.with_notice(120))
    assert replay_baseline(warned).wasted == pytest.approx(4 * 120 + 4 * 120)


@pytest.mark.parametrize(
    ("events", "snapshots_lost", "repeats"),
    [
        ([(880, "notice", "a"), (1000, "down", "a")], 0, {0}),
        ([(1000, "down", "a"), (1000, "down", "b")], 0, {0, 1, 2}),
        ([(1000, "down", "a"), (1000, "down", "c")], 1, range(3, 15)),
    ],
    ids=["notice", "neighbours", "partners"],
)
def test_only_the_loss_of_two_partners_goes_back_to_the_store(events, snapshots_lost, repeats):
    cluster = Cluster(four_nodes(*events), snapshot=1)
    cluster.replay()
    assert cluster.notices["SnapshotLost"] == snapshots_lost
    assert cluster.job.experience.repeated_steps in repeats


def plain_and_leaping(scenario, **fixed):
    plain, leaping = Cluster(scenario, leap=False, **fixed), Cluster(scenario, **fixed)
    wastes = plain.replay().wasted, leaping.replay().wasted
    assert (plain.leaps, leaping.leaps > 5) == (0, True)
    return wastes


def test_leaping_over_quiet_stretches_changes_nothing_at_a_fixed_interval():
    events = [(9_000, "down", "a"), (21_000, "up", "a"), (33_333, "down", "b")]
    scenario = four_nodes(*events, seconds=50_000, costs=Costs(host_drag=1))
    plain, leaping = plain_and_leaping(scenario, snapshot=70)
    assert leaping == pytest.approx(plain)


def test_leaping_keeps_up_with_a_tuned_interval():
    # With no fault, since the phase that it met the job in would be a matter of chance.
    plain, leaping = plain_and_leaping(four_nodes(seconds=100_000, costs=Costs(host_drag=1)))
    assert leaping == pytest.approx(plain, rel=0.03)


def test_waste_in_the_datacentre_is_under_a_third_of_the_baselines(shared):
    trace = read_datacentre(shared / "data/faults/infinitehbd_fault_trace.json", 64)[0]
    assert ratio(Scenario(example("67b", 64), trace)) <= 1 / 3


@pytest.mark.parametrize("name", ["g4dn", pytest.param("p3", marks=pytest.mark.long)])
@pytest.mark.parametrize("notice", [True, False])
def test_waste_on_spot_nodes_is_under_a_third_of_the_baselines(shared, name, notice):
    trace = read_spot(shared / f"data/faults/bamboo_{name}_spot.csv")
    job = example("7b", trace.peak)
    assert (
        ratio(Scenario(job, trace.with_notice(SPOT_NOTICE_SECONDS) if notice else trace)) <= 1 / 3
    )


def test_the_tuned_checkpoint_interval_is_near_the_best_in_hindsight(shared):
    trace = read_spot(shared / "data/faults/bamboo_g4dn_spot.csv")
    scenario = Scenario(example("7b", trace.peak, "1h"), trace, Costs(host_drag=1))
    best = min(Cluster(scenario, checkpoint=t).replay().wasted for t in (60, 120))
    assert Cluster(scenario).replay().wasted <= 1.1 * best


def intervals_after(days):
    intervals = Intervals(Experience(node_seconds=64 * days * DAY_SECONDS), longest=3600)
    intervals.nodes = 64
    intervals.measured("snapshot", 0.1)
    intervals.measured("upload", 5.0)
    return intervals


def test_intervals_start_short_and_lengthen_as_a_job_goes_on_without_failures():
    young, old = intervals_after(days=0.001), intervals_after(days=200)
    assert young.snapshot == pytest.approx(0.1 / SNAPSHOT_BUDGET)
    assert young.checkpoint < 60
    assert old.snapshot > 300
    assert old.checkpoint == 3600

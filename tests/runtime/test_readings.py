from types import SimpleNamespace

import pytest

from outlast_observability.exposition import render
from outlast_runtime.progress import Progress
from outlast_runtime.readings import readings_of
from tests.core.policy.world import started
from tests.observability.test_meter import result
from tests.scraping import by_name


def scrape(world, progress=None):
    totals = SimpleNamespace(shown=world.job.experience)
    run = SimpleNamespace(coordinator=world.coordinator, job=world.job, totals=totals)
    readings = readings_of(world.coordinator.state, progress or Progress(), run)
    return by_name(render(readings).decode())


def test_a_slow_node_stands_out():
    world = started(minimum=3)
    world.slow.add("n2")
    world.run(8)
    metrics = scrape(world)
    for name in "slowdown_ratio", "step_seconds":
        assert [metrics[f"outlast_node_{name}/n{n}/n{n}"] for n in (1, 2, 3)] == [1, 3, 1]


def test_the_step_under_way_does_not_count_for_a_nodes_time():
    world = started()
    world.run(3)
    watch = world.job.running.watch
    watch.pulse(0, watch.pulses[0].model_copy(update={"busy_seconds": 3.9, "work": 4}))
    assert scrape(world)["outlast_node_step_seconds/n1/n1"] == 1


def test_series_do_not_grow_with_the_nodes_that_have_come_and_gone():
    world, counts = started(steps=10**4), []
    for _ in range(12):
        world.run(15)
        counts.append(len(scrape(world)))
        world.kill(world.training[0])
        world.join()
    assert len(set(counts[2:])) == 1
    assert scrape(world)["outlast_failures_total/node"] == 12


def test_speed_is_set_beside_the_plan_only_while_the_job_trains():
    world, progress = started(minimum=3), Progress()
    world.run(3)
    for step in 1, 2, 3:
        progress.step_done(result(step, time=4 * step), attempt=1)
    metrics = scrape(world, progress)
    # The world plans a step of a second, at an MFU of a half.
    assert metrics["outlast_tokens_per_second"] == 25
    assert metrics["outlast_planned_tokens_per_second"] == 100
    assert metrics["outlast_mfu_ratio"] == 0.125

    world.kill("n1")
    world.run(40)
    metrics = scrape(world, progress)
    assert (metrics["outlast_tokens_per_second"], metrics["outlast_nodes"]) == (0, 0)
    assert "outlast_mfu_ratio" not in metrics
    assert metrics["outlast_progress_age_seconds"] == pytest.approx(40)
    assert metrics["outlast_state_info/Recovering/WaitingForNodes"] == 1


def test_a_checkpoint_has_a_size_and_an_upload_time():
    world = started(interval=5)
    world.run(20)
    metrics = scrape(world)
    assert metrics["outlast_checkpoint_size_bytes"] == 3
    assert metrics["outlast_checkpoint_upload_seconds"] == 0.5
    assert metrics["outlast_checkpoint_max_interval_seconds"] == 5


def test_each_sources_bits_per_byte_stay_until_the_next_validation():
    bits = {"validation_bits_per_byte": 2.0, "validation_bits_per_byte_by_source": {"zh": 2.5}}
    progress = Progress()
    progress.step_done(result(1, 1).model_copy(update={"validation_loss": 1.4, **bits}), 1)
    progress.step_done(result(2, 2), 1)
    metrics = scrape(started(), progress)
    assert (metrics["outlast_validation_bpb"], metrics["outlast_source_bpb/zh"]) == (2, 2.5)

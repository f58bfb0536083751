"""Where the time went, and what each interruption cost."""

import random
from pathlib import Path

import pytest

from outlast_core.output.experience import Experience, write_experience
from outlast_core.output.history import read_history
from outlast_observability.report.page import summaries_of
from tests.observability.report.script import START, Script, started


def spent(summary):
    return {use: round(s, 1) for use, s in summary.clock.totals.items() if round(s, 1)}


def causes(summary):
    return [(each.cause.kind, each.cause.title) for each in summary.interruptions]


def test_a_lost_node_costs_its_restart_and_the_steps_taken_again(tmp_path):
    script = Script(tmp_path, steps=100).claim().wait(20).launch().train(50).lose()
    script.wait(30).launch(nodes=2, after=45).train(55, seconds=2).wait(5).finish()
    summary = script.summary()
    assert spent(summary) == {"useful": 45 + 110, "repeated": 5, "restarts": 30, "ends": 25}
    assert summary.clock.goodput == pytest.approx(155 / 215, abs=1e-4)
    (loss,) = summary.interruptions
    assert (loss.step, loss.repeated_steps, round(loss.cost)) == (50, 5, 35)
    assert ("Failures", "1", "cost 35 s (16.3%)") in summary.figures
    assert [(use.nodes, use.steps, use.tokens_per_second) for use in summary.layouts] == [
        (2, 55, 500),
        (3, 50, 1000),
    ]


def test_a_failure_during_a_replay_is_charged_only_with_its_own_steps(tmp_path):
    script = started(tmp_path).train(50).roll_back(43).launch(after=20).train(10).lose()
    summary = script.launch(after=28).train(40).summary()
    assert causes(summary) == [("failure", "Rolled back"), ("failure", "Node lost")]
    assert [each.repeated_steps for each in summary.interruptions] == [30, 2]
    assert summary.run.taken["step"][summary.run.rolled_back].tolist() == [*range(42, 51)]


def test_faults_with_no_step_between_them_are_one_interruption(tmp_path):
    script = started(tmp_path).train(10).lose("node-1").wait(5).launch().wait(5).lose("node-2")
    summary = script.wait(5).launch().train(10).summary()
    assert [round(each.cost) for each in summary.interruptions] == [15]
    assert [each.message for each in summary.warnings] == ["lost node-2: its connection closed"]


def test_a_stop_on_request_is_no_failure_and_no_part_of_goodput(tmp_path):
    script = started(tmp_path).train(10).say("Stopping: saving before the stop").train(1).wait(2)
    script.say("Suspended (Stopped): step 11 is saved").wait(86400).claim().wait(8)
    summary = script.launch().train(29).summary()
    assert causes(summary) == [("planned", "Stopped")]
    assert spent(summary) == {"useful": 40, "restarts": 10, "stopped": 86400}
    assert summary.clock.goodput == pytest.approx(0.8)
    assert ("Failures", "0", "") in summary.figures


def test_a_resize_is_planned_and_a_head_that_logs_no_end_is_lost(tmp_path):
    script = started(tmp_path).train(10).say("Growing: going from 3 to 4 nodes").train(1)
    script.launch(nodes=4).train(10).wait(40).claim().launch().train(10)
    assert causes(script.summary()) == [("planned", "Grew"), ("failure", "Head lost")]


def test_without_logs_a_restart_keeps_its_cost_and_is_not_called_a_failure(tmp_path):
    script = started(tmp_path).train(10).lose().wait(7).launch().train(10)
    write_experience(str(tmp_path), 1, Experience(failed_attempts={"node": 1}, useful_seconds=20))
    script.commit().wait(3).claim().launch().train(10)
    summary = script.summary(logs=False)
    assert causes(summary) == [("unknown", "Restart"), ("unknown", "New head")]
    assert ("Failures", "?", "2 unexplained restarts cost 10 s (25.0%)") in summary.figures
    assert summary.own_count.failed_attempts == {"node": 1}


def test_a_cause_is_found_though_the_heads_clock_is_behind_that_of_the_steps(tmp_path):
    script = started(tmp_path).train(10).wait(-2).lose().launch().wait(10).train(10)
    assert causes(script.summary()) == [("failure", "Node lost")]


def test_a_stall_is_a_pause_but_validation_and_a_larger_batch_are_not(tmp_path):
    script = started(tmp_path).train(40).train(1, seconds=61).train(40)
    script.train(1, seconds=20, validation_loss=2.0).train(40).train(40, seconds=8)
    assert spent(script.summary()) == {"useful": 121 + 20 + 320, "pauses": 60}


def test_the_time_of_missing_steps_is_not_blamed_on_anything(tmp_path):
    script = started(tmp_path, steps=2000).train(1200)
    next(Path(script.store(), "history").glob("*501.jsonl")).unlink()
    (summary,) = summaries_of([script.output], script.now)
    assert spent(summary) == {"useful": 699, "unrecorded": 501}


def test_failures_are_counted_against_the_machine_that_a_pod_was_on(tmp_path):
    script = Script(tmp_path).claim()
    for machine in "gpu-a", "gpu-b", "gpu-b":
        script.launch().train(5).lose("worker-1", machine).wait(1)
    assert script.summary().machines == [("gpu-b", 2), ("gpu-a", 1)]


@pytest.mark.parametrize("seed", range(5))
def test_any_run_agrees_with_its_history_and_adds_up(tmp_path, seed):
    chance, script = random.Random(seed), Script(tmp_path).claim()
    for _ in range(8):
        if chance.random() < 0.3:
            script.claim()
        script.wait(chance.uniform(0, 30)).launch(after=chance.randint(0, script.step))
        script.train(chance.choice([1, 2, 40]), chance.uniform(0.1, 5), loss=chance.random())
    summary = script.summary()
    history = [(row["step"], row["loss"]) for row in read_history(script.output)]
    assert summary.run.steps[["step", "loss"]].tolist() == history
    totals = summary.clock.totals
    assert min(totals.values()) >= 0
    assert sum(totals.values()) == pytest.approx(script.now - START)
    costs = sum(each.cost for each in summary.interruptions)
    assert costs == pytest.approx(totals["restarts"] + totals["repeated"])


@pytest.mark.parametrize(
    ("died", "word", "use", "cause"),
    [
        (False, "HeadReplaced", "restarts", ("planned", "Head replaced")),
        (False, "HeadResumed", "stopped", ("planned", "Stopped")),
        (True, "HeadReplaced", "restarts", ("failure", "Head lost")),
        (True, "HeadResumed", "stopped", ("failure", "Head lost")),
    ],
)
def test_the_new_head_decides_on_the_time_between_heads(tmp_path, died, word, use, cause):
    script = started(tmp_path).train(10).say("Stopping: saving before the stop").train(1)
    if died:
        script.wait(6000).claim().warn("HeadLost: died")
    else:
        script.say("Suspended (Stopped): step 11 is saved").wait(6000).claim()
    summary = script.say(f"{word}: so it is").wait(0.001).launch().train(9).summary()
    assert spent(summary) == {"useful": 20, use: 6000}
    assert causes(summary) == [cause]
    assert len(summary.failures) == died


def test_the_failure_that_ends_a_job_counts_once_and_stops_costing(tmp_path):
    script = started(tmp_path).train(10).lose(machine="a").wait(5).launch().wait(5)
    summary = script.say("Failed (TrainingFailed): boom", suspect="a").wait(30 * 86400).summary()
    assert ("Failures", "2", "cost 10 s") in summary.figures
    assert summary.machines == [("a", 2)]


def test_a_spike_is_a_failure_only_if_it_is_rolled_back(tmp_path):
    script = started(tmp_path).train(10).warn("LossSpike: training goes on").train(10)
    assert script.summary().failures == []
    for reason in "LossSpike", "NotFinite":
        script.warn(f"{reason}: x").roll_back(15).warn("RolledBack: y").wait(1)
        script.launch(after=10).train(10)
    assert len(script.summary().failures) == 2


def test_steps_that_are_missing_before_a_restart_do_not_hide_its_cost(tmp_path):
    script = started(tmp_path).train(100).wait(2).lose().wait(3600).launch(after=102).train(10)
    assert spent(script.summary()) == {"useful": 110, "restarts": 3600, "unrecorded": 2}

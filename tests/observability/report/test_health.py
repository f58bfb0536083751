"""The verdict at the top of the page."""

import math
import random

import pytest

from outlast_observability.report.page import page_of
from tests.observability.report.script import Script, started


@pytest.fixture
def script(tmp_path):
    return started(tmp_path).train(200).commit()


def verdict(script):
    health = script.summary().health
    return health.tone, health.word


def concerns(script):
    return list(script.summary().health.concerns)


def test_a_noisy_run_that_has_outlived_a_failure_is_healthy(script):
    chance = random.Random(0)
    script.lose().launch(nodes=1)
    for _ in range(300):
        script.train(1, seconds=chance.uniform(2, 4), loss=chance.gauss(1.9, 0.2))
    script.commit().train(1, loss=9.0).wait(30)
    assert verdict(script) == ("good", "Healthy")


def test_a_run_goes_from_prepared_to_finished(tmp_path):
    script = Script(tmp_path, steps=5)
    assert verdict(script) == ("neutral", "Not started")
    assert verdict(script.claim().launch()) == ("neutral", "No step yet")
    assert verdict(script.wait(7200)) == ("warning", "No step yet")
    assert verdict(script.train(5)) == ("neutral", "Finishing")
    assert verdict(script.finish().wait(1e6)) == ("good", "Finished")


def test_a_failure_shows_until_the_next_step_and_its_cost_grows(script):
    assert verdict(script.lose().wait(20)) == ("warning", "Recovering")
    summary = script.wait(580).summary()
    assert summary.health[:2] == ("bad", "No recent step")
    assert summary.health.concerns == ["Node lost: lost node-3: its connection closed"]
    assert ("Failures", "1", "cost 10 min so far") in summary.figures
    assert verdict(script.launch().train(5)) == ("good", "Healthy")


def test_silence_is_judged_by_the_length_of_a_step(tmp_path):
    script = started(tmp_path).train(5, seconds=100).commit()
    assert verdict(script.wait(250)) == ("good", "Healthy")
    assert verdict(script.wait(100)) == ("bad", "No recent step")


def test_steps_from_the_future_are_not_taken_for_health(script):
    assert verdict(script.wait(-3600)) == ("warning", "Unknown")


def test_a_heads_last_word_holds_until_a_new_head_claims(script):
    script.say("Failed (TrainingFailed): rank 0 on node-1: boom").wait(60)
    assert script.summary().health[:3] == (
        "bad",
        "Failed",
        "Ended 1 min ago: rank 0 on node-1: boom",
    )
    assert verdict(script.claim().launch().train(3)) == ("good", "Healthy")
    script.say("Suspended (Stopped): step 203 is saved").wait(1e5)
    assert verdict(script) == ("neutral", "Stopped")
    assert verdict(script.claim().wait(60)) == ("neutral", "Resuming")
    assert verdict(script.wait(600)) == ("bad", "No recent step")


def test_the_last_word_of_a_replaced_head_is_not_the_jobs(script):
    script.claim().launch().train(3).say("Failed (Superseded): another run has taken over")
    summary = script.train(3).summary()
    assert summary.health.word == "Healthy"
    assert [each.cause.title for each in summary.interruptions] == ["Head lost"]


def test_a_loss_that_creeps_up_is_a_concern_also_at_the_end(script):
    for step in range(800):
        script.train(1, loss=2 + step // 100 / 10)
    assert concerns(script.finish()) == ["The loss has risen from about 2.000 to 2.700."]
    assert verdict(script) == ("warning", "Finished")


def test_a_loss_that_is_not_finite_is_a_concern(script):
    assert concerns(script.train(1, loss=math.nan)) == ["The loss is not finite."]


def test_training_long_without_a_checkpoint_is_a_concern(tmp_path):
    script = started(tmp_path).train(10, seconds=10).commit()
    assert concerns(script.train(80, seconds=10)) == []
    assert concerns(script.train(20, seconds=10)) == [
        "It has trained for 16 min 40 s without a checkpoint."
    ]


def test_failing_often_is_a_concern_for_an_hour(script):
    for _ in range(3):
        script.lose().launch().train(5)
    assert concerns(script) == ["3 failures in the last hour."]
    assert concerns(script.train(4000).commit()) == []


def test_a_slowdown_on_the_same_nodes_is_a_concern(script):
    assert concerns(script.train(40, seconds=2)) == [
        "Throughput is 50% of what is usual on this many nodes."
    ]
    assert verdict(script) == ("warning", "Needs attention")


def test_low_goodput_is_a_concern(script):
    script.lose().wait(3790).launch().train(10)
    assert concerns(script) == ["Goodput is only 5.2%."]


def test_a_store_that_is_behind_is_a_concern_until_it_catches_up(script):
    script.warn("UploadsSlow: an upload took 9 min").train(10)
    assert concerns(script) == ["UploadsSlow, 10 s ago: an upload took 9 min"]
    assert concerns(script.say("SavesCaughtUp: step 210 is stored")) == []


def test_a_machine_that_fails_again_and_again_with_no_step_between_is_a_concern(script):
    for machine in "gpu-1", *["gpu-7"] * 4:
        script.lose(machine=machine).wait(30).launch().wait(5)
    summary = script.train(5).summary()
    assert summary.health.concerns == ["5 failures in the last hour."]
    assert summary.machines == [("gpu-7", 4), ("gpu-1", 1)]
    assert summary.figures[4][:2] == ("Failures", "5")
    assert len(summary.interruptions) == 1


def test_failures_before_the_first_step_count(tmp_path):
    script = started(tmp_path)
    for _ in range(20):
        script.wait(1).warn("RankFailed: died of SIGSEGV", suspect="gpu-1").wait(60).launch()
    summary = script.summary()
    assert summary.health[:2] == ("warning", "No step yet")
    assert "20 failures in the last hour." in summary.health.concerns
    assert "<b>gpu-1</b> (20)" in page_of([summary])
    assert ("Failures", "20", "") in script.train(5).summary().figures
    assert verdict(script) == ("warning", "Needs attention")


def test_a_straggler_lasts_until_its_own_quarantine_or_the_next_attempt(script):
    for machine in "ab":
        script.warn(f"Straggler: {machine}", suspect=machine)
    script.train(4800).commit().warn("NodeQuarantined: c", suspect="c")
    assert concerns(script) == [f"Straggler, 1 h 20 min ago: {machine}" for machine in "ab"]
    script.warn("NodeQuarantined: a", suspect="a")
    assert concerns(script) == ["Straggler, 1 h 20 min ago: b"]
    assert concerns(script.launch().train(5)) == []


def test_a_slow_transport_is_not_cured_by_the_start_of_its_own_attempt(script):
    script.warn("SlowTransport: sockets").wait(0.001).launch().train(10)
    assert concerns(script) == ["SlowTransport, 10 s ago: sockets"]
    assert concerns(script.launch().train(5)) == []


def test_any_later_commit_cures_an_unavailable_store(script):
    script.wait(1).warn("StoreUnavailable: no answer; trying again").train(10)
    assert concerns(script) == ["StoreUnavailable, 10 s ago: no answer; trying again"]
    assert concerns(script.commit()) == []
    assert script.summary().failures == []


def test_a_job_whose_head_died_before_a_suspension_resumes(script):
    script.wait(1e5).claim().warn("HeadLost: died").say("HeadResumed: not counted").wait(60)
    assert verdict(script) == ("neutral", "Resuming")
    assert ("Failures", "1", "cost 1 min so far") in script.summary().figures

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.acceptance.verdicts import Evidence, Minimums, judge
from outlast_core.output.link import LinkSpeed
from outlast_core.output.log import CheckpointId, Commit
from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.planner import Plan

H100 = known_gpu("h100-80gb")
LAYOUT = Layout(dp=32, tp=1, stage_layers=(30,), micro_batch_size=1)


def history(count=30, seconds=4.0, resume=None, pause=50.0, nodes=4):
    def step(number):
        resumed = resume is not None and number >= resume
        return {
            "step": number,
            "loss": 10 - number / 10,
            "gradNorm": 2.0,
            "learningRate": 1e-5,
            "stepTokens": 100,
            "totalTokens": 100 * number,
            "sampleDigest": number,
            "time": number * seconds + resumed * pause,
            "attempt": 1 + resumed,
            "nodes": nodes,
        }

    return list(map(step, range(1, count + 1)))


def link(gigabytes, device=H100):
    return LinkSpeed(bytes_per_second=gigabytes * 1e9, device=device, first_node="worker-1")


def commits(*seconds):
    common = {"checkpoint": CheckpointId(1, 1, 1), "retired": [], "size": 84 * 10**9}
    return [Commit(**common, upload_seconds=each) for each in seconds]


GOOD = Evidence(
    precision="bf16",
    max_interval="5m",
    workers_per_node=8,
    broken=history(resume=8),
    unbroken=history(),
    broken_attempt=1,
    link=link(360),
    plan=Plan.model_construct(layout=LAYOUT, nodes=4, step_seconds=3.6, mfu=0.5),
    commits=commits(20, 21, 400),
)


def altered(step, key, factor):
    steps = history(resume=8)
    steps[step - 1][key] *= factor
    return steps


def failures(least=None, **changes):
    verdicts = judge(replace(GOOD, **changes), least or Minimums())
    return [verdict.check for verdict in verdicts if not verdict.passed]


def test_a_good_cluster_passes_with_these_figures():
    verdicts = judge(GOOD, Minimums())
    assert all(verdict.passed and not verdict.advice for verdict in verdicts)
    assert [verdict.value for verdict in verdicts] == pytest.approx([0.45, 360e9, 4e9, 54, 0])
    thresholds = [0.4, 4 * H100.network_bandwidth, 0.56e9, 600, 1e-2]
    assert [verdict.threshold for verdict in verdicts] == pytest.approx(thresholds)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"unbroken": history(seconds=4.6)}, ["mfu"]),
        ({"link": link(3)}, ["link"]),
        ({"broken": history(resume=8, nodes=1)}, ["link"]),
        ({"commits": commits(151)}, ["s3"]),
        ({"max_interval": "30s"}, ["s3"]),
        ({"commits": commits(None)}, ["s3"]),
        ({"broken": history(resume=8, pause=600)}, ["recovery"]),
        ({"broken": history(resume=1)}, ["recovery"]),
        ({"broken": history()}, ["recovery", "result"]),
        ({"broken": altered(8, "sampleDigest", 2)}, ["result"]),
        ({"broken": altered(27, "loss", float("nan"))}, ["result"]),
    ],
)
def test_each_check_can_fail_and_says_what_to_look_at(changes, expected):
    assert failures(**changes) == expected
    assert any(verdict.advice for verdict in judge(replace(GOOD, **changes), Minimums()))


def test_what_was_not_measured_fails():
    assert failures(unbroken=history(26)) == ["result"]
    assert failures(broken=history(26, resume=8)) == ["result"]
    assert not any(each.passed for each in judge(Evidence("fp32", "5m", 1), Minimums(0, 0, 0)))


def test_the_users_thresholds_replace_the_defaults():
    assert failures(Minimums(0.46, 361e9, 5e9)) == ["mfu", "link", "s3"]
    slow = {"unbroken": history(seconds=40), "link": link(1), "commits": commits(1000)}
    assert failures(Minimums(0, 0, 0), **slow) == []


def test_slow_first_steps_and_one_stall_do_not_count():
    steps = history()
    for step in steps:
        step["time"] += 100 * min(step["step"], 18) + 100 * (step["step"] > 25)
    assert failures(unbroken=steps) == []


def test_a_cpu_is_held_to_less():
    cpu = {"workers_per_node": 1, "unbroken": history(seconds=40)}
    assert failures(link=link(0.1, cpu_device(2**30)), **cpu) == []
    assert failures(link=link(0.01, cpu_device(2**30)), **cpu) == ["link"]


@settings(max_examples=40)
@given(
    st.integers(8, 27),
    st.sampled_from(["loss", "gradNorm"]),
    st.sampled_from([("fp32", 1e-4), ("bf16", 1e-2)]),
    st.sampled_from([-1.1, -0.9, 0.9, 1.1]),
)
def test_any_of_the_twenty_steps_decides_the_result(step, key, tolerance, share):
    precision, most = tolerance
    found = failures(precision=precision, broken=altered(step, key, 1 + share * most))
    assert found == ["result"] * (abs(share) > 1)

"""The acceptance run's job and its probe, on real ranks."""

import time

import pytest
import torch

from outlast.acceptance.jobs import default_job, trial_jobs
from outlast.acceptance.verdicts import Evidence, Minimums, judge
from outlast_core.attempt import Attempt, Vitals
from outlast_core.output.link import MEASURE_LINK, read_link_speed
from outlast_core.planning.devices import cpu_device
from outlast_runtime import link_probe
from outlast_runtime.preparation import prepare_output
from outlast_train.engine.loop import train
from tests.train.jobs import make_job, make_layout, run
from tests.train.ranks import on_ranks
from tests.train.tampering import rewrite_tensors

pytestmark = pytest.mark.long

CPU = torch.device("cpu")
STOP = 8


def probe(output, checkpoint=None):
    """With a clock that each all-gather moves by a second."""
    sizes, gather = [], link_probe.all_gather

    def counted(whole, own, group):
        sizes.append(whole.nbytes)
        gather(whole, own, group)

    link_probe.all_gather = counted
    time.perf_counter = lambda: len(sizes)
    attempt = Attempt(job=make_job(), output=output, layout=make_layout(3), checkpoint=checkpoint)
    link_probe.measure_link_if_asked(attempt, Vitals(), CPU, cpu_device(1))
    return sizes


def test_the_link_is_timed_only_if_asked_and_never_in_a_recovery(tmp_path, monkeypatch):
    output = str(tmp_path)
    assert on_ranks(2, probe, output) == [[], []]
    monkeypatch.setenv(MEASURE_LINK, "1")
    monkeypatch.setenv("OUTLAST_NODE", "worker-1")
    assert on_ranks(2, probe, output, "a checkpoint") == [[], []]
    assert read_link_speed(output) is None

    size = on_ranks(3, probe, output)[0][0]
    speed = read_link_speed(output)
    assert (speed.bytes_per_second, speed.first_node) == (pytest.approx(size * 2 / 3), "worker-1")


def on_its_own_data(attempt, host, *_):
    train(attempt, host, CPU)
    return host


def rows(done, attempt):
    return [result.model_dump() | {"attempt": attempt, "nodes": 2} for result in done.results]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resume_in_another_layout_passes_and_zeroed_moments_do_not(tmp_path, precision):
    changes = [f"spec.training.precision={precision}", "spec.data.sequenceLength=32"]
    real = default_job(2, 0, changes)
    place = {"name": "accept", "prefix": str(tmp_path), "deadline_seconds": 1}
    model = real.spec.model.architecture(257)
    jobs = trial_jobs(real, model, nodes=None, gpus_per_node=None, **place)
    jobs.write_data()
    job = prepare_output(jobs.job("broken").spec, lambda _: None).job

    def trained(dp, start=None, **wishes):
        layout = make_layout(dp, stages=(model.layers,), micro=8 // dp)
        return run(tmp_path, job, layout, start, rank=on_its_own_data, stop_at=STOP + 20, **wishes)

    def verdict(dp, start):
        broken = rows(unbroken, 1)[:STOP] + rows(trained(dp, start), 2)
        evidence = Evidence(precision, "5m", 1, broken, rows(unbroken, 1), broken_attempt=1)
        print((result := judge(evidence, Minimums())[-1]).found)
        return result

    unbroken = trained(1, save_at=(STOP,))
    checkpoint = unbroken.checkpoints[STOP]
    assert verdict(2, checkpoint).passed
    zeroed = rewrite_tensors(
        tmp_path,
        checkpoint,
        lambda state: {key: value * ("first_moment" not in key) for key, value in state.items()},
    )
    wrong = verdict(1, zeroed)
    assert wrong.value > wrong.threshold
    assert not wrong.passed

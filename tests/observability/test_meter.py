import pytest

from outlast_core.attempt import StepDetails, StepResult
from outlast_observability.meter import StepMeter


def result(step, time, loss=2.0, grad_norm=1.0, **details):
    tokens = {"step_tokens": 100, "total_tokens": 100 * step}
    rest = {"learning_rate": 1e-3, "sample_digest": 0, "details": StepDetails(**details)}
    return StepResult(step=step, time=time, loss=loss, grad_norm=grad_norm, **tokens, **rest)


def test_a_spike_shows_to_every_scrape_for_two_minutes():
    now = 0
    meter = StepMeter(lambda: now)
    assert meter.peaks == (None, None, None)
    seen = []
    for now in range(1, 200):
        spike = {"loss": 9.0, "grad_norm": 50.0} if now == 10 else {}
        meter.add(result(now, now + 3 * (now >= 10), **spike), attempt=1)
        seen.append(meter.peaks)
    assert seen[9:130] == [(9, 50, 4)] * 121
    assert seen[130:] == [(2, 1, 1)] * 69
    now = 1000
    assert meter.peaks == (2, 1, 1)


def test_speed_is_that_of_the_last_ten_steps_of_one_attempt():
    meter = StepMeter()
    for step, time in enumerate([0, 50, *range(52, 72, 2)], start=1):
        meter.add(result(step, time, phase_seconds={"passes": 1.5 if step > 2 else 40}), attempt=1)
    assert (meter.step_seconds, meter.tokens_per_second) == (2, 50)
    assert meter.phase_seconds == {"passes": pytest.approx(1.5)}
    meter.add(result(9, 500), attempt=2)
    assert (meter.step_seconds, meter.tokens_per_second, meter.phase_seconds) == (None, None, {})
    meter.add(result(10, 504), attempt=2)
    assert (meter.step_seconds, meter.tokens_per_second) == (4, 25)


def test_a_rare_source_keeps_its_last_loss():
    meter = StepMeter()
    meter.add(result(1, 1, source_losses={0: 3.0, 1: 5.0}), attempt=1)
    meter.add(result(2, 2, source_losses={0: 2.0}), attempt=1)
    assert meter.source_losses == {0: 2, 1: 5}

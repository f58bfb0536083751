"""How long an ending head waits for a tracker, and what it tells it."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from outlast_observability.trackers import job_trackers
from outlast_observability.trackers.points import Position
from tests.observability.trackers.fake_head import FakeHead, result
from tests.waiting import wait_until


class Slow:
    def __init__(self):
        self.answering, self.opening = threading.Event(), threading.Event()
        self.told, self.failures, self.closed = [], 0, False

    def open(self):
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        self.opening.set()
        self.answering.wait()
        return Position()

    def send(self, points):
        self.told += [point.position.step for point in points]

    def finish(self, phase):
        self.told.append(phase)

    def close(self):
        self.closed = True


@pytest.fixture
def slow(monkeypatch):
    tracker = Slow()
    monkeypatch.setattr(job_trackers, "_trackers", lambda *_: [("Slow", tracker)])
    for name in "LOCAL_SECONDS", "STOP_SECONDS", "DOWN_SECONDS":
        monkeypatch.setattr(job_trackers, name, 0.01)
    yield tracker
    tracker.answering.set()


def following(slow, output):
    job = SimpleNamespace(training=SimpleNamespace(steps=2))
    log = SimpleNamespace(output=str(output), epoch=1, job=job)
    trackers = job_trackers.JobTrackers(None, log, ["en", "zh"], lambda *_: None)
    trackers.step_done(result(1), 1, {})
    FakeHead(output).take(1, 1, 2)
    assert slow.opening.wait(60)
    return trackers


@pytest.mark.parametrize(
    ("phase", "failures", "waits"),
    [("Succeeded", 0, True), ("Failed", 0, True), ("Suspended", 0, False), ("Succeeded", 1, False)],
)
def test_only_a_final_end_waits_long_and_not_for_a_tracker_that_is_down(
    slow, tmp_path, phase, failures, waits
):
    async def run():
        trackers = following(slow, tmp_path)
        if waits:
            asyncio.get_running_loop().call_later(0.2, slow.answering.set)
        async with asyncio.timeout(job_trackers.FINAL_SECONDS / 2):
            await trackers.end(phase)

    slow.failures = failures
    asyncio.run(run())
    assert slow.told == ([1, 2, phase] if waits else [])


def test_a_superseded_head_tells_its_trackers_nothing_more(slow, tmp_path):
    async def run():
        following(slow, tmp_path).abandon()

    asyncio.run(run())
    slow.answering.set()
    wait_until(lambda: slow.closed, "the follower to end")
    assert slow.told == []

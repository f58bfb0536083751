"""A head's history and points, without any training."""

from outlast_core.attempt import StepDetails, StepResult
from outlast_core.output.history import HistoryWriter
from outlast_core.planning.layout import Layout
from outlast_observability.trackers.points import Points
from tests.waiting import wait_until

LAYOUT = Layout.model_construct(dp=1, tp=1, stage_layers=(8,))


def result(step, attempt=1, **changes):
    """Its loss tells the attempt, and is exact in 32 bits."""
    details = StepDetails(
        source_losses={1: 2.5},
        layer_grad_norms={"embedding": 0.5, "7": float(attempt)},
        phase_seconds={"passes": 0.25},
    )
    return StepResult(
        step=step,
        loss=step + attempt / 8,
        grad_norm=1.0,
        learning_rate=0.5,
        step_tokens=10,
        total_tokens=10 * step,
        time=1e9 + 1e4 * attempt + step,
        sample_digest=0,
        details=details,
    ).model_copy(update=changes)


class FakeHead:
    def __init__(self, output, epoch=1, steps=1000):
        self.history = HistoryWriter(str(output), epoch)
        self.points = Points(str(output), epoch, steps, ["en", "中文"])

    def take(self, attempt, first, last, **changes):
        for step in range(first, last + 1):
            taken = result(step, attempt, **changes)
            self.points.step_done(taken, attempt, {"run/nodes": 2, "run/unknown": None})
            self.history.add(taken, attempt, 2, LAYOUT)
        self.history.flush()

    def catch_up(self, tracker, done):
        for points in self.points.after(done):
            tracker.send(points)
            done = points[-1].position
        return done


def ended(follower):
    follower.end("Succeeded")
    wait_until(lambda: not follower.is_alive(), "the follower to end")

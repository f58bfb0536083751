import pytest

from tests.jobs import small_job
from tests.observability.trackers.boards import assert_tensorboard_agrees
from tests.runtime.local_run import LocalRun, history, kill
from tests.waiting import wait_until


@pytest.mark.long
def test_both_trackers_have_every_step_after_a_head_is_killed(server, tmp_path):
    output = tmp_path / "output"
    tracking = {"wandb": {"project": "llm", "baseUrl": server.url}}
    with LocalRun(tmp_path, small_job(output, steps=10**6, tracking=tracking)) as run:
        run.wait_for(lambda: server.rows, "steps in W&B")
        kill(run.head()[:1])
        run.wait_for(lambda: run.said.count("AttemptStarted") > 1, "a new attempt")
        sent = len(server.rows)
        wait_until(lambda: len(server.rows) > sent, "the new head's steps in W&B")
        run.process.terminate()
        run.finish()
    steps = history(output)
    assert_tensorboard_agrees(output, steps)
    assert server.curve("train/loss") == [
        (row["step"], pytest.approx(row["loss"], rel=1e-4)) for row in steps
    ]
    assert "TrackerUnavailable" not in run.said

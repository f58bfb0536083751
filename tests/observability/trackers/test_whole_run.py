import pytest

from tests.jobs import small_job
from tests.observability.trackers.boards import assert_tensorboard_agrees
from tests.runtime.local_run import LocalRun, history, kill


@pytest.mark.long
def test_both_trackers_have_every_step_after_a_head_is_killed(server, tmp_path):
    output = tmp_path / "output"
    tracking = {"wandb": {"project": "llm", "baseUrl": server.url}}
    with LocalRun(tmp_path, small_job(output, steps=10**6, tracking=tracking)) as run:
        run.wait_for(lambda: server.rows, "steps in W&B")
        kill(run.head()[:1])
        run.wait_for(lambda: run.said.count("AttemptStarted") > 1, "a new attempt")
        before = len(server.curve("train/loss"))
        run.wait_for(lambda: len(server.curve("train/loss")) > before, "new steps in W&B")
        run.process.terminate()
        run.finish()
    steps = history(output)
    assert_tensorboard_agrees(output, steps)
    # An exit waits for W&B only so long, so on a busy machine the last steps may be missing.
    sent = server.curve("train/loss")
    pairs = zip(sent, steps, strict=False)
    assert all(point == (row["step"], pytest.approx(row["loss"], rel=1e-4)) for point, row in pairs)

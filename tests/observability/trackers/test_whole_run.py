import pytest

from tests.jobs import small_job
from tests.observability.trackers.boards import assert_tensorboard_agrees
from tests.runtime.local_run import LocalRun, history, kill


@pytest.mark.long
def test_both_trackers_have_every_step_after_a_head_is_killed(server, tmp_path):
    output = tmp_path / "output"
    tracking = {"wandb": {"project": "llm", "baseUrl": server.url}}
    with LocalRun(tmp_path, small_job(output, steps=3000, tracking=tracking)) as run:
        run.wait_for(lambda: server.rows, "steps in W&B")
        kill(run.head()[:1])
        assert run.finish() == 0
    assert run.notices("HeadLost")
    steps = history(output)
    assert len(steps) == 3000
    assert_tensorboard_agrees(output, steps)
    expected = [(row["step"], pytest.approx(row["loss"], rel=1e-4)) for row in steps]
    assert server.curve("train/loss") == expected
    assert server.exit_codes == [0]

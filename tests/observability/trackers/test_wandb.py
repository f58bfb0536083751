"""The real wandb library against a mock server."""

import asyncio
import json
import socket
import tempfile
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from outlast_api.errors import OutlastError
from outlast_api.tracking_spec import WandbSpec
from outlast_core.output.history import read_history
from outlast_core.planning.identity import first_difference
from outlast_observability.trackers import job_trackers, wandb_link
from outlast_observability.trackers.follower import Follower
from outlast_observability.trackers.job_trackers import JobTrackers
from outlast_observability.trackers.points import Position
from outlast_observability.trackers.wandb_link import WandbLink
from tests.api.jobs import spec_with
from tests.observability.trackers.boards import assert_tensorboard_agrees
from tests.observability.trackers.fake_head import FakeHead, ended, result
from tests.observability.trackers.wandb_server import KEY
from tests.runtime.local_run import alive
from tests.waiting import wait_until

ASKING = "tracking.wandb={project: llm, entity: lab, tags: [long]}"


@pytest.fixture
def link(server):
    with closing(WandbLink(WandbSpec(project="llm"), "id", "name", {})) as link:
        yield link


def losses(attempt, first, last):
    return [(step, result(step, attempt).loss) for step in range(first, last + 1)]


def wandb_processes():
    family = psutil.Process().children(recursive=True)
    return [p for p in family if alive(p) and "wandb" in " ".join(p.cmdline())]


def run_head(output, epoch, *stretches, phase="Succeeded"):
    """Returns what it announced."""
    job = SimpleNamespace(training=SimpleNamespace(steps=9), model_dump=lambda **_: {"seed": 7})
    log = SimpleNamespace(output=str(output), epoch=epoch, created_at=1.0, job=job)
    head, said = FakeHead(output, epoch), []

    async def run():
        trackers = JobTrackers(spec_with(ASKING), log, ["en", "z*h*"], lambda *n: said.append(n))
        for attempt, first, last in stretches:
            trackers.step_done(result(first, attempt), attempt, {})
            head.take(attempt, first, last)
        await trackers.end(phase)

    asyncio.run(run())
    return said


def test_a_job_is_one_run_across_heads_and_only_its_curves_are_sent(server, tmp_path, monkeypatch):
    monkeypatch.setattr(job_trackers, "FINAL_SECONDS", 100.0)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-the-store")
    output = tmp_path / "my-run"
    assert run_head(output, 1, (1, 1, 5), phase="Failed") == []
    assert run_head(output, 2, (2, 4, 9)) == []
    assert server.curve("train/loss") == losses(1, 1, 5) + losses(2, 6, 9)
    assert server.curve("retaken/train/loss", "retaken/step") == losses(2, 4, 5)
    assert server.curve("gradient_norm_by_layer/007") == [(1, 1)]
    assert server.curve("loss_by_source/z\N{ASTERISK OPERATOR}h\N{ASTERISK OPERATOR}") == [(1, 2.5)]
    assert (server.exit_codes, server.preempted) == ([1, 0], 0)
    first = server.upserts[0]
    assert {upsert["name"] for upsert in server.upserts} == {first["name"]}
    assert (first["displayName"], first["entity"], first["tags"]) == ("my-run", "lab", ["long"])
    assert json.loads(first["config"])["seed"] == {"value": 7}
    uploads = {path for path, _ in server.requests if path.startswith("/upload/")}
    assert uploads == {"/upload/config.yaml", "/upload/wandb-summary.json"}
    sent = str(server.requests)
    for private in KEY, "of-the-store", socket.gethostname(), str(tmp_path), "output.log":
        assert private not in sent
    assert list(tmp_path.iterdir()) == [output]


def test_a_server_that_hangs_holds_up_neither_the_exit_nor_tensorboard(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(job_trackers, "FINAL_SECONDS", 1.0)
    server.answering.clear()
    said = run_head(tmp_path, 1, (1, 1, 9))
    [(reason, message, warning)] = [notice for notice in said if "W&B" in notice[1]]
    assert (reason, warning) == ("TrackerUnavailable", True)
    assert "had not taken the last steps" in message
    server.answering.set()
    wait_until(lambda: server.exit_codes and not wandb_processes(), "the thread to end")
    assert_tensorboard_agrees(tmp_path, read_history(str(tmp_path)))


def test_a_suspended_job_does_not_show_as_finished(link, server):
    link.open()
    link.finish("Suspended")
    assert (server.exit_codes, server.preempted) == ([1], 1)


def test_a_link_that_is_closed_leaves_the_run_open(link, server):
    link.open()
    family = wandb_processes()
    link.close()
    wait_until(lambda: not any(map(alive, family)), "wandb's processes to end")
    assert server.exit_codes == []


def test_the_death_of_the_library_comes_with_its_cause(link, tmp_path, monkeypatch):
    broken = "raise ImportError('cannot reach https://ann:a-password@store.invalid')"
    (tmp_path / "wandb.py").write_text(broken)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(OutlastError, match=r"died with status 1: ImportError: .*ann:\*\*\*@"):
        link.open()


def test_a_missing_key_is_named(link, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(OutlastError, match="the head has no WANDB_API_KEY"):
        link.open()
    assert not server.requests


def test_tracking_may_change_on_an_output():
    assert first_difference(spec_with(), spec_with(ASKING)) is None


@pytest.mark.long
def test_a_wrong_key_is_refused_and_not_shown(link, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "f" * 40)
    with pytest.raises(OutlastError, match=r"401|API key") as error:
        link.open()
    assert "f" * 40 not in str(error.value)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["outage", "revoked", "crash", "crash of the core"])
def test_no_step_is_lost_or_doubled_by(fault, link, server, tmp_path):
    head, warnings = FakeHead(tmp_path), []
    head.take(1, 1, 3)
    follower = Follower(link, head.points, 0.1, warnings.append)
    follower.start()
    wait_until(lambda: server.rows, "the first steps")
    python, core = wandb_processes()
    if fault.startswith("crash"):
        (python if fault == "crash" else core).kill()
    else:
        server.refusal = 503 if fault == "outage" else 401
    head.take(1, 4, 6)
    wait_until(lambda: warnings, "a warning")
    wait_until(lambda: not alive(python) and not alive(core), "wandb's processes to end")
    server.refusal = None
    head.take(1, 7, 9)
    ended(follower)
    assert server.curve("train/loss") == losses(1, 1, 9)
    assert len(server.rows) == 9
    assert len(warnings) == 1


@pytest.mark.long
def test_a_row_whose_summary_alone_arrived_is_sent_again(link, server, tmp_path):
    head = FakeHead(tmp_path)
    head.take(1, 1, 3)
    head.catch_up(link, link.open())
    link.finish("Succeeded")
    link.close()
    server.rows.pop()
    server.summary = json.dumps(json.loads(server.summary) | {"_step": 1})
    assert link.open() == Position(1, 1, 2)


@pytest.mark.long
def test_a_library_that_hangs_is_killed(link, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_link, "ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OutlastError, match="no answer"):
        link.open()
    link.close()
    assert not wandb_processes()
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_offline_it_needs_no_key_and_sends_nothing(link, server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    head = FakeHead(tmp_path / "output")
    head.take(1, 1, 3)
    head.catch_up(link, link.open())
    link.finish("Succeeded")
    (stored,) = tmp_path.glob("wandb/offline-run-*/run-id.wandb")
    assert b"gradient_norm_by_layer/007" in stored.read_bytes()
    assert not server.requests

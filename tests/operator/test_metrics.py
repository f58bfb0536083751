"""The operator's metrics and log, from a job's real loop over a model of the API server."""

import asyncio
import json
import logging
import subprocess

import aiohttp
import pytest

from outlast_observability.exposition import render
from outlast_operator.job_loop import Context, JobLoop
from outlast_operator.logs import configure_logs, job_logger
from outlast_operator.metrics_server import serve_metrics
from outlast_operator.tally import Tally
from tests.operator.world import World

DEMO = "team", "PretrainJob", "demo"


class OneJobKube:
    """Holds a job until its pods have been asked for. The first read fails."""

    def __init__(self, resource):
        self.resource, self.reads, self.pods_made = resource, 0, 0

    async def job(self, _):
        self.reads += 1
        if self.reads == 1:
            raise OSError("no API server")
        return None if self.pods_made else self.resource

    async def pods(self, _):
        return []

    async def store_status(self, job, status):
        return job | {"status": status.model_dump(mode="json", exclude_none=True)}

    async def create(self, body):
        self.pods_made += body["kind"] == "Pod"
        self.while_creating = self.tally.readings()


def seen(world):
    tally = Tally(lambda: world.now.timestamp())
    tally.see(world.identity, world.resource)
    return tally


def ended(phase, reason):
    world = World().train()
    world.say(phase, reason)
    return world.settle()


def test_a_loop_shows_its_job_until_that_is_gone(monkeypatch):
    monkeypatch.setattr("outlast_operator.job_loop.POLL_SECONDS", 0)
    world = World()
    kube = OneJobKube(world.resource)
    context = Context(world.settings, b"key", kube, None)
    kube.tally = context.tally
    asyncio.run(JobLoop(context, world.identity).run())

    assert kube.while_creating.job_info == {(*DEMO, "Pending", "PodsStarting"): 1}
    after = context.tally.readings()
    assert (after.job_info, after.job_nodes, sum(after.jobs.values())) == ({}, {}, 0)
    assert after.reconciles_total == {"success": 2, "error": 1}
    assert after.pod_writes_total == {"create": 2, "delete": 0}


def test_a_scrape_gives_what_promtool_accepts(prometheus_tools):
    tally = seen(World(nodes={"count": 3, "min": 2}).train())

    async def scrape():
        runner = await serve_metrics(tally, "127.0.0.1", 0)
        try:
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/metrics"
            async with aiohttp.request("GET", url, raise_for_status=True) as answer:
                return await answer.text()
        finally:
            await runner.cleanup()

    text = asyncio.run(scrape())
    labels = 'job_kind="PretrainJob",job_name="demo",job_namespace="team"'
    assert f'outlast_operator_job_info{{{labels},phase="Running",reason="Training"}} 1' in text
    for state, count in {"wanted": 3, "minimum": 2, "training": 3}.items():
        assert f'outlast_operator_job_nodes{{{labels},state="{state}"}} {count}' in text
    command = [prometheus_tools / "promtool", "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_job_that_succeeded_is_only_counted():
    readings = seen(ended("Succeeded", "Finished")).readings()
    assert readings.jobs["PretrainJob", "Succeeded"] == 1
    assert b"demo" not in render([readings])


@pytest.mark.parametrize(("deleted", "seconds"), [(False, 3600), (True, 300)])
def test_a_failure_shows_for_a_while(deleted, seconds):
    world = ended("Failed", "JobError")
    tally, failed_at = seen(world), world.now.timestamp()
    if deleted:
        tally.see(world.identity, None)
    world.wait(seconds - 1)
    assert tally.readings().job_failure_time_seconds == {(*DEMO, "JobError"): failed_at}
    world.wait(1)
    assert b"demo" not in render([tally.readings()])


def test_a_new_job_takes_the_place_of_its_namesake():
    old, new = ended("Failed", "JobError"), World(uid="uid-2").train()
    tally = seen(old)
    tally.see(new.identity, new.resource)
    tally.see(old.identity, None)
    assert tally.readings().job_info == {(*DEMO, "Running", "Training"): 1}
    assert not tally.readings().job_failure_time_seconds


def test_a_log_line_is_json_that_names_its_job(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    configure_logs()
    job_logger(World().identity).error("will try again", exc_info=OSError("no API server"))
    line = json.loads(capsys.readouterr().err)
    assert (line["job_namespace"], line["job_kind"], line["job_name"]) == DEMO
    assert (line["severity"], line["message"]) == ("error", "will try again")
    assert "no API server" in line["exc_info"]

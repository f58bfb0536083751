import asyncio
import json
import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from outlast_api.launch import HeadSettings
from outlast_runtime import supervisor
from tests.jobs import small_job


def test_the_last_word_comes_before_the_wait_for_the_store_and_the_trackers(
    tmp_path, caplog, monkeypatch
):
    said_by_then = []
    run = SimpleNamespace(
        run=AsyncMock(),
        wind_up=AsyncMock(side_effect=lambda: said_by_then.extend(caplog.messages)),
        coordinator=SimpleNamespace(state=("Failed", "TrainingFailed", "boom")),
        job=SimpleNamespace(verdict=None),
    )
    monkeypatch.setattr(supervisor, "TrainingRun", lambda *_: run)
    monkeypatch.setattr(supervisor.Supervisor, "_keep_ray_head", AsyncMock())
    ports = {"control_port": 0, "metrics_port": 0, "ray_port": 0}
    job = json.dumps(small_job(tmp_path / "output"))
    settings = HeadSettings(token="0" * 32, address="127.0.0.1", job=job, **ports)
    caplog.set_level(logging.INFO, "outlast")
    asyncio.run(supervisor.Supervisor(settings, Mock())._run_job())
    assert said_by_then[-1:] == ["boom"]

import os
import threading

import pytest

from tests.observability.trackers.wandb_server import KEY, WandbServer


@pytest.fixture
def server(monkeypatch):
    """Whatever runs wandb in a test is aimed here. No test imports the library itself."""
    with WandbServer() as server:
        for name in list(os.environ):
            if name.startswith("WANDB_") or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", KEY + "\n")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()

"""The same bytes, whatever the workers and whatever befalls them."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_corpus.stages import stage
from outlast_corpus.stages.ray_workers import RayWorkers
from outlast_runtime import processes
from outlast_runtime.ray_launch import RayProcess, RaySettings, new_folder
from tests.corpus.jobs import json_lines, put
from tests.corpus.pipeline.runs import SOURCES, corpus, removed, results, with_copies
from tests.waiting import wait_until

OUTLAST = sys.executable, "-m", "outlast", "corpus"


class Interruption(BaseException):
    pass


def test_a_run_that_is_stopped_after_any_task_repeats_only_that_one(
    tmp_path, small_pieces, monkeypatch
):
    source = put(tmp_path / "in.jsonl", json_lines(with_copies(60)))
    corpus("dedup", source, "-o", tmp_path / "whole")
    perform, started = stage._perform, []

    def stop_at_a_new_task(task, receipt):
        started.append(receipt)
        if started.count(receipt) == 1:
            task()
            raise Interruption
        return perform(task, receipt)

    monkeypatch.setattr(stage, "_perform", stop_at_a_new_task)
    for _ in range(100):
        try:
            corpus("dedup", source, "-o", tmp_path / "broken")
            break
        except Interruption:
            with pytest.raises(InputError, match="has not finished"):
                corpus("filter", tmp_path / "broken", "-o", tmp_path / "next")
    assert len(started) == 2 * len(set(started)) > 24
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    assert removed(tmp_path / "broken") == removed(tmp_path / "whole")
    assert not (tmp_path / "broken/.work").exists()


def test_a_killed_command_leaves_no_process_and_goes_on_with_other_workers(shared, tmp_path):
    inputs = [shared / f"data/pretrain/train/{name}.jsonl.gz" for name in SOURCES[3:5] * 2]
    command = [*OUTLAST, "dedup", *inputs, "-o", tmp_path / "broken", "--workers=2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
        wait_until(lambda: list(tmp_path.glob("broken/.work/*/pieces/*.keys")), "hashes", 400)
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(family) >= 2
    wait_until(lambda: all(map(has_ended, family)), "the workers to end")
    assert not list(tmp_path.glob("broken/part-*"))
    corpus("dedup", *inputs, "-o", tmp_path / "broken", workers=3)
    corpus("dedup", *inputs, "-o", tmp_path / "whole")
    assert results(tmp_path / "broken") == results(tmp_path / "whole") != {}
    assert removed(tmp_path / "broken") == removed(tmp_path / "whole")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


RAY_NODE = """
import os
from outlast_runtime.ray_node import *
processes.when_orphaned(lambda: processes.exit_with_descendants(1))
settings = RaySettings.from_environment(os.environ)
exit_with_ray(start_ray(settings, gcs_address=settings.gcs_address))
"""


@pytest.fixture
def ray_cluster(s3, monkeypatch):
    """A head and two nodes on loopback: the head's address, and the nodes' processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", token := secrets.token_hex(32))
    # Ray's own limits are too short for a busy machine.
    monkeypatch.setenv("RAY_agent_register_timeout_ms", "400000")
    monkeypatch.setenv("RAY_worker_register_timeout_seconds", "400")
    head = RaySettings(token=token, address="127.0.0.1", folder=new_folder(), gcs_address=address)
    with ExitStack() as stack:
        stack.callback(RayProcess(head).stop)
        wait_until((head.folder / "ready").exists, "Ray's head", 300)
        nodes = []
        for host in "127.0.0.2", "127.0.0.3":
            own = head.model_copy(update={"address": host, "folder": new_folder(), "workers": 1})
            variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "OUTLAST_TIED_TO_PARENT": "1"}
            environment = {**os.environ, **own.to_environment(), **variables}
            command = [sys.executable, "-c", RAY_NODE]
            nodes.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
            stack.callback(storage.remove, str(own.folder))
            stack.callback(processes.kill, nodes[-1])
            wait_until((own.folder / "raylet").exists, "a node", 300)
        yield address, nodes


def has_a_task(node):
    children = psutil.Process(node.pid).children(recursive=True)
    try:
        return any("ray::_call" in " ".join(child.cmdline()) for child in children)
    except psutil.Error:
        return False


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_a_build_on_ray_from_and_to_s3_survives_a_killed_node(shared, s3, ray_cluster, tmp_path):
    address, nodes = ray_cluster
    sources = [{"name": name, "uri": f"{s3}/{name}.jsonl.gz"} for name in SOURCES]
    for each in sources:
        storage.upload(shared / f"data/pretrain/valid/{each['name']}.jsonl.gz", each["uri"])
    sources.append({"name": "again", "uri": f"{s3}/zh_*.jsonl.gz"})
    spec = {"sources": sources, "tokenizer": {"vocabSize": 512}, "output": f"{s3}/built"}
    file = put(tmp_path / "corpus.yaml", json.dumps(spec))
    with subprocess.Popen([*OUTLAST, "build", file, "--ray", address]) as build:
        try:
            wait_until(lambda: build.poll() is not None or has_a_task(nodes[1]), "a task", 600)
            assert build.poll() is None
            listening = [
                c for c in psutil.Process(build.pid).net_connections() if c.status == "LISTEN"
            ]
            assert all("127.0.0." in each.laddr.ip for each in listening)
            processes.kill(nodes[1])
            assert build.wait() == 0
        finally:
            build.kill()
    corpus("build", file, f"--set=output={tmp_path}/whole")
    for folder in "deduplicated", "filtered", "tokenizer", "tokens":
        assert results(f"{s3}/built/{folder}") == results(tmp_path / "whole" / folder) != {}


def test_an_address_with_no_ray_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="--ray: nothing answers"):
            RayWorkers(f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(InputError, match="--ray: expected HOST:PORT"):
        RayWorkers("head")

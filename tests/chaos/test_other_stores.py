"""Whole jobs on a store whose keys expire in seconds, and which knows no new checksum."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from outlast_core import storage
from outlast_core.output.history import read_history
from outlast_core.output.log import RunLog
from tests.chaos.oracle import assert_ends_as_if_unbroken, assert_tidy
from tests.chaos.rigged_run import RiggedRun
from tests.chaos.s3_gates import SECRET, ExpiringKeys, knows_only_md5
from tests.chaos.s3_proxy import S3Proxy
from tests.jobs import TEXT, small_job
from tests.runtime.local_run import kill
from tests.waiting import wait_until

STEPS, KEY_SECONDS = 60, 4
RANK = "outlast_runtime.fork_server"

pytestmark = pytest.mark.long


def drawing_out_reads():
    """A rank reads its data and its checkpoint in moments. This makes each outlast a key."""
    held = set()

    def gate(request):
        folder = next((f for f in ("/tokens/", "/checkpoints/") if f in request.path), None)
        if request.command != "GET" or not folder:
            return None
        if request.key.module == "outlast_runtime.agent" and folder == "/tokens/":
            # Without a copy on the node, the ranks read the store, as they do for a large corpus.
            return 403, "AccessDenied"
        if request.key.module == RANK and folder not in held:
            held.add(folder)
            wait_until(lambda: time.time() > request.key.end, "the key to expire")
        return None

    return gate


def run_through_expiry_and_a_lost_node(folder, server, bucket, source_of_keys):
    """Its one node has no peer, so the second attempt loads from the store."""
    storage.write(f"{bucket}/text/a.txt", (TEXT / "decoder.py").read_bytes())
    data = {"sequenceLength": 32, "sources": [{"uri": f"{bucket}/text"}]}
    job = small_job(f"{bucket}/run", STEPS, data=data, checkpoint={"maxInterval": "1s", "keep": 1})
    with (
        ExpiringKeys(folder, KEY_SECONDS) as keys,
        S3Proxy(server, knows_only_md5, keys, drawing_out_reads(), tls_folder=folder) as store,
        started(folder, job, store.environment | source_of_keys(keys)) as run,
    ):
        run.wait_for(run.stored_step, "a checkpoint")
        kill(run.node("node-1"))
        run.advance(2, formed_after=time.time())
        keys.wait_out(run.wait_for)
        step = run.highest_step
        run.wait_for(lambda: run.stored_step() > step, "a checkpoint under new keys")
        assert run.finish() == 0
    told = {"said": run.said, "attempts": len(run.notices("AttemptStarted"))}
    return SimpleNamespace(job=job, output=f"{bucket}/run", keys=keys, store=store, **told)


@contextmanager
def started(folder, job, variables):
    with pytest.MonkeyPatch.context() as patch:
        for name in variables:
            patch.delenv(name, raising=False)
        # This process has set them by importing the product. The run must do so itself.
        patch.delenv("AWS_REQUEST_CHECKSUM_CALCULATION")
        patch.delenv("AWS_RESPONSE_CHECKSUM_VALIDATION")
        run = RiggedRun(folder, job, {name: value for name, value in variables.items() if value})
    with run:
        yield run


@pytest.fixture(scope="module")
def finished(s3_server, tmp_path_factory):
    files, _ = storage.locate("s3://")
    files.clear_instance_cache()
    storage.locate("s3://")[0].mkdir("other-store")
    folder, source = tmp_path_factory.mktemp("other-store"), ExpiringKeys.from_a_process
    return run_through_expiry_and_a_lost_node(folder, s3_server, "s3://other-store", source)


def requested(run, method, folder):
    return [path for verb, path, _ in run.store.passed if verb == method and folder in path]


def test_every_process_renews_keys_that_expire_mid_run(finished):
    assert finished.keys.renewers() == {"outlast_runtime.supervisor", "outlast_runtime.agent", RANK}
    assert RunLog(finished.output).finished
    assert [step["step"] for step in read_history(finished.output)] == list(range(1, STEPS + 1))
    assert "model.safetensors.index.json" in storage.names(f"{finished.output}/model")
    assert requested(finished, "GET", "/text/a.txt")
    assert finished.attempts == 2
    assert SECRET not in finished.said


def test_save_load_and_retention_work_on_a_store_without_new_checksums(finished):
    assert set(finished.store.refusals) <= {"ExpiredToken", "AccessDenied"}
    for method in "PUT", "GET", "DELETE":
        paths = requested(finished, method, "/run/checkpoints/")
        assert any(path.endswith(".safetensors") for path in paths), method
    assert_tidy(finished.output)


def test_a_job_with_pod_identity_ends_as_if_unbroken(s3_server, s3, tmp_path):
    source = ExpiringKeys.from_an_endpoint
    run = run_through_expiry_and_a_lost_node(tmp_path, s3_server, s3, source)
    assert run.keys.renewers()
    assert_ends_as_if_unbroken(tmp_path, run.job)

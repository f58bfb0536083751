"""`outlast accept`, as a user runs it on a new cluster."""

import json
import subprocess

import pytest
import s3fs

from outlast_operator.merging import merge
from tests.cluster.training import ONE_WORKER_A_NODE, PODS
from tests.jobs import write_job
from tests.operator.jobs import job

pytestmark = [pytest.mark.cluster, pytest.mark.long]


def test_the_test_cluster_is_accepted_and_left_as_it_was(namespace, bucket, tmp_path):
    store = s3fs.S3FileSystem(use_listings_cache=False)
    store.pipe(f"{bucket}/runs/real/log/000000000.json", b"another job's")
    files = store.find(bucket)
    real = job("real", pods=merge(PODS, ONE_WORKER_A_NODE), nodes={"count": 2}, suspend=True)
    namespace.submit(real)

    options = f"--output={bucket}/runs", "--nodes=3", "--gpus-per-node=0", "--timeout=4m", "--json"
    command = "outlast", "accept", write_job(tmp_path, real), *options, "-n", namespace.name
    # Its progress goes to stderr, which pytest shows if the test fails.
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=540)
    print(done.stdout)

    assert done.returncode == 0
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert list(checks) == ["mfu", "link", "s3", "recovery", "result"]
    assert all(check["passed"] for check in checks.values())
    assert "on 3 nodes" in checks["mfu"]["found"]
    assert "over gloo" in checks["link"]["found"]
    assert checks["result"]["threshold"] == 1e-4
    assert [each["metadata"]["name"] for each in namespace.list("pretrainjobs")] == ["real"]
    assert not namespace.list("pods")
    assert store.find(bucket) == files

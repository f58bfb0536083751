"""`outlast accept` against a stand-in for the cluster."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs
from typer.testing import CliRunner

from outlast.acceptance import trial
from outlast.errors import ForbiddenError, InputError
from outlast.main import app
from outlast_core.output.link import MEASURE_LINK
from tests.cli.acceptance.fake_cluster import FakeCluster
from tests.jobs import write_job
from tests.operator.jobs import container, job

ON_CPUS = "--nodes=3", "--gpus-per-node=0"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr("outlast.acceptance.jobs._TOKENS", 2**14)
    with FakeCluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def prefix(tmp_path):
    """Must end as it began, once `failed` has removed a run's records."""
    other = tmp_path / "runs" / "accept-other"
    other.mkdir(parents=True)
    yield other.parent
    assert list(other.parent.iterdir()) == [other]


@pytest.fixture
def accept(cluster, prefix):
    def command(*arguments):
        common = "accept", f"--output={prefix}", f"--kubeconfig={cluster.kubeconfig}"
        return CliRunner().invoke(app, [*common, *map(str, arguments)], catch_exceptions=False)

    return command


def failed(done):
    assert done.exit_code == 1
    answer = json.loads(done.stdout)
    assert not answer["passed"]
    kept = Path(done.stderr.rpartition("logs and history stay in ")[2].strip())
    assert kept.name.startswith("accept-")
    assert not [*kept.glob("data"), *kept.glob("*/checkpoints")]
    assert "Failed" in (answer["trouble"] or "") or list(kept.glob("broken/history/*"))
    shutil.rmtree(kept)
    return [check["check"] for check in answer["checks"] if not check["passed"]], answer["trouble"]


def test_it_passes_having_deleted_one_pod_and_its_own_jobs(accept, cluster):
    done = accept(*ON_CPUS)
    print(done.stderr, done.stdout)
    assert (done.exit_code, done.stdout.count("PASS")) == (0, 5)
    assert "20 MB/s from all nodes" in done.stdout
    broken, unbroken = cluster.jobs
    assert cluster.deletions == [f"{broken}-worker-2", broken, unbroken]


def test_another_loss_or_a_higher_threshold_fails_that_check_alone(accept, cluster):
    cluster.error_after_resume = 0.01
    assert failed(accept(*ON_CPUS, "--json", "--min-link=0.4")) == (["link", "result"], None)


def test_a_job_file_lends_its_shape_pods_and_queue_but_no_place(accept, cluster, tmp_path):
    pods = {"credentialsSecret": "s3", "worker": container(env=[{"name": "FI", "value": "efa"}])}
    real = job(kind="SFTJob", nodes={"count": 6, "spares": 2}, pods=pods, suspend=True)
    real["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "q", "owner": "argo"}
    assert accept(write_job(tmp_path, real), "--nodes=3").exit_code == 0

    broken, unbroken = (each.resource for each in cluster.jobs.values())
    assert unbroken["spec"]["pods"] == pods
    (own,) = broken["spec"]["pods"]["worker"]["spec"]["containers"]
    assert [variable["name"] for variable in own["env"]] == ["FI", MEASURE_LINK]
    assert broken["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "q"}
    assert broken["spec"]["nodes"] == {"count": 3, "min": 3, "gpusPerNode": 0}
    assert broken["spec"]["training"]["globalBatchSize"] == 3
    assert "s3://" not in json.dumps(broken)
    assert "suspend" not in broken["spec"]


def test_a_job_that_fails_is_explained_and_removed(accept, cluster):
    cluster.status = {"phase": "Failed", "reason": "SelfTestFailed", "message": "an old driver"}
    checks, trouble = failed(accept(*ON_CPUS, "--json"))
    assert {"recovery", "result"} <= set(checks)
    assert "an old driver" in trouble
    assert cluster.deletions == list(cluster.jobs)


def test_a_pod_of_another_job_is_never_deleted(accept, cluster):
    cluster.first_node = "someone-elses-worker-1"
    assert failed(accept(*ON_CPUS, "--json"))[0] == ["recovery", "result"]
    assert cluster.deletions == list(cluster.jobs)


def test_without_the_right_to_delete_a_pod_the_speeds_are_still_given(accept, cluster):
    cluster.refuses = lambda method, path: method == "DELETE" and "/pods/" in path
    assert failed(accept(*ON_CPUS, "--json")) == (["recovery", "result"], "not yours")


@pytest.mark.parametrize("refused", ["GET", "PATCH"])
def test_a_refusal_at_the_start_leaves_nothing(accept, cluster, refused):
    cluster.refuses = lambda method, _: method == refused
    with pytest.raises(ForbiddenError):
        accept(*ON_CPUS)
    assert not cluster.jobs


@pytest.mark.parametrize(
    ("argument", "field"),
    [
        ("--output=runs", "--output"),
        ("--output=/runs/*", "--output"),
        ("--output=/dev/null/runs", "--output"),
        ("--timeout=0s", "--timeout"),
        ("--set=spec.pods.credentialSecret=s3", "credentialsSecret"),
    ],
)
def test_wrong_input_is_named(accept, cluster, argument, field):
    with pytest.raises(InputError, match=field):
        accept(*ON_CPUS, argument)
    assert not cluster.jobs


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGHUP,
        *(pytest.param(each, marks=pytest.mark.long) for each in (signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_an_interruption_removes_the_job_and_the_files(cluster, prefix, number):
    cluster.status = {"phase": "Pending", "reason": "Unschedulable"}
    options = *ON_CPUS, f"--output={prefix}", f"--kubeconfig={cluster.kubeconfig}"
    # A test that runs in the background may start with these ignored.
    program = (
        "import signal as s; s.signal(s.SIGINT, s.default_int_handler); "
        "s.signal(s.SIGHUP, s.SIG_DFL); import outlast.__main__"
    )
    arguments = [sys.executable, "-c", program, "accept", *options]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as command:
        assert cluster.watched.wait(240)
        if number == signal.SIGHUP:
            command.stderr.close()
        command.send_signal(number)
        command.wait()
    # Python exits with 120 if it cannot flush its output.
    assert command.returncode == 130 or (number, command.returncode) == (signal.SIGHUP, 120)
    assert cluster.deletions == list(cluster.jobs) != []


@pytest.mark.long
def test_a_bucket_is_left_as_it_was(accept, s3):
    store = s3fs.S3FileSystem(use_listings_cache=False)
    store.pipe(f"{s3}/runs/accept-other/file", b"another run's")
    files = store.find(s3)
    assert accept(*ON_CPUS, f"--output={s3}/runs/").exit_code == 0
    assert store.find(s3) == files
    with pytest.raises(InputError, match="--output: cannot write"):
        accept(*ON_CPUS, f"--output={s3}-absent")

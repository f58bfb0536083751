"""The Python client and the commands on top of it."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast import Client, InputError, JobDeletedError, JobEndedError, JobNotFoundError
from outlast_api.validation import parse_job
from tests.cluster.kubectl import run
from tests.cluster.training import text_job
from tests.jobs import write_job
from tests.operator.jobs import container, job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

UNPLACEABLE = {role: {"spec": {"nodeSelector": {"no": "node"}}} for role in ("head", "worker")}


@pytest.fixture
def client(namespace):
    return Client(namespace.name)


@pytest.fixture
def outlast(namespace):
    def command(*arguments, status=0):
        line = ["outlast", *map(str, arguments), "-n", namespace.name]
        done = subprocess.run(line, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return command


def test_a_job_is_submitted_explained_changed_and_deleted(client, outlast, tmp_path):
    resource = job(nodes={"count": 2, "min": 2}, pods=UNPLACEABLE)
    submitted = client.submit(write_job(tmp_path, resource))
    for again in resource, parse_job(resource):
        assert client.submit(again).generation == 1
    with pytest.raises(InputError, match="training"):
        client.submit(job(training={"seed": 1}))

    statuses = client.follow("demo", timeout=60)
    next(status for status in statuses if status.reason == "Unschedulable")
    said = outlast("status", "demo")
    assert f"PretrainJob/demo in {client.namespace} is Pending (Unschedulable)" in said
    assert "didn't match Pod's node affinity/selector" in said.partition("\nPods\n")[2]
    assert "is Pending (Unschedulable)" in outlast("wait", "demo", "--timeout=1s", status=3)

    assert client.scale("demo", 3).spec["nodes"]["count"] == 3
    with pytest.raises(InputError, match="min"):
        client.scale("demo", 1)
    with pytest.raises(InputError, match="only a failed job"):
        client.retry("demo")

    client.submit(job(kind="SFTJob", output="s3://runs/sft", pods=UNPLACEABLE))
    assert "say PretrainJob/demo or SFTJob/demo" in outlast("status", "demo", status=2)
    assert [each["kind"] for each in json.loads(outlast("status", "--json"))] == [
        "PretrainJob",
        "SFTJob",
    ]
    client.delete(submitted)
    with pytest.raises(JobDeletedError):
        list(statuses)
    with pytest.raises(JobNotFoundError):
        client.suspend(submitted)
    assert client.get("demo").kind == "SFTJob"


def test_a_file_with_one_refused_job_submits_none(client, tmp_path):
    file = tmp_path / "jobs.yaml"
    long_name = job("x" * 64, output="s3://runs/other")
    file.write_text("\n---\n".join(map(json.dumps, [job(pods=UNPLACEABLE), long_name])))
    with pytest.raises(InputError, match="63"):
        client.submit_all(file)
    assert client.list() == []


def test_a_user_without_rights_is_told_so(namespace, outlast, tmp_path):
    config = json.loads(run("kubectl", "config", "view", "--flatten", "--minify", "-o", "json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "default").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    said = outlast("status", "demo", "--kubeconfig", tmp_path / "config", status=2)
    assert 'cannot list resource "pretrainjobs"' in said


@pytest.mark.long
def test_logs_come_from_the_pods_until_the_output_has_any(client, outlast, s3):
    counting = container(command=["sh", "-c", "for i in $(seq 99); do echo $i; sleep 0.2; done"])
    client.submit(job(output=f"{s3}/run", pods={"head": counting, "worker": counting}))
    lines = client.logs("demo", follow=True, role="head", from_pods=True)
    assert [next(lines).text for _ in range(15)] == [str(number) for number in range(1, 16)]
    said = outlast("logs", "demo", "--role=head", "--tail=2")
    assert said.count("head | ") == 2
    assert "so these come from the pods" in said


@pytest.mark.long
def test_wait_is_right_straight_after_a_retry_and_a_resume(client, outlast):
    never_pull = container(imagePullPolicy="Never")
    broken = {"image": "localhost/missing:1", "head": never_pull, "worker": never_pull}
    client.submit(job(pods=broken))
    with pytest.raises(JobEndedError, match="cannot pull localhost/missing:1"):
        client.wait("demo", timeout=90)
    assert "Warning  Failed" in outlast("status", "demo")
    assert next(client.follow(client.retry("demo"), timeout=30)).phase == "Pending"
    client.wait(client.suspend("demo"), "Suspended", timeout=60)
    assert next(client.follow(client.resume("demo"), timeout=30)).phase == "Pending"


@pytest.mark.long
def test_a_job_is_followed_to_its_end_and_its_logs_outlast_it(client, outlast, bucket, namespace):
    submitted = client.submit(text_job(bucket, "demo", steps=150))
    client.wait(submitted, "Running", timeout=240)
    print(outlast("status", "demo"), outlast("status"))
    wait_until(lambda: "note:" not in outlast("logs", "demo", "--role=worker"), "stored logs")
    with ThreadPoolExecutor() as pool:
        following = pool.submit(outlast, "logs", "demo", "-f")
        assert "is Succeeded" in outlast("wait", "demo")
    wait_until(lambda: not namespace.list("pods"), "the pods to go")

    logs = outlast("logs", "demo")
    assert sorted(following.result().splitlines()) == sorted(logs.splitlines())
    assert "Succeeded (Finished)" in outlast("logs", "demo", "--role=head", "--tail=3")
    assert "the workers are ready" in logs
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in logs
    client.delete(submitted)
    assert "give its output" in outlast("logs", "demo", status=2)
    assert outlast("logs", submitted.output) == logs

"""Jobs that really train, from and to S3."""

import pytest
import s3fs

from outlast_core.output.log import RunLog
from tests.cluster.kubectl import cluster, install_chart, run, signal_pod
from tests.cluster.training import (
    ONE_WORKER_A_NODE,
    assert_same_as_unbroken,
    history,
    node_counts,
    scrape,
    text_job,
    wait_for_steps,
)
from tests.operator.jobs import container

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["dev", "built"])
def registry(request, chart):
    """run.sh has loaded the images; images.sh says what each is."""
    install_chart(f"localhost/{request.param}")
    yield f"localhost/{request.param}"
    install_chart("localhost/dev")


@pytest.mark.long
def test_a_job_outlasts_a_node_with_the_same_result(registry, namespace, bucket, tmp_path):
    resource = text_job(
        bucket,
        "outlasts",
        steps=2000,
        nodes={"count": 3},
        checkpoint={"maxInterval": "5s"},
        pods=ONE_WORKER_A_NODE,
    )
    submitted = namespace.submit(resource)
    wait_for_steps(submitted, nodes=3)
    submitted.wait_for("a checkpoint", lambda status: status.get("checkpointStep", 0) > 20)
    metrics = scrape(submitted)
    for name in "loss", "gradient_norm", "tokens_per_second", "checkpoint_age_seconds":
        assert metrics[f"outlast_{name}"] > 0
    assert metrics["outlast_learning_rate"] == pytest.approx(1e-4)
    first_pods = {pod["metadata"]["name"]: pod["spec"] for pod in submitted.pods()}
    assert all(spec["containers"][0]["image"].startswith(registry) for spec in first_pods.values())
    (doomed,) = (name for name, spec in first_pods.items() if spec["nodeName"] == "node3")

    cluster("kill-node", 3)
    try:
        wait_for_steps(submitted, nodes=2)
        submitted.wait_for("the lost pod", lambda status: status["ledger"]["lost"] == [doomed])
    finally:
        cluster("start-node", 3)
    wait_for_steps(submitted, nodes=3)
    assert first_pods.keys() - {pod["metadata"]["name"] for pod in submitted.pods()} == {doomed}

    submitted.kubectl("scale", "--replicas=1")
    wait_for_steps(submitted, nodes=1)
    submitted.kubectl("wait", "--for=condition=Succeeded", "--timeout=240s")
    submitted.wait_until_pods_are_gone()

    steps = assert_same_as_unbroken(resource, tmp_path)
    assert node_counts(steps) == [3, 2, 3, 1]
    status = submitted.status()
    assert (status["step"], status["loss"]) == (len(steps), round(steps[-1]["loss"], 4))
    assert s3fs.S3FileSystem().exists(f"{bucket}/runs/outlasts/model/config.json")
    events = [(event["reason"], event["message"]) for event in submitted.events()]
    assert {"NodeLost", "Growing", "Shrinking", "Succeeded"} <= {reason for reason, _ in events}
    assert len(events) == len(set(events))

    other = text_job(bucket, "other", 2000, training={"seed": 1}, output=resource["spec"]["output"])
    assert "holds another job" in namespace.submit(other).wait_to_fail()["message"]
    assert history(resource["spec"]["output"]) == steps
    assert not submitted.pods()


def test_bad_data_or_a_bad_output_fails_the_job_with_its_cause(namespace, bucket):
    store = s3fs.S3FileSystem(use_listings_cache=False)
    store.pipe(f"{bucket}/bad/lines.jsonl", b'{"text": "fine"}\n{"text": broken\n')
    store.pipe(f"{bucket}/bad/empty.txt", b"")
    store.pipe(f"{bucket}/runs/taken/model/config.json", b"another job's")

    def reading(name, uri, **changes):
        data = {"sources": [{"uri": f"{bucket}/{uri}"}], "validation": None}
        idle = {"worker": container(command=["sleep", "600"])}
        return text_job(bucket, name, 10, data=data, pods=idle, **changes)

    good = "data/valid/en_wiki.jsonl.gz"
    small_vocabulary = {"shape": {"vocabSize": 100}}
    cases = [
        (reading("missing", "nowhere"), ["spec.data.sources[0]", "nowhere"]),
        (reading("empty", "bad/empty.txt"), ["spec.data.sources[0]", "empty.txt"]),
        (reading("line", "bad/lines.jsonl"), ["lines.jsonl, line 2"]),
        (reading("vocabulary", good, model=small_vocabulary), ["vocabSize"]),
        (reading("unwritable", good, output="s3://absent/run"), ["spec.output", "cannot write"]),
        (reading("taken", good), ["spec.output", "already holds model/"]),
    ]
    for submitted, words in [(namespace.submit(resource), words) for resource, words in cases]:
        status = submitted.wait_to_fail()
        assert (status["reason"], status["step"]) == ("InvalidInput", 0)
        assert all(word in status["message"] for word in words), status["message"]
    assert list(store.cat(store.find(f"{bucket}/runs/taken")).values()) == [b"another job's"]


@pytest.mark.long
def test_a_job_outlasts_its_head_and_its_operator(namespace, bucket, tmp_path):
    resource = text_job(bucket, "headless", 2000, nodes={"count": 2, "min": 2})
    submitted = namespace.submit(resource)
    before = wait_for_steps(submitted, nodes=2)
    workers = [pod["metadata"]["name"] for pod in submitted.pods("worker")]

    namespace.kubectl("delete", "pod", "-l", "training.outlast.dev/role=head")
    submitted.wait_for("a new attempt", lambda status: status["attempt"] > before["attempt"])
    saved = wait_for_steps(submitted, nodes=2)
    assert saved["checkpointStep"] >= before["step"]

    signal_pod(*submitted.pods("head"), "KILL")
    run("kubectl", "-n", "outlast", "delete", "pod", "--all")
    submitted.wait_for("a new attempt", lambda status: status["attempt"] > saved["attempt"])
    assert [pod["metadata"]["name"] for pod in submitted.pods("worker")] == workers

    submitted.kubectl("wait", "--for=condition=Succeeded", "--timeout=280s")
    submitted.wait_until_pods_are_gone()
    assert submitted.status()["ledger"]["nextPod"] == 5
    assert_same_as_unbroken(resource, tmp_path)


@pytest.mark.long
def test_deleting_a_job_saves_it_and_applying_it_again_resumes(namespace, bucket):
    resource = text_job(bucket, "deleted", 100_000, nodes={"count": 2, "min": 2})
    output = resource["spec"]["output"]
    submitted = namespace.submit(resource)
    status = wait_for_steps(submitted, nodes=2)
    assert "checkpointStep" not in status

    submitted.kubectl("delete")
    submitted.wait_until_pods_are_gone()
    saved = max(RunLog(output).checkpoints).step
    assert saved == history(output)[-1]["step"] >= status["step"]

    wait_for_steps(namespace.submit(resource), nodes=2)
    assert [step["attempt"] for step in history(output)[saved - 1 : saved + 1]] == [1, 2]

    # A changed template restarts the pods, and loses no step either.
    resource["spec"]["pods"]["worker"] = container(env=[{"name": "NCCL_DEBUG", "value": "WARN"}])
    step = submitted.status()["step"]
    namespace.apply(resource)
    status = submitted.wait_for("a new attempt", lambda status: status["attempt"] == 3)
    assert status["checkpointStep"] >= step

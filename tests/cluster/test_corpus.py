"""`outlast corpus build` with the manifest that the docs show."""

import json
import secrets

import pytest
from ruamel.yaml import YAML

from outlast_api.yaml_input import read_documents
from outlast_core import storage
from tests.cluster.kubectl import ROOT, SAFE_NODE, cluster, run
from tests.cluster.training import history, text_job
from tests.corpus.pipeline.runs import SOURCES, results
from tests.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.long, pytest.mark.timeout(1500)]


def manifest():
    """For this cluster's image and size, with a worker on each of two nodes."""
    version = YAML(typ="safe").load(ROOT / "helm/outlast/Chart.yaml")["appVersion"]
    head, workers, *rest = YAML(typ="safe").load_all(ROOT / "examples/corpus/kubernetes.yaml")
    for resource in head, workers:
        (container,) = resource["spec"]["template"]["spec"]["containers"]
        container["image"] = f"localhost/dev/outlast-train:{version}"
        container["resources"] = {"requests": {"cpu": "100m", "memory": "256Mi"}}
        container["env"].append({"name": "AWS_EC2_METADATA_DISABLED", "value": "true"})
    head["spec"]["template"]["spec"]["nodeSelector"] = SAFE_NODE
    copies = []
    for node in "node2", "node3":
        copy = json.loads(json.dumps(workers))
        copy["metadata"]["name"], copy["spec"]["replicas"] = f"corpus-{node}", 1
        copy["spec"]["template"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
        copies.append(copy)
    return [head, *copies, *rest]


def test_a_build_survives_a_killed_node_and_a_job_trains_on_it(namespace, bucket, tmp_path):
    corpus = {
        "sources": [
            {"name": name, "uri": f"{bucket}/data/train/{name}.jsonl.gz", "domain": name[:2]}
            for name in SOURCES
        ],
        "weights": {"en": 0.5, "zh": 0.4, "ma": 0.1},
        "tokenizer": {"vocabSize": 1024, "sampleMegabytes": 2},
        "output": f"{bucket}/corpus",
    }
    (file := tmp_path / "corpus.yaml").write_text(json.dumps(corpus))
    namespace.kubectl("create", "configmap", "corpus", f"--from-file={file}")
    token = f"--from-literal=RAY_AUTH_TOKEN={secrets.token_hex(32)}"
    namespace.kubectl("create", "secret", "generic", "corpus", token)
    for resource in manifest():
        namespace.apply(resource)

    def has_worked():
        """Whether node 3 has a task's process."""
        return "ray::_call" in cluster("node-exec", 3, "ps", "-eo", "args=")

    wait_until(has_worked, "a task on node 3", 400)
    cluster("kill-node", 3)
    try:
        assert "report.json" not in storage.names(corpus["output"])
        wait_until(lambda: "data.yaml" in storage.names(corpus["output"]), "the build", 600)
    finally:
        cluster("start-node", 3)
    namespace.kubectl("wait", "--for=condition=Complete", "job/corpus", "--timeout=120s")
    assert "failed" not in namespace.list("jobs")[0]["status"]
    namespace.kubectl("delete", "deployments", "--all")

    run("outlast", "corpus", "build", file, "--set", f"output={tmp_path}/unbroken")
    assert results(f"{bucket}/corpus/tokens") == results(tmp_path / "unbroken/tokens")

    (block,) = read_documents(storage.read(f"{bucket}/corpus/data.yaml"), "data.yaml")
    block["data"]["validation"] = None
    resource = text_job(bucket, "on-corpus", 60, nodes={"count": 1}, **block)
    namespace.submit(resource).wait_for("the end", lambda status: status["phase"] == "Succeeded")
    steps = history(resource["spec"]["output"])
    assert len(steps) == 60
    assert steps[-1]["loss"] < steps[0]["loss"]

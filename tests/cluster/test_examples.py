"""The examples for real clusters, as far as an API server can judge them. No pod runs."""

import pytest

from outlast_api.jobfile import load_job
from outlast_api.status import JobStatus, Ledger
from outlast_operator.identity import Identity
from outlast_operator.pod_templates import PodFactory, main_container
from tests.cluster.chart import operator_pod, settings
from tests.cluster.kubectl import ROOT, CommandError

pytestmark = pytest.mark.cluster

EXAMPLES = ROOT / "examples/clusters"


def pods(namespace, values, job_file):
    """The head and a worker, once all of the file but its job is applied."""
    path = EXAMPLES / job_file
    namespace.kubectl("apply", "--dry-run=server", "-f", path)
    for document in path.read_text().split("\n---\n")[:-1]:
        namespace.kubectl("apply", "-f", "-", stdin=document)
    job, defaults = load_job(path), settings(operator_pod("-f", EXAMPLES / values)).pods
    identity = Identity(job.kind, namespace.name, job.metadata.name, "uid", "token")
    factory = PodFactory(identity, job, Ledger(revision="a", defaults=defaults), JobStatus())
    return factory.pod("head", 0), factory.pod("worker", 1)


def admit(namespace, pod):
    namespace.apply(pod, "--dry-run=server")


def test_eks_pods_are_restricted_and_have_efa_and_an_identity(namespace):
    head, worker = pods(namespace, "eks-efa-values.yaml", "eks-efa-job.yaml")
    for pod in head, worker:
        admit(namespace, pod)
        assert pod["spec"]["serviceAccountName"] == "training"
    limits = main_container(worker)["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": 32}
    assert {"name": "FI_PROVIDER", "value": "efa"} in main_container(worker)["env"]
    assert "limits" not in main_container(head)["resources"]


def test_infiniband_pods_are_restricted_and_have_rdma_and_the_secret(namespace):
    head, worker = pods(namespace, "infiniband-values.yaml", "infiniband-job.yaml")
    (secret,) = namespace.list("secrets")
    for pod in head, worker:
        admit(namespace, pod)
        assert {"secretRef": {"name": secret["metadata"]["name"]}} in main_container(pod)["envFrom"]
    limits = main_container(worker)["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "8", "rdma/rdma_shared_device_a": 1}


def test_workers_that_lock_memory_need_the_privileged_level(namespace):
    head, worker = pods(namespace, "infiniband-values.yaml", "infiniband-ipc-lock-job.yaml")
    admit(namespace, head)

    def enforce(level):
        label = f"pod-security.kubernetes.io/enforce={level}"
        namespace.kubectl("label", "--overwrite", "namespace", namespace.name, label)

    enforce("baseline")
    with pytest.raises(CommandError, match="IPC_LOCK"):
        admit(namespace, worker)
    enforce("privileged")
    admit(namespace, worker)

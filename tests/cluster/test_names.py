"""Jobs whose names are as long, as odd and as alike as Kubernetes allows."""

import pytest

from tests.cluster.training import history, text_job
from tests.operator.jobs import container, job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

TWINS = [f"7b.{'x' * 32}.{'y' * 26}{end}" for end in "ab"]
CHILDREN = "pods,services,secrets,networkpolicies"


def test_each_name_gets_children_of_its_own(namespace):
    assert {len(name) for name in TWINS} == {63}
    idle = container(command=["sleep", "600"])
    names = *TWINS, "run.1", "run-1"
    jobs = [namespace.submit(job(name, pods={"head": idle, "worker": idle})) for name in names]

    def running():
        pods = namespace.list("pods", "-l", "training.outlast.dev/role=head")
        return [pod["status"]["phase"] for pod in pods] == ["Running"] * len(names)

    def owner(child):
        return child["metadata"]["ownerReferences"][0]["name"]

    wait_until(running, "a head for each job", 60)
    services = namespace.list("services")
    assert sorted(map(owner, services)) == sorted(names)
    for service in services:
        labels = ",".join(map("=".join, service["spec"]["selector"].items()))
        assert [*map(owner, namespace.list("pods", "-l", labels))] == [owner(service)]

    others = [each for each in namespace.list(CHILDREN) if owner(each) != TWINS[0]]
    jobs[0].kubectl("delete")
    wait_until(lambda: TWINS[0] not in map(owner, namespace.list("services,secrets")), "it to go")
    left = [each["metadata"] for each in namespace.list(CHILDREN)]
    staying = {each["uid"] for each in left if "deletionTimestamp" not in each}
    assert {each["metadata"]["uid"] for each in others} <= staying


@pytest.mark.long
@pytest.mark.timeout(600)
def test_two_names_that_differ_only_at_the_end_both_train(namespace, bucket):
    lengths = dict(zip(TWINS, (5, 7), strict=True))
    jobs = [namespace.submit(text_job(bucket, name, steps)) for name, steps in lengths.items()]
    for each in jobs:
        each.wait_for("it succeeds", lambda status: status["phase"] == "Succeeded", timeout=400)
        assert len(history(f"{bucket}/runs/{each.name}")) == lengths[each.name]

"""Jobs that wait for each other."""

import pytest

from outlast_core.output.history import read_history
from outlast_operator.merging import merge
from tests.chain import as_file, assert_chain_has_learnt, chain, store_data
from tests.cluster.kubectl import Job, cluster
from tests.cluster.training import ONE_WORKER_A_NODE, PODS, node_counts, wait_for_steps
from tests.operator.jobs import job

pytestmark = pytest.mark.cluster


def after(kind, name):
    return {"preset": None, "fromJob": {"kind": kind, "name": name}}


def test_a_missing_or_failed_parent_and_a_cycle_are_reported(namespace):
    child = namespace.submit(job("child", "DPOJob", model=after("SFTJob", "parent")))
    status = child.wait_for("a reason", lambda status: status["reason"] == "ParentMissing")
    assert "there is no SFTJob parent" in status["message"]
    namespace.submit(job("parent", "SFTJob", output="/tmp/vanishing"))
    assert "SFTJob parent has failed: spec.output" in child.wait_to_fail()["message"]

    one = namespace.submit(job("one", "SFTJob", model=after("PretrainJob", "two")))
    two = namespace.submit(job("two", model=after("SFTJob", "one")))
    for each in one, two:
        assert "form a cycle" in each.wait_to_fail()["message"]
    assert not namespace.list("pods")


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_one_apply_runs_three_stages_through_a_node_failure(namespace, bucket, shared, tmp_path):
    store_data(shared, bucket)
    pods = merge(PODS, ONE_WORKER_A_NODE)
    jobs = chain(bucket, steps=(30, 600, 40), nodes={"count": 3}, pods=pods)
    namespace.kubectl("apply", "-f", "-", stdin=as_file(jobs))
    base, chat, dpo = (Job(namespace, each["metadata"]["name"], each["kind"]) for each in jobs)

    base.wait_for("pretraining", lambda status: status["phase"] == "Succeeded", timeout=300)
    wait_for_steps(chat, nodes=3)
    assert (dpo.status()["reason"], dpo.pods()) == ("WaitingForParent", [])
    base.kubectl("delete")
    cluster("kill-node", 3)
    try:
        wait_for_steps(chat, nodes=2)
    finally:
        cluster("start-node", 3)
    status = dpo.wait_for("the end", lambda status: status["phase"] == "Succeeded", timeout=600)

    assert "NodeLost" in {event["reason"] for event in chat.events()}
    assert node_counts(read_history(f"{bucket}/chat"))[:2] == [3, 2]
    assert_chain_has_learnt(bucket, tmp_path)
    last = read_history(f"{bucket}/dpo")[-1]
    assert status["rewardAccuracy"] == round(last["rewardAccuracy"], 4)
    assert status["records"]["samples"] > 0
    assert status["records"]["dropped"]

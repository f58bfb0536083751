"""Kueue's pod groups, and the PodGroups of Volcano and coscheduling."""

import pytest

from tests.operator.world import World, settings

KUEUE = "kueue.x-k8s.io"


def queued(**nodes):
    world = World(nodes=nodes)
    labels = {f"{KUEUE}/queue-name": "team", f"{KUEUE}/priority-class": "low", "other": "x"}
    world.resource["metadata"]["labels"] = labels
    return world


def groups(world):
    return [pod["metadata"]["labels"].get(f"{KUEUE}/pod-group-name") for pod in world.pods.values()]


def test_the_data_is_prepared_by_a_lone_head_and_then_the_head_and_min_nodes_are_one_gang():
    world = queued(count=4, min=2, gpusPerNode=8).run()
    assert groups(world) == [None]
    world.say("Pending", "WaitingForNodes")
    world.settle().pods.clear()
    (gang,) = set(groups(world.settle()))
    assert (len(world.pods), world.status.reason) == (3, "Queued")
    for pod in world.pods.values():
        labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
        assert (labels[f"{KUEUE}/queue-name"], labels[f"{KUEUE}/priority-class"]) == ("team", "low")
        assert (annotations[f"{KUEUE}/pod-group-total-count"], "other" in labels) == ("3", False)
    assert groups(world.run()) == [gang] * 3 + [None] * 2


def test_a_member_is_replaced_in_its_gang_once_it_is_gone():
    world = queued(count=3, min=2).train()
    before, leaving = groups(world), world.named("worker")[0]
    world.evict(leaving)
    assert groups(world.settle()) == before
    del world.pods[leaving]
    assert groups(world.settle()) == [*before[1:], before[0]]


def test_a_gang_that_was_all_on_a_lost_node_is_never_empty():
    world = queued(count=2, min=1).train()
    gang, _, _ = groups(world)
    *members, extra = world.pods
    for name in members:
        world.lose_node_of(name)
    while world.step(writes=None):
        assert gang in groups(world)
    assert sorted(map(str, groups(world))) == ["None", gang, gang]
    assert world.pods.keys() & {*members, extra} == {extra}


def test_a_preempted_gang_is_queued_again_and_keeps_no_other_node():
    world = queued(count=3, min=2).train()
    before, members = groups(world), list(world.pods)[:3]
    for name in members:
        preempted = {"type": "TerminationTarget", "status": "True", "message": "for a higher one"}
        world.pods[name]["status"]["conditions"].append(preempted)
        world.evict(name)
    assert world.settle().status.reason == "Preempted"
    for name in members:
        del world.pods[name]
    world.settle().wait(30)
    assert world.settle().deleted() == world.named("worker")[:1]
    assert (world.status.phase, world.status.reason) == ("Recovering", "Queued")
    assert groups(world)[-1] not in before
    assert world.status.ledger.failures == 0
    assert "Preempted" in world.reasons()


def test_scaling_keeps_the_gang_and_its_requests_until_it_is_too_large():
    world = queued(count=4, min=2)
    world.resource["spec"]["model"] = {"preset": "deepseek-llm-7b"}
    gang = groups(world.train())[0]
    requests = world.pods[world.named("worker")[0]]["spec"]["containers"][0]["resources"]
    world.scale(2)
    world.train().evict(world.named("worker")[0])
    assert groups(world.train()) == [gang] * 3
    assert world.pods[world.made[-1]]["spec"]["containers"][0]["resources"] == requests
    world.scale(1, min=1)
    assert len(world.train().pods) == 2
    assert gang not in groups(world)


def test_a_gang_grows_to_what_the_model_turns_out_to_need():
    world = queued(count=4, min=1).run()
    world.say("Pending", "WaitingForNodes", nodes_needed=3)
    assert world.run().status.ledger.gang.size == 3
    assert sum(map(bool, groups(world))) == 4


@pytest.mark.parametrize(
    ("gang", "version", "scheduler", "mark"),
    [
        ("volcano", "scheduling.volcano.sh/v1beta1", "volcano", "scheduling.k8s.io/group-name"),
        (
            "coscheduling",
            "scheduling.x-k8s.io/v1alpha1",
            "scheduler-plugins-scheduler",
            "scheduling.x-k8s.io/pod-group",
        ),
    ],
)
def test_the_workers_are_one_pod_group_of_at_least_min(gang, version, scheduler, mark):
    world = World(nodes={"count": 3, "min": 2})
    world.settings = settings(gang=gang)
    group = world.settle().others["PodGroup"]
    assert (group["apiVersion"], group["spec"]) == (version, {"minMember": 2})
    for name, pod in world.pods.items():
        marks = pod["metadata"]["annotations" if gang == "volcano" else "labels"]
        wanted = (scheduler, group["metadata"]["name"]) if "worker" in name else (None, None)
        assert (pod["spec"].get("schedulerName"), marks.get(mark)) == wanted


def test_a_job_may_name_volcanos_queue_or_do_without_the_charts_gang():
    metadata = {"annotations": {"scheduling.volcano.sh/queue-name": "team"}}
    worker = {"metadata": metadata, "spec": {"priorityClassName": "high"}}
    world = World(pods={"gang": "volcano", "worker": worker}).settle()
    spec = {"minMember": 1, "queue": "team", "priorityClassName": "high"}
    assert world.others["PodGroup"]["spec"] == spec
    world = World(pods={"gang": "none"})
    world.settings = settings(gang="volcano")
    assert "PodGroup" not in world.settle().others


def test_a_gang_that_waits_follows_min_and_one_that_is_admitted_stays():
    world = queued(count=4, min=4).settle()
    world.scale(4, min=2)
    assert world.settle().status.ledger.gang.size == 2
    before = groups(world.train())
    world.scale(4, min=3)
    world.say("Recovering", "WaitingForNodes", nodes_needed=3)
    world.settle().report = None
    assert (groups(world.settle()), world.deleted()) == (before, [])


def test_a_need_that_was_only_the_old_min_is_forgotten():
    world = queued(count=4, min=2).train()
    for needed in 4, 2:
        world.say("Recovering", "WaitingForNodes", nodes_needed=needed)
        world.settle()
    assert world.status.ledger.nodes_needed == 0


def test_a_head_that_is_slow_to_join_an_admitted_gang_costs_no_worker():
    world = queued(count=3, min=1).train()
    del world.pods[world.named("head")[0]]
    world.settle().wait(120)
    assert (world.settle().deleted(), len(world.named("worker"))) == ([], 3)


def test_a_job_that_frees_its_workers_gives_up_the_gangs_quota():
    world = queued(count=2, min=2).train()
    world.say("Recovering", "WaitingForNodes", nodes_unneeded=True)
    world.settle().wait(900)
    assert (groups(world.run()), world.status.reason) == ([None], "NodesFreed")


def test_a_member_that_a_finalizer_holds_leads_to_a_new_gang():
    world = queued(count=1, min=1).train()
    (head,), gang = world.named("head"), groups(world)[0]
    world.lose_node_of(head)
    world.evict(head)
    world.pods[head]["metadata"]["deletionGracePeriodSeconds"] = 0
    world.settle().wait(30)
    assert gang not in groups(world.settle())[-2:]
    assert len(world.named("head")) == 2


def test_a_change_of_queue_keeps_the_image():
    world = World().train()
    world.settings = settings(image="newer")
    world.resource["metadata"]["labels"] = {f"{KUEUE}/queue-name": "team"}
    images = {pod["spec"]["containers"][0]["image"] for pod in world.run().pods.values()}
    assert (images, all(groups(world))) == ({"registry/outlast-train:1"}, True)

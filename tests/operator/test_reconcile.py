import pytest

from outlast_api.report import Notice, Trouble
from outlast_operator.observation import Refusal
from tests.operator.jobs import container
from tests.operator.world import World, environment, settings

MAX_FAILURES = 4
THREE = {"count": 3, "min": 1}


@pytest.fixture
def world():
    return World(nodes=dict(THREE)).train()


def test_a_new_job_gets_its_children_and_is_pending():
    world = World(nodes=THREE).settle()
    assert (len(world.named("head")), len(world.named("worker"))) == (1, 3)
    assert world.others.keys() == {"Service", "Secret", "NetworkPolicy"}
    assert (world.status.phase, world.status.reason) == ("Pending", "PodsStarting")
    assert world.status.worker_pods == 3


def test_the_status_follows_the_report_and_conditions_keep_their_time(world):
    started = world.now
    world.wait(60)
    world.train(step=20, steps=100, loss=2.5, dp=3, tp=1, pp=1, checkpoint_step=15)
    status = world.status
    assert (status.phase, status.nodes, status.step, status.loss) == ("Running", 3, 20, 2.5)
    assert world.condition("Running").last_transition_time == status.start_time == started
    assert world.condition("PodsReady").status == "True"


def test_a_loss_that_json_cannot_hold_is_left_out(world):
    assert world.train(loss=2.5).train(loss=float("nan")).status.loss == 2.5


def test_a_lost_nodes_pod_is_replaced_and_told_to_the_supervisor(world):
    doomed = world.named("worker")[1]
    world.lose_node_of(doomed)
    assert world.decide().status.ledger.lost == [doomed]
    world.settle()
    assert doomed not in world.pods
    assert len(world.named("worker")) == 3
    assert world.view().lost == [doomed]
    assert world.reasons() == ["NodeLost"]


def test_a_pod_declared_lost_stays_lost_when_its_node_returns(world):
    doomed = world.named("worker")[0]
    world.lose_node_of(doomed)
    world.step(writes=2)
    world.nodes.clear()
    assert doomed not in world.run().pods


def test_a_worker_that_is_still_terminating_is_replaced_at_once(world):
    world.evict(world.named("worker")[0])
    assert len(world.settle().named("worker")) == 4
    assert world.status.worker_pods == 3


def test_a_new_head_waits_for_the_old_one_to_save_and_learns_its_checkpoint(world):
    (old,) = world.named("head")
    world.evict(old)
    world.say("Suspended", "Stopped", step=12, checkpoint_step=12)
    assert world.settle().named("head") == [old]
    assert (world.status.phase, world.status.reason) == ("Recovering", "PodStopping")
    del world.pods[old]
    (new,) = world.settle().named("head")
    assert environment(world.pods[new])["OUTLAST_CHECKPOINT_SEEN"] == "12"
    held_since = world.status.ledger.active_since.timestamp()
    assert float(environment(world.pods[new])["OUTLAST_NODES_SINCE"]) == held_since

    world.say("Pending", "PreparingData", session="two")
    status = world.run().status
    assert (status.phase, status.step, status.checkpoint_step) == ("Recovering", 12, 12)


def test_a_head_that_cannot_be_killed_does_not_block_the_next_for_ever(world):
    (old,) = world.named("head")
    world.evict(old)
    world.wait(60)
    assert world.settle().named("head") == [old]
    world.wait(3600)
    (new,) = world.settle().named("head")
    assert new != old


def test_a_head_that_does_not_answer_is_named_but_left_alone(world):
    world.report, world.silence = None, "no answer"
    assert world.decide().delete == []
    assert (world.settle().status.phase, world.status.reason) == ("Running", "HeadNotAnswering")


def test_scaling_down_gives_up_idle_workers_first(world):
    idle, *training = world.named("worker")
    world.say("Running", "Training", nodes=training)
    world.scale(2)
    assert [pod.name for pod in world.decide().delete] == [idle]
    assert len(world.run().made) == 4


def test_scaling_to_the_default_size_restarts_nothing(world):
    world.scale(1)
    assert list(world.train().run().pods) == world.made[:2]


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_an_ended_job_loses_its_pods_for_good(world, phase):
    world.say(phase, "Because", message="of this")
    world.run()
    assert not world.pods
    assert (world.condition(phase).status, world.status.message) == ("True", "of this")
    world.scale(5)
    assert not world.run().pods
    assert world.reasons() == [phase]


def test_each_notice_is_one_event_also_after_a_new_head(world):
    notices = [Notice(number=n, reason=f"R{n}", message="m", warning=n == 2) for n in (1, 2, 3)]
    for session, shown in ("one", notices[:2]), ("one", notices[1:]), ("two", notices[:1]):
        world.train(session=session, notices=shown)
    assert world.reasons() == ["R1", "R2", "R3", "R1"]
    assert world.events[1]["type"] == "Warning"


def test_a_condition_says_when_saves_are_behind_also_while_there_is_no_head(world):
    def condition():
        found = world.condition("SavesBehind")
        return found.status, found.reason, found.message

    assert condition() == ("False", "SavesKeepUp", "")
    world.train(saves_behind=Trouble(reason="StoreUnavailable", message="503"))
    assert (world.status.phase, *condition()) == ("Running", "True", "StoreUnavailable", "503")
    world.end(world.named("head")[0])
    world.say("Pending", "PreparingData", session="two")
    world.run()
    assert condition() == ("True", "StoreUnavailable", "503")
    world.train(session="two")
    assert condition() == ("False", "SavesKeepUp", "")


def crash_all(world):
    for name in world.pods:
        world.end(name, 3, message='ge":"x","message":"Traceback\\nImportError: no ray"}\n')
    world.settle().wait(300)
    return world.run()


def test_pods_that_keep_exiting_fail_the_job_after_a_few_rounds():
    world = World(nodes={"count": 64}).run()
    for _ in range(MAX_FAILURES):
        assert world.status.phase == "Pending"
        crash_all(world)
    assert world.status.phase == "Failed"
    assert "exited with code 3: Traceback\nImportError: no ray" in world.status.message
    assert len(world.made) == 65 * MAX_FAILURES


def test_repeated_crashes_back_off(world):
    crash_all(world)
    world.end(world.named("head")[0], 137, reason="OOMKilled")
    world.run()
    assert not world.named("head")
    assert "ran out of memory" in world.status.message
    world.wait(2)
    assert world.settle().named("head")


def test_a_new_checkpoint_forgives_earlier_crashes(world):
    for step in range(1, 3 * MAX_FAILURES):
        crash_all(world).train(checkpoint_step=step)
    assert world.status.phase == "Running"


def test_more_of_a_stored_reference_forgives_earlier_crashes(world):
    for pairs in range(1, 3 * MAX_FAILURES):
        assert crash_all(world).train(reference_pairs=pairs).status.phase == "Running"
    for _ in range(MAX_FAILURES - 1):
        crash_all(world).train(reference_pairs=pairs)
    assert crash_all(world).status.phase == "Failed"


def test_pods_that_are_killed_fail_the_job_only_if_it_gets_no_further(world):
    for step in range(11, 11 + 3 * MAX_FAILURES):
        assert crash_all(world).train(step=step).status.phase == "Running"
    for _ in range(MAX_FAILURES):
        crash_all(world)
    assert world.status.phase == "Failed"


@pytest.mark.parametrize(
    ("reason", "message", "counts"),
    [
        ("Terminated", "Pod was terminated in response to imminent node shutdown.", False),
        ("Preempting", "Preempted in order to admit critical pod", False),
        ("UnexpectedAdmissionError", "Pod was rejected: Allocate failed", False),
        ("Evicted", 'Usage of EmptyDir volume "outlast-tmp" exceeds the limit "1Gi".', True),
    ],
)
def test_what_a_kubelet_does_to_a_pod_counts_only_if_the_pod_caused_it(
    world, reason, message, counts
):
    name = world.named("worker")[0]
    world.pods[name]["status"] = {"phase": "Failed", "reason": reason, "message": message}
    assert world.run().status.ledger.failures == counts
    assert world.status.worker_pods == (2 if "rejected" in message else 3)
    world.wait(15)
    assert world.run().status.worker_pods == 3


def test_one_bad_worker_does_not_fail_a_job_that_trains_without_it(world):
    world.say("Running", "Training", nodes=world.named("worker")[:2])
    for _ in range(3 * MAX_FAILURES):
        world.end(world.named("worker")[-1])
        world.settle().wait(300)
        world.run()
    assert world.status.phase == "Running"


@pytest.mark.parametrize(
    "ending",
    [
        {"code": 137, "conditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"code": 255, "reason": "Unknown"},
    ],
)
def test_what_the_cluster_does_to_pods_is_not_the_jobs_failure(world, ending):
    for _ in range(3 * MAX_FAILURES):
        world.end(world.named("head")[0], **ending)
        world.run()
    assert (world.status.phase, world.status.ledger.failures) == ("Running", 0)


@pytest.mark.parametrize(("has_trained", "phase"), [(False, "Failed"), (True, "Recovering")])
def test_a_missing_image_fails_only_a_job_that_has_never_trained(has_trained, phase):
    world = World()
    if has_trained:
        del world.train().pods[world.named("head")[0]]
    world.settle().set_container(world.named("head")[0], {"waiting": {"reason": "ErrImagePull"}})
    assert world.settle().status.phase != "Failed"
    world.wait(600)
    assert (world.settle().status.phase, world.status.reason) == (phase, "ImageUnavailable")
    assert "registry/outlast-train:1" in world.status.message


def test_a_refusal_shows_in_the_status_and_is_tried_again_later():
    world = World()
    world.refusal = Refusal("exceeded quota", malformed=False, time=world.now)
    assert not world.settle().pods
    assert (world.status.reason, world.status.message) == ("PodsRefused", "exceeded quota")
    world.wait(15)
    assert len(world.settle().pods) == 2


def test_a_job_keeps_the_charts_defaults_until_its_own_spec_changes(world):
    def images():
        return {pod["spec"]["containers"][0]["image"] for pod in world.pods.values()}

    world.settings = settings(image="registry/outlast-train:2")
    world.lose_node_of(world.named("worker")[0])
    world.scale(4)
    world.run()
    assert images() == {"registry/outlast-train:1"}

    old = set(world.pods)
    world.resource["spec"]["pods"] = {"worker": container(env=[{"name": "A", "value": "1"}])}
    assert set(world.settle().pods) == old  # they are saving
    world.run()
    assert images() == {"registry/outlast-train:2"}
    assert len(world.pods) == 5


def test_a_job_waits_for_the_pods_of_a_deleted_one_of_its_name(world):
    successor = World(uid="uid-2", nodes=THREE)
    successor.pods = world.pods
    assert not successor.settle().made
    assert len(successor.run().pods) == 4
    assert not set(successor.made) & set(world.made)


def test_a_job_that_is_being_deleted_gets_no_new_pods(world):
    world.resource["metadata"]["deletionTimestamp"] = world.now.isoformat()
    assert not world.run().pods

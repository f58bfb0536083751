import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.launch import HeadSettings, NodeSettings
from outlast_operator.identity import ROLE_LABEL
from outlast_operator.merging import merge
from tests.operator.jobs import container
from tests.operator.world import World, environment, settings


def pod_of(world, role):
    return world.prepare().pods[world.named(role)[0]]


def test_the_runtime_can_read_what_the_pods_are_given():
    world = World(output="s3://runs/$(HOME)/$$x", training={"steps": None, "tokens": "2M"}).run()
    head, worker = pod_of(world, "head"), pod_of(world, "worker")
    assert HeadSettings.from_environment(environment(head)).checkpoint_seen is None
    spec = world.job_given_to_head().spec
    assert (spec.output, spec.training.tokens) == ("s3://runs/$(HOME)/$$x", 2_000_000)
    assert "$$(HOME)" in json.dumps(head)

    node = NodeSettings.from_environment(environment(worker))
    service = world.others["Service"]
    assert (node.node, node.machine) == (worker["metadata"]["name"], worker["spec"]["nodeName"])
    assert node.job_name == world.resource["metadata"]["name"]
    assert node.supervisor == f"http://{service['metadata']['name']}.team.svc:8470"
    assert service["spec"]["selector"].items() <= head["metadata"]["labels"].items()
    assert not service["spec"]["selector"].items() <= worker["metadata"]["labels"].items()


def test_the_token_is_in_the_secret_alone_and_differs_between_jobs():
    world = World().train()
    token = world.others.pop("Secret")["stringData"]["token"]
    assert token not in json.dumps([world.pods, world.others, world.resource]) + repr(
        world.identity
    )
    assert token != World(uid="uid-2").identity.token


def test_only_the_operator_may_reach_the_control_port_from_outside():
    own, operator, metrics = World().settle().others["NetworkPolicy"]["spec"]["ingress"]
    assert own["from"][0]["podSelector"]["matchLabels"]["training.outlast.dev/job"] == "demo"
    assert "ports" not in own  # agents and ranks listen on any
    assert operator["from"][0]["podSelector"] == {"matchLabels": {"app": "operator"}}
    assert (operator["ports"], metrics) == ([{"port": 8470}], {"ports": [{"port": 8471}]})


def test_gpu_workers_take_a_node_each_and_cpu_workers_only_prefer_to():
    world = World(nodes={"gpusPerNode": 8})
    gpu, cpu = pod_of(world, "worker")["spec"], pod_of(World(), "worker")["spec"]
    assert gpu["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert gpu["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert next(iter(gpu["affinity"]["podAntiAffinity"])).startswith("required")
    assert next(iter(cpu["affinity"]["podAntiAffinity"])).startswith("preferred")
    assert "nvidia" not in json.dumps([cpu, pod_of(world, "head")])


def test_a_template_is_merged_over_the_charts_but_cannot_undo_what_the_operator_needs():
    own = container(
        env=[{"name": "B", "valueFrom": {"fieldRef": {}}}, {"name": "OUTLAST_NODE", "value": "x"}],
        resources={"limits": {"memory": "9Gi"}},
    )
    own["spec"] |= {
        "tolerations": [{"key": "spot"}],
        "restartPolicy": "Always",
        "automountServiceAccountToken": True,
    }
    own["metadata"] = {"labels": {"team": "a", ROLE_LABEL: "head"}}
    pods = {"worker": own, "credentialsSecret": "s3", "serviceAccountName": "trainer"}
    world = World(nodes={"gpusPerNode": 2}, pods=pods)
    defaults = container(env=[{"name": "A", "value": "1"}, {"name": "B", "value": "2"}])
    defaults["spec"]["containers"].append({"name": "sidecar", "image": "logs"})
    world.settings = settings(worker=defaults)

    pod = pod_of(world, "worker")
    spec, (main, sidecar) = pod["spec"], pod["spec"]["containers"]
    assert sidecar == {"name": "sidecar", "image": "logs"}
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "2", "memory": "9Gi"}
    assert environment(pod)["A"] == "1"
    assert {"name": "B", "valueFrom": {"fieldRef": {}}} in main["env"]
    assert main["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert spec["serviceAccountName"] == "trainer"
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert pod["metadata"]["labels"]["team"] == "a"
    assert environment(pod)["OUTLAST_NODE"] == pod["metadata"]["name"]
    assert (spec["restartPolicy"], spec["automountServiceAccountToken"]) == ("Never", False)


@pytest.mark.parametrize(
    ("preset", "chart", "own", "memory"),
    [
        ("tiny", {"requests": {"memory": "1Gi"}}, {}, "1Gi"),
        # 6,910,365,696 parameters, 36 bytes each, over 4 nodes.
        ("deepseek-llm-7b", {"requests": {"memory": "1Gi"}}, {}, "59313Mi"),
        ("deepseek-llm-7b", {"requests": {"memory": "1Ti"}}, {}, "1Ti"),
        ("deepseek-llm-7b", {"requests": {"memory": "1Gi"}}, {"requests": {"memory": 9}}, 9),
        ("deepseek-llm-7b", {"requests": {"memory": "1Gi"}}, {"limits": {"memory": "9Gi"}}, "1Gi"),
    ],
)
def test_a_worker_asks_for_room_for_its_snapshots_unless_the_job_says(preset, chart, own, memory):
    pods = {"worker": container(resources=own)}
    world = World(model={"preset": preset}, nodes={"count": 4}, pods=pods)
    world.settings = settings(worker=container(resources=chart))
    (main,) = pod_of(world, "worker")["spec"]["containers"]
    assert main["resources"]["requests"]["memory"] == memory


def test_a_list_without_identities_is_replaced():
    assert merge({"command": ["a", "b"]}, {"command": ["c"]}) == {"command": ["c"]}


@given(st.from_regex(r"[a-z0-9]([-a-z0-9]{0,29}[a-z0-9])?(\.[a-z0-9]{1,31})?", fullmatch=True))
def test_any_job_name_gives_valid_child_names(name):
    identity = World(name).identity
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", identity.service_name)
    for child in identity.pod_name("worker", 10**9), identity.secret_name:
        assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", child)


def mounted(source, **mount):
    template = container(volumeMounts=[{"name": "runs", "mountPath": "/runs/"} | mount])
    template["spec"]["volumes"] = [{"name": "runs"} | source]
    return template


CLAIM = {"persistentVolumeClaim": {"claimName": "shared"}}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"training": {"stesp": 1}}, "spec.training.stesp: unknown field; did you mean steps?"),
        ({"output": "runs/a"}, "spec.output: runs/a is a relative path"),
        ({"data": {"validation": [{"uri": "v"}]}}, "spec.data.validation[0].uri: v is a relative"),
        ({"model": {"tokenizer": "t.json"}}, "spec.model.tokenizer: t.json is a relative path"),
        ({"output": "memory://a"}, "would vanish"),
        ({"output": "file:///tmp/a"}, "would vanish"),
        ({"output": "/runs/a", "pods": {"head": mounted(CLAIM)}}, "in spec.pods.worker"),
        ({"output": "/runs/../a", "pods": {"head": mounted(CLAIM)}}, "in spec.pods.head"),
        ({"output": "/runs2", "pods": {"head": mounted(CLAIM)}}, "in spec.pods.head"),
        ({"output": "/runs", "pods": {"head": mounted({"emptyDir": {}})}}, "in spec.pods.head"),
        ({"output": "/runs", "pods": {"head": mounted(CLAIM, readOnly=True)}}, "in spec.pods.head"),
        ({"data": {"sources": [{"uri": "s3://" + "x" * 4000}] * 40}}, "the limit is 120,000"),
        (
            {"pods": {"head": {"spec": {"containers": [{"image": "x"}]}}}},
            "spec.pods.head.spec.containers[0]: needs a name; the one that trains is outlast",
        ),
        ({"pods": {"head": container(env={"A": "1"})}}, "containers[0].env: should be a list"),
    ],
)
def test_bad_input_fails_the_job_before_any_child_is_made(spec, message):
    world = World(**spec).settle()
    assert (world.status.phase, world.status.reason) == ("Failed", "InvalidInput")
    assert message in world.status.message
    assert not world.made
    assert not world.others


def test_a_local_output_on_a_shared_volume_is_taken():
    pods = {"head": mounted(CLAIM), "worker": mounted(CLAIM)}
    assert len(World(output="/runs/a", model={"tokenizer": "bytes"}, pods=pods).settle().made) == 2

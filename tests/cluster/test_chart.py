"""The chart's values, its roles, its own test, and its life from install to uninstall."""

import json
import shutil

import pytest
from kubernetes import client, config

from outlast_api.job import GROUP
from tests.cluster.chart import CHART, helm, operator_pod, settings, upgrade
from tests.cluster.kubectl import CommandError, Namespace, install_chart, run
from tests.operator.jobs import job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

HOME = Namespace("outlast")
OPERATOR = "system:serviceaccount:outlast:outlast-operator"
JOBS = [f"{kind}jobs.{GROUP}" for kind in ("pretrain", "sft", "dpo")]
READ = {"get", "list", "watch"}
WRITE = {"create", "update", "patch", "delete", "deletecollection"}
ON_NODES = {"nodes": {"list", "watch"}}
ON_JOBS = {
    **{jobs: READ | {"delete"} for jobs in JOBS},
    **{f"{jobs}/{part}": {"update"} for jobs in JOBS for part in ("status", "finalizers")},
    "pods": {"list", "watch", "create", "delete"},
    **{kind: {"create"} for kind in ("events", "secrets", "services")},
    "networkpolicies.networking.k8s.io": {"create"},
    "podgroups.scheduling.volcano.sh": {"create"},
    "podgroups.scheduling.x-k8s.io": {"create"},
}
WRONG_VALUES = {
    "watchedNamespace={a}": "'watchedNamespace' not allowed",
    "watchedNamespaces=a": "/watchedNamespaces",
    "watchedNamespaces={a,a}": "/watchedNamespaces",
    "watchedNamespaces={team-*}": "/watchedNamespaces/0",
    "topologyLabels={a b}": "/topologyLabels/0",
    "startTimeout=10": "/startTimeout",
    "startTimeout=0s": "/startTimeout",
    "image.registry=https://registry.example.com": "/image/registry",
    "image.registry=": "No image is published",
    "operator.resources.requests.memory=1GB": "/operator/resources/requests/memory",
    "operator.env[0].value=a": "missing property 'name'",
    "pods.credentialSecret=s3": "'credentialSecret' not allowed",
    "pods.gang=kueue": "/pods/gang",
    "pods.worker.metadata.labels.a=1": "/pods/worker/metadata/labels/a",
    "pods.worker.spec.containers[0].image=a": "missing property 'name'",
}


@pytest.fixture
def chart_restored(chart):
    yield
    install_chart("localhost/dev")


def rights(user, namespace):
    """What `kubectl auth can-i --list` shows, less what anyone may do."""
    with config.new_client_from_config() as connection:
        connection.set_default_header("Impersonate-User", user)
        review = {"spec": {"namespace": namespace}}
        answer = client.AuthorizationV1Api(connection).create_self_subject_rules_review(review)
    found = {}
    for rule in answer.status.resource_rules:
        for group, resource in ((g, r) for g in rule.api_groups for r in rule.resources):
            kind, slash, part = resource.partition("/")
            key = f"{kind}.{group}".rstrip(".") + slash + part
            for name in rule.resource_names or [""]:
                found.setdefault(f"{key} {name}".strip(), set()).update(rule.verbs)
    everyones = "selfsubject", "clustertrustbundles"
    return {key: verbs for key, verbs in found.items() if not key.startswith(everyones)}


def can(user, *question):
    try:
        return run("kubectl", "auth", "can-i", "--as", user, *question).strip() == "yes"
    except CommandError as error:
        if str(error).strip() != "no":
            raise
        return False


def wait_until_suspended(submitted):
    submitted.wait_for("Suspended", lambda status: status["phase"] == "Suspended", timeout=60)


def helm_test():
    try:
        return helm("test", "--logs")
    finally:
        HOME.kubectl("delete", "pod", "outlast-test", "--ignore-not-found")


@pytest.mark.parametrize("change", WRONG_VALUES)
def test_helm_refuses_a_wrong_value(chart, change):
    with pytest.raises(CommandError) as refusal:
        operator_pod("--set", change)
    assert WRONG_VALUES[change] in str(refusal.value)


def test_values_reach_the_operator_and_the_jobs_pods(chart, tmp_path):
    proxy = {"name": "NO_PROXY", "value": ".svc"}
    values = {
        "image": {"tag": 20270108, "pullSecrets": ["both"]},
        "operator": {
            "imagePullSecrets": [{"name": "own"}],
            "priorityClassName": "system-cluster-critical",
            "podLabels": {"team": "a", "app.kubernetes.io/name": "would break the selector"},
            "podAnnotations": {"note": "b"},
            "env": [proxy],
        },
        "topologyLabels": ["example.com/rack"],
        "pods": {"gang": None, "head": {"spec": {"imagePullSecrets": [{"name": "heads"}]}}},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    pod = operator_pod("-f", tmp_path / "values.json")
    given = settings(pod)

    assert pod["metadata"]["labels"].items() >= (given.labels | {"team": "a"}).items()
    scraped = {"prometheus.io/scrape": "true", "prometheus.io/port": "8471"}
    assert pod["metadata"]["annotations"] == scraped | {"note": "b"}
    assert pod["spec"]["shareProcessNamespace"]
    assert pod["spec"]["priorityClassName"] == "system-cluster-critical"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "both"}, {"name": "own"}]
    assert proxy in pod["spec"]["containers"][0]["env"]
    assert given.topology_labels == ["example.com/rack"]
    assert given.pods.image == "localhost/dev/outlast-train:20270108"
    assert given.pods.worker.spec["imagePullSecrets"] == [{"name": "both"}]
    assert given.pods.head.spec["imagePullSecrets"] == [{"name": "heads"}]
    pod["metadata"]["name"] = "operator"
    HOME.apply({"apiVersion": "v1", "kind": "Pod"} | pod, "--dry-run=server")


def test_the_operator_has_these_rights_and_no_others(chart):
    assert rights(OPERATOR, "default") == ON_NODES | ON_JOBS
    assert rights(OPERATOR, "outlast") == ON_NODES | ON_JOBS | {
        "secrets outlast-operator-key": {"get"}
    }


@pytest.mark.parametrize("role", ["view", "edit", "admin"])
def test_the_usual_roles_cover_jobs_but_not_their_status(namespace, role):
    namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", "--user=ann")
    where = "-n", namespace.name
    wait_until(lambda: can("ann", "list", JOBS[0], *where), "the role to apply")
    held, writes = rights("ann", namespace.name), role != "view"
    for jobs in JOBS:
        assert held[jobs] == READ | (WRITE if writes else set())
        assert held[f"{jobs}/scale"] == READ | ({"update", "patch"} if writes else set())
        assert held[f"{jobs}/status"] == READ
    assert can("ann", "patch", JOBS[0], "--subresource=scale", *where) == writes
    assert not can("ann", "patch", JOBS[0], "--subresource=status", *where)
    assert not can("ann", "list", JOBS[0], "-n", "default")


def test_helm_test_passes_and_leaves_no_job_or_right(chart):
    assert "sees to jobs in outlast" in helm_test()
    left = HOME.list("outlast,serviceaccounts,roles,rolebindings")
    assert "outlast-test" not in {each["metadata"]["name"] for each in left}


@pytest.mark.long
def test_helm_test_fails_without_an_operator(chart):
    HOME.kubectl("scale", "deploy/outlast-operator", "--replicas=0")
    try:
        wait_until(lambda: not HOME.list("pods"), "the operator to go", 60)
        with pytest.raises(CommandError):
            helm("test")
        log = HOME.kubectl("logs", "outlast-test")
        assert "does not answer its readiness probe" in log
        assert "has not seen the DPOJob in outlast" in log
    finally:
        HOME.kubectl("delete", "pod,outlast", "-l", "app.kubernetes.io/name=outlast-test")
        HOME.kubectl("scale", "deploy/outlast-operator", "--replicas=1")
        HOME.kubectl("rollout", "status", "deploy/outlast-operator")


def test_only_listed_namespaces_are_watched(chart_restored, namespace):
    second, other = (Namespace(f"{namespace.name}-{end}").create() for end in ("b", "c"))
    try:
        upgrade({"watchedNamespaces": [namespace.name, second.name]})
        assert rights(OPERATOR, namespace.name) == ON_NODES | ON_JOBS
        assert rights(OPERATOR, other.name) == ON_NODES
        assert can(OPERATOR, "create", "secrets", "-n", "outlast")  # for its key
        assert not can(OPERATOR, "list", "pods", "--all-namespaces")

        ignored = other.submit(job())
        unplaceable = {"spec": {"nodeSelector": {"no": "node"}}}
        seen = namespace.submit(job(pods={"head": unplaceable, "worker": unplaceable}))
        wait_until_suspended(second.submit(job(suspend=True)))
        seen.wait_for("its pods' news", lambda status: status["reason"] == "Unschedulable", 60)
        assert (ignored.status(), other.list("pods,services,secrets,events")) == ({}, [])
        assert f"sees to jobs in {namespace.name}, {second.name}" in helm_test()
        (operator,) = HOME.list("pods")
        assert operator["status"]["containerStatuses"][0]["restartCount"] == 0
    finally:
        for each in second, other:
            each.kubectl("delete", "outlast", "--all")
            each.kubectl("delete", "namespace", each.name, "--wait=false")


def test_an_upgrade_changes_the_definitions(chart, tmp_path):
    newer = shutil.copytree(CHART, tmp_path / "outlast")
    definition = newer / "definitions/sftjobs.yaml"
    definition.write_text(definition.read_text().replace("Nodes to ask for.", "Newer words."))
    try:
        helm("upgrade", newer, "--reuse-values")
        assert "Newer words." in HOME.kubectl("get", "crd", JOBS[1], "-o", "json")
    finally:
        install_chart("localhost/dev")
    assert "Newer words." not in HOME.kubectl("get", "crd", JOBS[1], "-o", "json")


def test_jobs_and_the_key_outlive_an_uninstall(namespace):
    def lasting():
        found = [*HOME.list("crds", "-l", "app.kubernetes.io/managed-by=Helm")]
        found += HOME.list("secrets", "--field-selector", "metadata.name=outlast-operator-key")
        return {each["metadata"]["uid"] for each in [*found, *namespace.list("outlast")]}

    wait_until_suspended(namespace.submit(job("before", suspend=True)))
    before = lasting()
    assert len(before) == 5
    try:
        helm("uninstall", "--wait")
        assert not HOME.list("deployments")
        assert rights(OPERATOR, namespace.name) == {}
        assert lasting() == before
        meanwhile = namespace.submit(job("meanwhile", suspend=True))
    finally:
        install_chart("localhost/dev")
    wait_until_suspended(meanwhile)
    assert lasting() > before

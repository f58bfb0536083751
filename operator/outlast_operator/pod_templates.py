"""The head's and the workers' pods: built-in defaults, the chart's, the job's, and fixed parts."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from kubernetes.utils import parse_quantity

from outlast_api import launch
from outlast_api.job import Job, NodesSpec
from outlast_api.pod_spec import CONTAINER, PodsSpec
from outlast_api.status import JobStatus, Ledger
from outlast_operator import gangs
from outlast_operator.identity import AVOIDS_ANNOTATION, REVISION_LABEL, Identity, Json, Role
from outlast_operator.merging import merge
from outlast_operator.nodes import GPU

TOKEN_KEY = "token"
OPERATOR_FIELDS = {"suspend", "active_deadline_seconds", "ttl_seconds_after_finished", "retry"}
"""Fields of the spec that no pod is told of, so that a change of one restarts none."""
# Two steps of the 67B and an upload. The head commits that upload, so it has longer.
GRACE_SECONDS = {"worker": 600, "head": 660}
# Two snapshots of a node's share and one of its partner's, each of weights and two moments in fp32.
LEAST_SNAPSHOT_BYTES_PER_PARAMETER = 3 * 12

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class PodFactory:
    identity: Identity
    job: Job
    ledger: Ledger
    status: JobStatus

    def pod(self, role: Role, number: int, in_gang: bool = False) -> Json:
        scheduler = gangs.scheduler(self.job, self.ledger)
        own = _head() if role == "head" else _worker(self.job.spec.nodes, self.identity)
        pod = merge(
            _defaults(role),
            own,
            gangs.default_scheduler_name(scheduler) if in_gang else {},
            *_layers(self.ledger.defaults, role),
            *_layers(self.job.spec.pods, role),
            self._fixed(role, number),
            gangs.marks(scheduler, self.ledger, role, in_gang),
        )
        if role == "head":
            return pod
        machines = tuple(each.machine for each in self.status.quarantined)
        # Kueue lets no pod into a gang that asks for more than those it was admitted with.
        gang = self.ledger.gang if in_gang and scheduler == "kueue" else None
        room = self._room_for_snapshots(pod, gang.count if gang else self.job.spec.nodes.count)
        return merge(pod, room, _keeping_off(pod, machines))

    def pod_groups(self) -> list[Json]:
        scheduler, gang = gangs.scheduler(self.job, self.ledger), self.ledger.gang
        if not (gang and scheduler) or scheduler == "kueue":
            return []
        return [gangs.pod_group(scheduler, gang, self.identity, self.pod("worker", 0, True))]

    def _room_for_snapshots(self, pod: Json, nodes: int) -> Json:
        """Raises the chart's request to what the snapshots will surely take."""
        spec = self.job.spec
        own = main_container(merge({"spec": _container()}, spec.pods.worker.model_dump()))
        if _memory(own, "requests") or _memory(main_container(pod), "limits"):
            return {}
        parameters = spec.model.architecture().parameters if spec.model.is_new else None
        share = (parameters or self.status.parameters or 0) / nodes
        mebibytes = math.ceil(LEAST_SNAPSHOT_BYTES_PER_PARAMETER * share / 2**20)
        with contextlib.suppress(ValueError):  # Kubernetes will refuse such a quantity by name
            if parse_quantity(_memory(main_container(pod), "requests") or 0) < mebibytes * 2**20:
                return {"spec": _container(resources={"requests": {"memory": f"{mebibytes}Mi"}})}
        return {}

    def _fixed(self, role: Role, number: int) -> Json:
        """What the operator relies on, and so no template can change."""
        identity = self.identity
        name = identity.pod_name(role, number)
        sources = {
            "token": {"secretKeyRef": {"name": identity.secret_name, "key": TOKEN_KEY}},
            "address": {"fieldRef": {"fieldPath": "status.podIP"}},
        }
        if role == "head":
            # Without defaults: an image that is older than the operator would refuse new fields.
            unsent = {"spec": {"pods", *OPERATOR_FIELDS}}
            job = self.job.model_dump_json(exclude_defaults=True, exclude=unsent)
            settings = {"job": job, "namespace": identity.namespace}
            if self.status.checkpoint_step is not None:
                settings["checkpoint_seen"] = str(self.status.checkpoint_step)
            if self.ledger.edited_at_step:
                settings["edited_at_step"] = str(self.ledger.edited_at_step)
            if self.ledger.active_since:
                settings["nodes_since"] = str(self.ledger.active_since.timestamp())
            if self.status.parent_output:
                settings["parent_output"] = self.status.parent_output
        else:
            host = f"{identity.service_name}.{identity.namespace}.svc"
            settings = {"node": name, "supervisor": f"http://{host}:{launch.CONTROL_PORT}"}
            sources["machine"] = {"fieldRef": {"fieldPath": "spec.nodeName"}}
        settings["job_name"] = self.job.metadata.name
        env = [
            *(_setting_from(setting, source) for setting, source in sources.items()),
            # Kubernetes would expand $(NAME) in a value, and reads $$ as $.
            *(
                {"name": launch.variable(setting), "value": value.replace("$", "$$")}
                for setting, value in settings.items()
            ),
        ]
        labels = identity.labels(role) | {REVISION_LABEL: self.ledger.revision}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": identity.child_metadata(name) | {"labels": labels},
            "spec": {"restartPolicy": "Never", "automountServiceAccountToken": False}
            | _container(env=env),
        }


def main_container(pod: Json) -> Json:
    containers: list[Json] = pod["spec"]["containers"]
    return next(each for each in containers if each["name"] == CONTAINER)


def _at(tree: Any, *keys: str) -> Any:
    """None where a template has nothing, or something that Kubernetes will refuse."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _memory(container: Json, bound: str) -> Any:
    return _at(container, "resources", bound, "memory")


def _keeping_off(pod: Json, machines: tuple[str, ...]) -> Json:
    marked = {"metadata": {"annotations": {AVOIDS_ANNOTATION: " ".join(machines)}}}
    if not machines:
        return marked
    # A requirement on a field takes one value. Terms are alternatives, so each gets them all.
    rules = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in machines]
    terms = _at(pod, "spec", "affinity", "nodeAffinity", _REQUIRED, "nodeSelectorTerms") or [{}]
    narrowed = [merge(term, {"matchFields": rules}) for term in terms]
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": narrowed}}}
    return marked | {"spec": {"affinity": affinity}}


def _container(**fields: object) -> Json:
    return {"containers": [{"name": CONTAINER, **fields}]}


def _setting_from(setting: str, source: Json) -> Json:
    return {"name": launch.variable(setting), "valueFrom": source}


def _layers(pods: PodsSpec, role: Role) -> list[Json]:
    """The short fields, then the template."""
    specs = []
    if pods.image:
        specs.append(_container(image=pods.image))
    if pods.credentials_secret:
        specs.append(_container(envFrom=[{"secretRef": {"name": pods.credentials_secret}}]))
    if pods.service_account_name:
        specs.append({"serviceAccountName": pods.service_account_name})
    template = pods.head if role == "head" else pods.worker
    return [*({"spec": spec} for spec in specs), template.model_dump()]


def _defaults(role: Role) -> Json:
    module = launch.SUPERVISOR_MODULE if role == "head" else launch.AGENT_MODULE
    container = _container(
        command=["python", "-m", module],
        # torch asks for the user's name, and the image need not know the pod's user.
        env=[{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "outlast"}],
        volumeMounts=[
            {"name": "outlast-shm", "mountPath": "/dev/shm"},
            {"name": "outlast-tmp", "mountPath": "/tmp"},
        ],
        securityContext={
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    spec = {
        # The sandbox's own process is then PID 1, and reaps Ray's orphans in any image.
        "shareProcessNamespace": True,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": GRACE_SECONDS[role],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [
            {"name": "outlast-shm", "emptyDir": {"medium": "Memory"}},
            {"name": "outlast-tmp", "emptyDir": {}},
        ],
    }
    annotations = {
        "kubectl.kubernetes.io/default-container": CONTAINER,
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    return {"metadata": {"annotations": annotations}, "spec": spec | container}


def _head() -> Json:
    probe = {
        "httpGet": {"path": "/healthz", "port": launch.METRICS_PORT},
        "timeoutSeconds": 10,
        # A head that hangs cannot save.
        "terminationGracePeriodSeconds": 10,
    }
    container = _container(
        ports=[
            {"name": "control", "containerPort": launch.CONTROL_PORT},
            {"name": "metrics", "containerPort": launch.METRICS_PORT},
        ],
        startupProbe=probe | {"periodSeconds": 2, "failureThreshold": 300},
        livenessProbe=probe | {"periodSeconds": 10, "failureThreshold": 3},
    )
    annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": str(launch.METRICS_PORT)}
    return {"metadata": {"annotations": annotations}, "spec": container}


def _worker(nodes: NodesSpec, identity: Identity) -> Json:
    apart = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": identity.labels("worker")},
    }
    if not nodes.gpus_per_node:
        # Only preferred, so that a job of three CPU nodes runs on a cluster of one.
        rule = {"weight": 100, "podAffinityTerm": apart}
        affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [rule]}}
        return {"spec": {"affinity": affinity}}
    gpus = {GPU: str(nodes.gpus_per_node)}
    spec = {
        "affinity": {"podAntiAffinity": {_REQUIRED: [apart]}},
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
    }
    return {"spec": spec | _container(resources={"requests": gpus, "limits": gpus})}

"""A model of the API server and the kubelets, just enough to drive `reconcile`."""

import copy
import json
from datetime import UTC, datetime, timedelta

from outlast_api.report import Quarantine, Report
from outlast_api.validation import parse_job
from outlast_operator.identity import ROLE_LABEL, Identity
from outlast_operator.nodes import UNREACHABLE, Node
from outlast_operator.observation import Observation, Pod
from outlast_operator.reconcile import cluster_view, reconcile, stored_status
from outlast_operator.settings import OperatorSettings
from tests.operator.jobs import job


def settings(**pods):
    return OperatorSettings.model_validate(
        {
            "namespace": "outlast",
            "labels": {"app": "operator"},
            "pods": {"image": "registry/outlast-train:1"} | pods,
            "startTimeout": "10m",
        }
    )


class World:
    def __init__(self, name="demo", uid="uid-1", **spec):
        self.resource = job(name, **spec)
        self.resource["metadata"] |= {"namespace": "team", "uid": uid, "generation": 1}
        self.resource["metadata"]["creationTimestamp"] = "2030-01-01T00:00:00Z"
        self.identity = Identity.of(self.resource, b"key")
        self.settings = settings()
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.pods, self.others, self.events = {}, {}, []
        self.made, self.unreachable = [], set()
        self.nodes, self.ancestors = {}, {}
        self.report = self.refusal = self.silence = self.written = self.claim = None
        self.rivals = []

    @property
    def status(self):
        return stored_status(self.resource)

    def condition(self, name):
        return next(each for each in self.status.conditions if each.type == name)

    def named(self, role):
        return [
            name for name, pod in self.pods.items() if pod["metadata"]["labels"][ROLE_LABEL] == role
        ]

    def observed_pods(self):
        return [Pod.of(pod, self.nodes, self.now) for pod in self.pods.values()]

    def decide(self):
        pods = self.observed_pods()
        reached = [pod for pod in pods if pod.address and pod.name not in self.unreachable]
        answers = any(pod.role == "head" for pod in reached)
        report = self.report if answers else None
        if report:
            connected = [name for name in report.connected if name not in self.unreachable]
            report = report.model_copy(update={"connected": connected})
        rest = self.nodes, self.now, report, self.silence, self.refusal, self.ancestors
        seen = Observation(self.identity, self.resource, pods, *rest, self.rivals, self.written)
        return reconcile(seen, self.settings)

    def step(self, writes=None):
        """One pass of the operator, which dies after `writes` writes. Returns how many it had."""
        decision = self.decide()
        self.claim = decision.claim
        planned = [(self._record, event) for event in decision.events]
        if decision.status != self.status:
            planned.append((self._store, decision.status))
        planned += [(self._delete, pod) for pod in decision.delete]
        planned += [(self._create, body) for body in decision.create]
        for write, argument in planned[:writes]:
            write(argument)
        return len(planned)

    def settle(self):
        assert any(self.step() == 0 for _ in range(6)), "the operator keeps writing"
        return self

    def run(self):
        """Lets every kubelet do its part, until nothing more happens."""
        for _ in range(4):
            self.settle()
            for name, pod in list(self.pods.items()):
                if "deletionTimestamp" in pod["metadata"]:
                    del self.pods[name]
                elif "status" not in pod:
                    self.start(name)
        return self.settle()

    def prepare(self):
        """Up to when the job makes its workers, which on GPUs is after the data."""
        if self.resource["spec"]["nodes"].get("gpusPerNode") and not self.status.ledger.prepared:
            self.run().say("Pending", "WaitingForNodes")
            self.settle().report = None
        return self.settle()

    def train(self, **report):
        self.prepare().run()
        workers = self.named("worker")
        nodes = workers[: self.resource["spec"]["nodes"]["count"]]
        self.say("Running", "Training", **{"nodes": nodes, "step": 10} | report)
        return self.settle()

    def say(self, phase, reason, session="one", **fields):
        fields.setdefault("connected", [pod.name for pod in self.observed_pods() if pod.address])
        self.report = Report(session=session, phase=phase, reason=reason, **fields)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def scale(self, count, **others):
        self.resource["spec"]["nodes"] |= {"count": count, **others}
        self.resource["metadata"]["generation"] += 1

    def edit(self, **spec):
        self.resource["spec"] |= spec
        self.resource["metadata"]["generation"] += 1
        return self

    def refuse_a_node(self, name):
        unscheduled = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        said = {"message": "0/4 nodes are available", "lastTransitionTime": self.now.isoformat()}
        self.pods[name].setdefault("status", {"conditions": [unscheduled | said]})

    def start(self, name):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": self.now.isoformat()}
        self.set_container(name, {"running": {}}, [ready])

    def end(self, name, code=1, conditions=(), **details):
        self.set_container(name, {"terminated": {"exitCode": code} | details}, conditions)

    def set_container(self, name, state, conditions=()):
        pod = self.pods[name]
        pod["spec"].pop("schedulingGates", None)
        pod["spec"].setdefault("nodeName", f"node-of-{name}")
        image = pod["spec"]["containers"][0]["image"]
        pod["status"] = {
            "phase": "Running",
            "podIP": "10.0.0.1",
            "conditions": list(conditions),
            "containerStatuses": [{"name": "outlast", "image": image, "state": state}],
        }

    def lose_node_of(self, name):
        self.set_node(f"node-of-{name}", ready="Unknown")
        self.unreachable.add(name)

    def taint_node_of(self, name, key="aws-node-termination-handler/spot-itn", effect="NoSchedule"):
        self.set_node(f"node-of-{name}", taints=[{"key": key, "value": "1", "effect": effect}])

    def set_node(self, name, ready="True", gpus=0, labels=(), **spec):
        if ready == "Unknown":
            spec.setdefault("taints", [{"key": UNREACHABLE, "effect": "NoSchedule"}])
        status = {
            "conditions": [{"type": "Ready", "status": ready}],
            "allocatable": {"nvidia.com/gpu": str(gpus)},
        }
        node = {"metadata": {"labels": dict(labels)}, "spec": spec, "status": status}
        self.nodes[name] = Node.of(node, ["zone", "rack"])

    def quarantine_of(self, name, seconds=3600):
        until = int(self.now.timestamp()) + seconds
        return Quarantine(machine=f"node-of-{name}", why="it hung 3 times", until=until)

    def view(self):
        return cluster_view(self.resource, self.observed_pods())

    def reasons(self):
        return [event["reason"] for event in self.events]

    def deleted(self):
        return [pod.name for pod in self.observed_pods() if pod.deleted]

    def evict(self, name):
        self.pods[name]["metadata"]["deletionTimestamp"] = self.now.isoformat()

    def job_given_to_head(self):
        (head,) = self.named("head")
        return parse_job(json.loads(environment(self.pods[head])["OUTLAST_JOB"]))

    def _record(self, event):
        if all(each["metadata"] != event["metadata"] for each in self.events):
            self.events.append(event)

    def _store(self, status):
        self.resource["status"] = json.loads(status.model_dump_json(exclude_none=True))

    def _delete(self, pod):
        if pod.grace_seconds == 0 or "nodeName" not in self.pods[pod.name]["spec"]:
            del self.pods[pod.name]
        else:
            self.evict(pod.name)

    def _create(self, body):
        body, name = copy.deepcopy(body), body["metadata"]["name"]
        if body["kind"] != "Pod":
            self.others[body["kind"]] = body
            return
        assert name not in self.made, f"{name} was used before"
        self.made.append(name)
        body["metadata"]["creationTimestamp"] = self.now.isoformat()
        self.pods[name] = body
        if "kueue.x-k8s.io/managed" in body["metadata"]["labels"]:
            body["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]


def forbidden_nodes(pod):
    """The Nodes that each term of its required affinity rules out by name."""
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return [
        {rule["values"][0] for rule in term["matchFields"] if rule["operator"] == "NotIn"}
        for term in required.get("nodeSelectorTerms", [])
    ]


def environment(pod):
    """The variables as the container sees them. A Secret's value is the name of its key."""

    def value(variable):
        if "value" in variable:
            return variable["value"].replace("$$", "$")
        if secret := variable["valueFrom"].get("secretKeyRef"):
            return secret["key"]
        part, _, name = variable["valueFrom"]["fieldRef"].get("fieldPath", "").partition(".")
        return pod.get(part, {}).get(name)

    return {each["name"]: value(each) for each in pod["spec"]["containers"][0]["env"]}

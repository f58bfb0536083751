"""The test cluster, driven as a user would: through kubectl and helm."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.waiting import wait_until

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
HUB = "10.200.0.1"
# Tests never kill this node, and keep the operator and the heads on it.
SAFE_NODE = {"kubernetes.io/hostname": "node1"}


class CommandError(Exception):
    pass


def run(*command, stdin=None, timeout=300):
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        raise CommandError(done.stderr or done.stdout)
    return done.stdout


def cluster(*arguments):
    return run(HERE / "cluster.sh", *arguments, timeout=900)


def node_number(pod):
    return int(pod["spec"]["nodeName"].removeprefix("node"))


def signal_pod(pod, name):
    """Sends the signal to every process of its container, as Kubernetes never would."""
    container_id = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    kill = "ctr", "-n", "k8s.io", "tasks", "kill", "--all", "-s", name, container_id
    cluster("node-exec", node_number(pod), *kill)


def install_chart(registry):
    # No pod may look for a cloud's metadata service, or report to anyone.
    quiet = {"AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_ENABLED": "0"}
    container = {
        "name": "outlast",
        "env": [{"name": name, "value": value} for name, value in quiet.items()],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    }
    values = {
        "image": {"registry": registry},
        "startTimeout": "8s",
        "operator": {"nodeSelector": SAFE_NODE},
        "pods": {
            "head": {"spec": {"containers": [container], "nodeSelector": SAFE_NODE}},
            "worker": {"spec": {"containers": [container]}},
        },
    }
    chart = ROOT / "helm/outlast"
    command = "helm", "upgrade", "--install", "outlast", chart, "-n", "outlast", "--wait", "-f", "-"
    run(*command, stdin=json.dumps(values))


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "-n", self.name, *arguments, stdin=stdin)

    def create(self):
        """Kubernetes refuses any pod here that is not `restricted`."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        wait_until(lambda: self.list("serviceaccounts"), "the default service account")
        return self

    def apply(self, resource, *options):
        return self.kubectl("apply", "-f", "-", *options, stdin=json.dumps(resource))

    def list(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *options))["items"]

    def submit(self, resource):
        self.apply(resource)
        return Job(self, resource["metadata"]["name"], resource["kind"])

    def describe(self):
        """All that explains a failed test."""
        parts = [self.kubectl("get", "outlast,pods", "-o", "wide"), self.kubectl("events")]
        for pod in self.list("pods", "--field-selector", "status.phase!=Pending")[:5]:
            name = pod["metadata"]["name"]
            try:
                parts += [name, self.kubectl("logs", name, "--tail=60", "--request-timeout=5s")]
            except CommandError as error:
                parts.append(str(error))
        operator = run("kubectl", "-n", "outlast", "logs", "deploy/outlast-operator", "--tail=40")
        return "\n".join([*parts, operator])


@dataclass(frozen=True)
class Job:
    namespace: Namespace
    name: str
    kind: str = "PretrainJob"

    def kubectl(self, verb, *options):
        return self.namespace.kubectl(verb, f"{self.kind}/{self.name}", *options)

    def status(self):
        return json.loads(self.kubectl("get", "-o", "json")).get("status", {})

    def wait_for(self, what, condition, timeout=180):
        """The first status that meets the condition. An ending that does not is a failure."""

        def check():
            status = self.status()
            if status and condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"before {what}: {status}"
            time.sleep(0.7)  # each look costs the cores that the job needs
            return None

        return wait_until(check, what, timeout)

    def wait_to_fail(self):
        return self.wait_for("it fails", lambda status: status["phase"] == "Failed")

    def pods(self, role=None):
        labels = f"training.outlast.dev/job={self.name}"
        labels += f",training.outlast.dev/role={role}" if role else ""
        return self.namespace.list("pods", "-l", labels)

    def edit(self, **spec):
        self.kubectl("patch", "--type=merge", "-p", json.dumps({"spec": spec}))

    def skip_preparation(self):
        """For a job on GPUs whose head does not run."""
        self.wait_for("its head", lambda status: status["ledger"]["nextPod"])
        patch = json.dumps({"status": {"ledger": {"prepared": True}}})
        self.kubectl("patch", "--subresource=status", "--type=merge", "-p", patch)

    def pod_names(self, role=None):
        return {pod["metadata"]["name"] for pod in self.pods(role)}

    def worker_on(self, node):
        (pod,) = (pod for pod in self.pods("worker") if pod["spec"].get("nodeName") == node)
        return pod

    def reasons(self):
        return {event["reason"] for event in self.events()}

    def wait_until_pods_are_gone(self):
        wait_until(lambda: not self.pods(), "the pods to go", 90)

    def events(self):
        return self.namespace.list("events", "--field-selector", f"involvedObject.name={self.name}")

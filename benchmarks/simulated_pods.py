"""Stands in for the scheduler, the kubelets and the heads of more pods than one machine can run."""

import base64
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kubernetes
from kubernetes.dynamic import DynamicClient

from outlast_api.launch import CONTROL_PORT
from outlast_api.report import Report
from outlast_operator.identity import JOB_LABEL, ROLE_LABEL
from tests.cluster.kubectl import HUB
from tests.waiting import wait_until

SHARED_NODE = "simulated"
MERGE = "application/merge-patch+json"


class SimulatedPods:
    """All pods share one Node, but for one worker each of `lone_pods` jobs, which can be lost."""

    def __init__(self, namespace, lone_pods):
        self._api = DynamicClient(kubernetes.config.new_client_from_config())
        self._namespace, self._home = namespace, f"/api/v1/namespaces/{namespace}"
        self._lone_nodes = [f"simulated-{number}" for number in range(lone_pods)]
        self._alive, self._lone_pods = {SHARED_NODE, *self._lone_nodes}, []
        self._made, self._workers, self._jobs = [], defaultdict(list), {}
        self._done, self._lock = threading.Event(), threading.Lock()
        self._heads = ThreadingHTTPServer((HUB, CONTROL_PORT), _Head, bind_and_activate=False)
        self._heads.request_queue_size, self._heads.report = 1024, self._report

    def __enter__(self):
        for name in self._alive:
            self._send("post", "/api/v1/nodes", {"metadata": {"name": name}})
        self._heads.server_bind()
        self._heads.server_activate()
        for duty in self._heads.serve_forever, self._keep_nodes_alive, self._watch_pods:
            threading.Thread(target=duty, daemon=True).start()
        return self

    def __exit__(self, *_):
        jobs = f"/apis/training.outlast.dev/v1alpha1/namespaces/{self._namespace}/pretrainjobs"
        self._send("delete", jobs)
        self._send("delete", f"{self._home}/pods", grace_period_seconds=0)
        with self._lock:
            self._done.set()
        self._heads.shutdown()
        self._heads.server_close()
        for name in SHARED_NODE, *self._lone_nodes:
            self._send("delete", f"/api/v1/nodes/{name}")

    def create_job(self, job):
        self._send(
            "post", f"/apis/{job['apiVersion']}/namespaces/{self._namespace}/pretrainjobs", job
        )

    def time_of_pod(self, count):
        """When the watch showed that so many pods had been made."""
        wait_until(lambda: len(self._made) >= count, f"{count} pods", 600)
        return self._made[count - 1]

    def start_pods(self):
        for secret in self._send("get", f"{self._home}/secrets")["items"]:
            token = base64.b64decode(secret["data"]["token"]).decode()
            self._jobs[f"Bearer {token}"] = secret["metadata"]["labels"][JOB_LABEL]
        pods = [pod["metadata"] for pod in self._send("get", f"{self._home}/pods")["items"]]
        for pod in pods:
            if pod["labels"][ROLE_LABEL] == "worker":
                self._workers[pod["labels"][JOB_LABEL]].append(pod["name"])
        self._lone_pods = [names[0] for names in self._workers.values()][: len(self._lone_nodes)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._start, (pod["name"] for pod in pods)))

    def lose_node(self, number):
        """As Kubernetes marks it, by which time the head has long stopped hearing its pod."""
        pod, node = self._lone_pods[number], self._lone_nodes[number]
        next(names for names in self._workers.values() if pod in names).remove(pod)
        with self._lock:
            self._alive.remove(node)
            self._set_ready(node, "Unknown")

    def _start(self, name):
        node = dict(zip(self._lone_pods, self._lone_nodes, strict=True)).get(name, SHARED_NODE)
        binding = {"metadata": {"name": name}, "target": {"name": node}}
        self._send("post", f"{self._home}/pods/{name}/binding", binding)
        container = {"name": "outlast", "image": "none", "ready": True, "state": {"running": {}}}
        status = {
            "phase": "Running",
            "podIP": HUB,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [container],
        }
        self._send("patch", f"{self._home}/pods/{name}/status", {"status": status})

    def _report(self, authorization):
        nodes = self._workers[self._jobs[authorization]]
        heard = {"nodes": nodes, "connected": nodes}
        return Report(session="one", phase="Running", reason="Training", step=1, **heard)

    def _keep_nodes_alive(self):
        while not self._done.wait(2):
            for name in list(self._alive):
                with self._lock:
                    if name in self._alive and not self._done.is_set():
                        self._set_ready(name, "True")

    def _set_ready(self, node, ready):
        now = datetime.now(UTC).isoformat(timespec="seconds")
        conditions = [{"type": "Ready", "status": ready, "lastHeartbeatTime": now}]
        self._send("patch", f"/api/v1/nodes/{node}/status", {"status": {"conditions": conditions}})

    def _watch_pods(self):
        for line in self._api.request("get", f"{self._home}/pods", watch=True, serialize=False):
            if line.startswith(b'{"type":"ADDED"'):
                self._made.append(time.monotonic())

    def _send(self, method, path, body=None, **options):
        options |= {"content_type": MERGE} if method == "patch" else {}
        return json.loads(self._api.request(method, path, body, serialize=False, **options).data)


class _Head(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = self.server.report(self.headers["Authorization"]).model_dump_json().encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

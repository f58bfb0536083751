"""An API server on loopback whose jobs write a real output, a few steps at each look."""

import json
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlparse

from outlast_api.validation import parse_job
from outlast_core.attempt import StepResult
from outlast_core.output.link import MEASURE_LINK, LinkSpeed, write_link_speed
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest, RankFile
from outlast_core.output.writer import RunWriter
from outlast_core.planning.devices import cpu_device
from outlast_core.planning.layout import Layout
from outlast_operator.identity import JOB_LABEL, ROLE_LABEL
from outlast_runtime.preparation import prepare_output
from tests.cli.scripted_api import ScriptedApi

CREATED = "2026-01-01T00:00:00Z"
LAYOUT = Layout(dp=3, tp=1, stage_layers=(4,), micro_batch_size=1)


class FakeJob:
    def __init__(self, resource, cluster):
        self.resource, self._cluster = resource, cluster
        self.name, self.spec = resource["metadata"]["name"], parse_job(resource).spec
        self.pods = [f"{self.name}-head-0", *(f"{self.name}-worker-{n}" for n in (1, 2, 3))]
        self.step, self.attempt, self.deleted = 0, 1, False
        self.looks_since_deletion = 0
        self._writer = RunWriter(prepare_output(self.spec, lambda _: None), keep=1)
        if MEASURE_LINK in json.dumps(resource):
            first = cluster.first_node or self.pods[2]
            speed = LinkSpeed(bytes_per_second=3e8, device=cpu_device(2**32), first_node=first)
            write_link_speed(self.spec.output, speed)

    def look(self):
        for _ in range(7):
            self.step += 1
            error = self._cluster.error_after_resume * (self.attempt > 1)
            result = StepResult(
                step=self.step,
                loss=5 / self.step + error,
                grad_norm=1.0,
                learning_rate=1e-4,
                step_tokens=10,
                total_tokens=10 * self.step,
                time=0.2 * self.step + 30 * self.attempt,
                sample_digest=self.step,
            )
            self._writer.history.add(result, self.attempt, 3, LAYOUT)
        return self.stored()

    def stored(self):
        status = {"phase": "Running", "reason": "Training", "transport": "gloo"}
        status |= {"step": self.step, "attempt": self.attempt, "observedGeneration": 1}
        metadata = {"namespace": "team", "uid": self.name, "generation": 1}
        metadata |= self.resource["metadata"] | {"creationTimestamp": CREATED}
        return self.resource | {"metadata": metadata, "status": status | self._cluster.status}

    def stop(self):
        """As real pods do, it writes after its deletion."""
        files = [RankFile(size=10**7, checksum="")]
        manifest = Manifest(step=self.step, total_tokens=0, layout=LAYOUT, tensors={}, files=files)
        self._writer.commit(CheckpointId(1, self.attempt, self.step), manifest, upload_seconds=0.5)
        self.pods = []


class FakeCluster(ScriptedApi):
    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = _Handler
        self.jobs, self.deletions, self.status = {}, [], {}
        self.error_after_resume, self.first_node, self.refuses = 0.0, None, None
        self.watched = threading.Event()

    def answer(self, method, path, query, body):
        name = path.rpartition("/")[2]
        if self.refuses and self.refuses(method, path):
            return 403, [{"message": "not yours"}]
        if method == "PATCH":
            self.jobs[name] = FakeJob(json.loads(body), self)
            return 200, [self.jobs[name].stored()]
        if method == "DELETE":
            return self._delete(name)
        if name == "pods":
            return 200, [{"items": self._pods(query.get("labelSelector", [""])[0])}]
        job = self.jobs.get(query["fieldSelector"][0].removeprefix("metadata.name="))
        if "watch" in query:
            self.watched.set()
            return 200, [{"type": "MODIFIED", "object": job.look()} for _ in range(4)]
        items = [job.look()] if job and not job.deleted else []
        return 200, [{"metadata": {"resourceVersion": "1"}, "items": items}]

    def _delete(self, name):
        if name in self.jobs and self.jobs[name].deleted:
            return 404, [{"message": "not found", "details": {"name": name}}]
        self.deletions.append(name)
        for job in self.jobs.values():
            job.deleted |= name == job.name
            job.attempt += name in job.pods
        return 200, [{}]

    def _pods(self, selector):
        for job in self.jobs.values():
            if selector.endswith(f"{JOB_LABEL}={job.name}"):
                job.looks_since_deletion += job.deleted
                if job.looks_since_deletion == 2:
                    job.stop()
                metadata = {"labels": {ROLE_LABEL: "worker"}, "creationTimestamp": CREATED}
                return [{"metadata": metadata | {"name": name}, "spec": {}} for name in job.pods]
        return []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlparse(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, lines = self.server.answer(self.command, url.path, parse_qs(url.query), body)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())

    do_PATCH = do_DELETE = do_GET

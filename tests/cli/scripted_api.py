"""An API server on loopback that gives set answers, for what a real one cannot be made to do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from outlast_operator.identity import ROLE_LABEL
from tests.operator.jobs import job

BREAK = "the connection breaks"


def stored(phase, generation=1, observed=1, kind="PretrainJob", uid="one", **status):
    metadata = {
        "name": "demo",
        "namespace": "team",
        "uid": uid,
        "generation": generation,
        "creationTimestamp": "2026-01-01T00:00:00Z",
    }
    status |= {"phase": phase, "observedGeneration": observed, "ledger": {"lost": "a new shape"}}
    return job(kind=kind) | {"metadata": metadata, "status": status}


def listing(*items):
    return 200, [{"metadata": {"resourceVersion": "1"}, "items": items}]


def events(*resources, kind="MODIFIED"):
    return 200, [{"type": kind, "object": resource} for resource in resources]


def pods(*names):
    metadata = {"labels": {ROLE_LABEL: "worker"}, "creationTimestamp": "2026-01-01T00:00:00Z"}
    return listing(*({"metadata": metadata | {"name": name}, "spec": {}} for name in names))


def refusal(status, message="no"):
    return status, [{"kind": "Status", "message": message}]


class ScriptedApi(HTTPServer):
    """The last answer is given again and again."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.paths = [], []
        self.kubeconfig = folder / "kubeconfig"
        cluster = {"server": f"http://127.0.0.1:{self.server_port}"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "team"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = self.server.answers
        self.server.paths.append(self.path)
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if answer != BREAK:
            self.send_response_only(answer[0])
            self.end_headers()
            for line in answer[1]:
                self.wfile.write(
                    line if isinstance(line, bytes) else f"{json.dumps(line)}\n".encode()
                )

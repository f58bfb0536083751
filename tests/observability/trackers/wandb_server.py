"""As much of a W&B server as the wandb library needs, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusal = None
        """A status with which to answer everything."""
        self.answering = threading.Event()
        self.answering.set()
        self.requests, self.upserts, self.rows, self.exit_codes = [], [], [], []
        self.summary, self.preempted = "{}", 0

    def handle_error(self, request, client_address):
        """Clients get killed."""

    def curve(self, tag, axis="step"):
        return [(row[axis], row[tag]) for row in self.rows if tag in row]

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            self.upserts.append(variables)
            project = {"name": "llm", "entity": {"name": "lab"}}
            bucket = {"id": "1", "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query and self.upserts:
            bucket = {
                "id": "1",
                "name": variables["name"],
                "summaryMetrics": self.summary,
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"id": "1", "name": "llm", "bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "lab", "username": "someone"}}
        return {}

    def stream(self, body):
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            start, lines = history["offset"], history["content"]
            self.rows[start : start + len(lines)] = map(json.loads, lines)
        if summary := files.get("wandb-summary.json"):
            self.summary = summary["content"][-1]
        self.preempted += bool(body.get("preempting"))
        if body.get("complete"):
            self.exit_codes.append(body.get("exitcode", 0))
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        server.requests.append((self.path, text))
        server.answering.wait()
        login = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
        status = server.refusal or (200 if self.headers["Authorization"] == login else 401)
        status = 200 if self.path.startswith("/upload/") else status
        answer = {}
        if status == 200 and self.path == "/graphql":
            body = json.loads(text)
            answer = {"data": server.graphql(body["query"], body.get("variables"))}
        elif status == 200 and self.path.endswith("/file_stream"):
            answer = server.stream(json.loads(text))
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass

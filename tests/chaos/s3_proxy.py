"""A proxy on loopback before the tests' S3 server, which can be slow, flaky, down or picky."""

import contextlib
import http.client
import ssl
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from urllib.parse import urlsplit

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class S3Proxy(ThreadingHTTPServer):
    def __init__(self, upstream, *gates, tls_folder=None):
        """A gate takes a request, and returns a status and an error code if it refuses it."""
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"AWS_ENDPOINT_URL": self.url}
        if tls_folder:
            self._speak_tls(tls_folder)
        self.gates = list(gates)
        self.refusals = Counter()
        self.passed = []
        """The method, path and headers of each request that the gates let through."""
        self.mood = "well"
        self.outcomes = Counter()
        self._random = Random(0)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def _speak_tls(self, folder):
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=store"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        command = [*request.split(), *names, "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = self.url.replace("http", "https")
        self.environment = {"AWS_ENDPOINT_URL": self.url, "AWS_CA_BUNDLE": str(certificate)}

    def next_outcome(self):
        choices = {
            "well": ["passed"],
            "slow": ["delayed"],
            "flaky": ["passed", "passed", "passed", "refused", "unanswered"],
            "down": ["dropped"],
        }
        outcome = self._random.choice(choices[self.mood])
        self.outcomes[outcome] += 1
        return outcome


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients get killed.
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self):
        self.body = body = self.read_body()
        for gate in self.server.gates:
            if refusal := gate(self):
                return self.refuse(*refusal)
        self.server.passed.append((self.command, self.path, self.headers))
        outcome = self.server.next_outcome()
        if outcome == "refused":
            return self.answer(503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN)
        if outcome == "delayed":
            time.sleep(1)
        # An unanswered request does take effect.
        answer = None if outcome == "dropped" else self.forward(body)
        self.close_connection = outcome in ("dropped", "unanswered")
        return None if self.close_connection else self.answer(*answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def refuse(self, status, code):
        self.server.refusals[code] += 1
        # Like S3, it may repeat a token that it was sent.
        message = f"{code} {self.headers.get('X-Amz-Security-Token', '')}"
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, [("Content-Length", len(error))], error)

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as server:
            # The Host header stays the proxy's, since the signature covers it.
            server.request(self.command, self.path, body, dict(self.headers))
            answer = server.getresponse()
            content = answer.read()
        headers = dict(answer.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(content)
        return answer.status, headers.items(), content

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

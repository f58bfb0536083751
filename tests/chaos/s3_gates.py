"""Gates for `S3Proxy`: the habits of other stores than MinIO, and keys that expire."""

import json
import os
import re
import subprocess
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

NO_KEYS = {
    "AWS_ACCESS_KEY_ID": None,
    "AWS_SECRET_ACCESS_KEY": None,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
SECRET = "never-print-this"

# A key's id says when it expires, and which process asked for it.
_ISSUER = """#!/bin/sh
end=$(($(date +%s) + {seconds}))
module=$(tr '\\0' '\\n' </proc/$PPID/cmdline | tail -n 1 | tr -cd a-z_.)
printf '{{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "{secret}", ' "$end-$PPID-$module"
printf '"SessionToken": "{secret}", "Token": "{secret}", '
printf '"Expiration": "%s"}}' "$(date -u -d @$end +%FT%TZ)"
"""


def knows_only_md5(request):
    """A store from before botocore 1.36."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    if is_bulk_delete(request) and "content-md5" not in headers:
        return 400, "MissingContentMD5"
    if "aws-chunked" in headers.get("content-encoding", "") or "x-amz-trailer" in headers:
        return 400, "TrailerNotSupported"
    if any(name.startswith(("x-amz-checksum-", "x-amz-sdk-checksum-")) for name in headers):
        return 400, "ChecksumNotSupported"
    return None


def is_bulk_delete(request):
    return request.command == "POST" and request.path.partition("?")[2] in ("delete", "delete=")


def scoped_to(*prefixes):
    """A policy that allows only these folders, given as URIs."""

    def gate(request):
        path, _, query = unquote(request.path).partition("?")
        listed = re.search(r"prefix=([^&]*)", query)
        uri = f"s3:/{path}/{listed[1]}" if listed else f"s3:/{path}"
        return None if uri.startswith(prefixes) else (403, "AccessDenied")

    return gate


class ExpiringKeys:
    """Issues keys, and as a gate refuses all others and those that have expired."""

    def __init__(self, folder, seconds):
        self.script, self._config = folder / "issue-keys", folder / "aws-config"
        self.script.write_text(_ISSUER.format(seconds=seconds, secret=SECRET))
        self.script.chmod(0o700)
        self._config.write_text(f"[default]\ncredential_process = {self.script}\n")
        self._uses = defaultdict(list)
        self._endpoint = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._endpoint:
            self._endpoint.shutdown()
            self._endpoint.server_close()

    def from_a_process(self):
        return NO_KEYS | {"AWS_CONFIG_FILE": str(self._config)}

    def from_an_endpoint(self):
        """As EKS Pod Identity serves them."""
        self._endpoint = ThreadingHTTPServer(("127.0.0.1", 0), _PodIdentity)
        self._endpoint.script = self.script
        threading.Thread(target=self._endpoint.serve_forever, daemon=True).start()
        token = self.script.with_name("pod-token")
        token.write_text("of-this-pod")
        return NO_KEYS | {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{self._endpoint.server_port}",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token),
        }

    def issue(self):
        """One key, as fixed variables."""
        key = json.loads(subprocess.check_output(self.script))["AccessKeyId"]
        secrets = dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"], SECRET)
        return {"AWS_ACCESS_KEY_ID": key, **secrets}

    def wait_out(self, wait_for):
        """Until every key that has been used so far has expired."""
        last = max(end for uses in list(self._uses.values()) for _, end in uses)
        wait_for(lambda: time.time() > last, "the keys to expire")

    def renewers(self):
        """The modules of the processes that used the store after their first key had expired."""
        return {module for (_, module), uses in self._uses.items() if uses[-1][0] > uses[0][1]}

    def __call__(self, request):
        key = re.search(r"Credential=(\d+)-(\d+)-([^/]*)/", request.headers["Authorization"] or "")
        if not key:
            return 403, "InvalidAccessKeyId"
        if time.time() > int(key[1]):
            return 400, "ExpiredToken"
        self._uses[key[2], key[3]].append((time.time(), int(key[1])))
        request.key = SimpleNamespace(end=int(key[1]), module=key[3])
        _sign_for_minio(request)
        return None


def _sign_for_minio(request):
    del request.headers["X-Amz-Security-Token"]
    url = f"http://{request.headers['Host']}{request.path}"
    signed = AWSRequest(request.command, url, dict(request.headers), request.body)
    S3SigV4Auth(Credentials("testuser", "testpassword"), "s3", "us-east-1").add_auth(signed)
    for name in "Authorization", "X-Amz-Date", "X-Amz-Content-SHA256":
        request.headers.replace_header(name, signed.headers[name])


class _PodIdentity(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.headers["Authorization"] == "of-this-pod"
        keys = subprocess.check_output(self.server.script) if known else b""
        self.send_response_only(200 if known else 401)
        self.send_header("Content-Length", len(keys))
        self.end_headers()
        self.wfile.write(keys)

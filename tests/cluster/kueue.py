"""Runs a real Kueue beside the control plane, for one namespace's pods."""

import base64
import contextlib
import json
import subprocess

from tests.cluster.kubectl import HUB, CommandError, run
from tests.waiting import wait_until

VERSION = "kueue.x-k8s.io/v1beta2"
_PORT = 9443
# The type of webhook, the resource, its group and version, and when it is called.
_HOOKS = [
    ("Mutating", "pod", "", "v1", ["CREATE"]),
    ("Validating", "pod", "", "v1", ["CREATE", "UPDATE"]),
    ("Mutating", "workload", *VERSION.split("/"), ["CREATE"]),
    ("Validating", "workload", *VERSION.split("/"), ["CREATE", "UPDATE"]),
]


def resource(kind, name, **fields):
    return {"apiVersion": VERSION, "kind": kind, "metadata": {"name": name}, **fields}


@contextlib.contextmanager
def running(checkout, namespace, folder):
    """`checkout` has Kueue's CRDs in their usual place, and its program as bin/manager."""
    crds = checkout / "config/components/crd/bases"
    namespace.kubectl("apply", "--server-side", "-f", crds)
    namespace.kubectl("wait", "--for=condition=Established", "-f", crds)
    certificates = folder / "etc/kueue/metrics/certs"
    certificates.mkdir(parents=True)
    key = "-newkey", "rsa:2048", "-nodes", "-keyout", certificates / "tls.key"
    names = "-subj", "/CN=kueue", "-addext", f"subjectAltName=IP:{HUB}"
    run("openssl", "req", "-x509", *key, *names, "-out", certificates / "tls.crt")
    settings = {
        "apiVersion": f"config.{VERSION}",
        "kind": "Configuration",
        "webhook": {"host": HUB, "port": _PORT, "certDir": str(certificates)},
        "health": {"healthProbeBindAddress": "127.0.0.1:8081"},
        "metrics": {"bindAddress": "0"},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "featureGates": {"VisibilityOnDemand": False},
    }
    (folder / "kueue.json").write_text(json.dumps(settings))
    hooks = [_webhook(namespace, (certificates / "tls.crt").read_bytes(), *hook) for hook in _HOOKS]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": hooks})
    # It looks for them in /etc, so it gets a view of that folder which has them.
    script = 'mount -t overlay overlay -o "lowerdir=$0:/etc" /etc && exec "$@"'
    manager = checkout / "bin/manager", "--config", folder / "kueue.json"
    command = "unshare", "--mount", "sh", "-c", script, folder / "etc", *manager
    with (folder / "kueue.log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            namespace.kubectl("apply", "-f", "-", stdin=listing)
            wait_until(lambda: _answers(namespace) or process.poll(), "Kueue's webhook")
            assert process.poll() is None, (folder / "kueue.log").read_text()
            yield
        finally:
            namespace.kubectl("delete", "-f", "-", stdin=listing)
            process.kill()


def _answers(namespace):
    try:
        namespace.kubectl("run", "probe", "--image=none", "--dry-run=server")
    except CommandError as error:
        # Pod Security looks at a pod after the webhook has.
        return "violates PodSecurity" in str(error)
    return False


def _webhook(namespace, certificate, type_, kind, group, version, operations):
    verb = type_.lower().removesuffix("ing") + "e"
    path = "-".join([verb, group.replace(".", "-"), version, kind])
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [f"{kind}s"]}
    hook = {
        "name": f"{kind}.kueue.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "rules": [rule | {"operations": operations}],
        "clientConfig": {
            "url": f"https://{HUB}:{_PORT}/{path}",
            "caBundle": base64.b64encode(certificate).decode(),
        },
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": f"{type_}WebhookConfiguration",
        "metadata": {"name": f"kueue-{kind}"},
        "webhooks": [hook],
    }

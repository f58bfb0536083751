"""The pod of `helm test`. Helm has made a suspended job of each kind in each namespace."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from kubernetes import client, config

from outlast_api.job import GROUP, KINDS, VERSION

JOB_NAME = "outlast-test"
PATIENCE_SECONDS = 60


def complaints(home: str, namespaces: list[str]) -> Iterator[str]:
    operator = client.AppsV1Api().read_namespaced_deployment("outlast-operator", home)
    if not (operator.status and operator.status.ready_replicas):
        yield f"the operator in {home} does not answer its readiness probe"
    read: Callable[..., Any] = client.CustomObjectsApi().get_namespaced_custom_object
    for namespace in namespaces:
        for kind in KINDS:
            status = read(GROUP, VERSION, namespace, f"{kind.lower()}s", JOB_NAME).get("status")
            if not status:
                yield f"the operator has not seen the {kind} in {namespace}"
            elif status.get("phase") != "Suspended":
                state = f"{status.get('phase')}, not Suspended: {status.get('message')}"
                yield f"the {kind} in {namespace} is {state}"


def main(home: str, *namespaces: str) -> None:
    config.load_incluster_config()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            wrong = list(complaints(home, list(namespaces)))
        except client.ApiException as error:  # a new role takes a moment to apply
            wrong = [f"the API server answers {error.status}: {error.body}"]
        if not wrong:
            print(f"The operator is ready, and sees to jobs in {', '.join(namespaces)}.")
            return
        if time.monotonic() > deadline:
            sys.exit("\n".join(wrong))
        time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])

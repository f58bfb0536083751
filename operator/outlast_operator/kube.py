"""The operator's few requests to the Kubernetes API, as plain JSON."""

import asyncio
import base64
import contextlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

import kubernetes
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import (
    ConflictError,
    DynamicApiError,
    NotFoundError,
    ServerTimeoutError,
)

from outlast_api.crd import plural
from outlast_api.job import GROUP, KINDS, VERSION
from outlast_api.status import JobStatus
from outlast_operator.identity import Identity, Json, selector

KEY_SECRET = "outlast-operator-key"
TIMEOUT_SECONDS = 30
JOBS = f"{GROUP}/{VERSION}"
_POD = "v1", "Pod"


class RefusedError(Exception):
    """The API server would not create an object."""

    def __init__(self, message: str, malformed: bool) -> None:
        super().__init__(message)
        self.malformed = malformed


class Kube:
    def __init__(self) -> None:
        """Fails if a CRD is not served, since nothing would then be watched."""
        kubernetes.config.load_config()
        self._client = DynamicClient(kubernetes.client.ApiClient())
        self._pod_version = 0
        for kind in KINDS:
            self._client.resources.get(api_version=JOBS, kind=kind)

    async def _request(
        self, method: str, type_: tuple[str, str], namespace: str, name: str = "", **options: Any
    ) -> Json:
        """`type_` is an API version and a kind, which a PodGroup's need not be served."""
        api_version, kind = type_
        resource = "networkpolicies" if kind == "NetworkPolicy" else plural(kind)
        root = "api" if api_version == "v1" else "apis"
        path = f"/{root}/{api_version}/namespaces/{namespace}/{resource}/{name}".rstrip("/")

        def send() -> Json:
            response = self._client.request(
                method, path, serialize=False, _request_timeout=TIMEOUT_SECONDS, **options
            )
            answer: Json = json.loads(response.data)
            return answer

        answer = await asyncio.to_thread(send)
        if answer.get("kind") == "Pod":
            self.note_pod(answer)
        return answer

    def note_pod(self, pod: Mapping[str, Any]) -> None:
        """No later listing is older than this."""
        self._pod_version = max(self._pod_version, int(pod["metadata"]["resourceVersion"]))

    async def operator_key(self, namespace: str) -> bytes:
        """Made at the first start. It outlives the chart, so a reinstall keeps every token."""
        secret = {"apiVersion": "v1", "kind": "Secret", "immutable": True}
        metadata = {"name": KEY_SECRET, "namespace": namespace}
        await self.create(
            secret | {"metadata": metadata, "stringData": {"key": secrets.token_hex()}}
        )
        stored = await self._request("get", ("v1", "Secret"), namespace, KEY_SECRET)
        return base64.b64decode(stored["data"]["key"])

    async def job(self, identity: Identity) -> Json | None:
        job = await self.named_job(identity.kind, identity.namespace, identity.name)
        return job if job and job["metadata"]["uid"] == identity.uid else None

    async def named_job(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return await self._request("get", (JOBS, kind), namespace, name)
        except NotFoundError:
            return None

    async def all_jobs(self, namespace: str) -> list[Json]:
        listings = [await self._request("get", (JOBS, kind), namespace) for kind in KINDS]
        return [job for listing in listings for job in listing["items"]]

    async def delete_job(self, job: Json) -> None:
        """Does nothing if it has changed since it was read, as by a retry."""
        meta = job["metadata"]
        body = {"preconditions": {key: meta[key] for key in ("uid", "resourceVersion")}}
        with contextlib.suppress(ConflictError, NotFoundError):
            await self._request("delete", _type(job), meta["namespace"], meta["name"], body=body)

    async def pods(self, identity: Identity) -> list[Json]:
        """Also those of a deleted job of the same name, which may still be saving."""
        options = {"label_selector": selector(identity.labels())}
        if self._pod_version:
            # From the server's cache. Otherwise it may read the namespace's every pod from etcd.
            options["resource_version"] = str(self._pod_version)
            options["resource_version_match"] = "NotOlderThan"
        try:
            listing = await self._request("get", _POD, identity.namespace, **options)
        except ServerTimeoutError:
            self._pod_version = 0  # an etcd that was restored counts from an earlier version
            raise
        return [pod for pod in listing["items"] if _controller_kind(pod) == identity.kind]

    async def store_status(self, job: Json, status: JobStatus) -> Json | None:
        """The job as stored, or None if it has changed or gone since it was read."""
        meta = job["metadata"]
        body = job | {"status": status.model_dump(mode="json", exclude_none=True)}
        name = f"{meta['name']}/status"
        try:
            return await self._request("put", _type(job), meta["namespace"], name, body=body)
        except ConflictError, NotFoundError:
            return None

    async def create(self, body: Json) -> None:
        """Does nothing if the object exists."""
        # Without this, a misspelt field of a pod template would be dropped in silence.
        strict = [("fieldValidation", "Strict")]
        namespace = body["metadata"]["namespace"]
        try:
            await self._request("post", _type(body), namespace, body=body, query_params=strict)
        except NotFoundError:
            message = f"the cluster has no {body['kind']} of {body['apiVersion']}"
            raise RefusedError(message, malformed=False) from None
        except DynamicApiError as error:
            # Also an error of the server's, such as an admission webhook that is down.
            if error.status != 409 or json.loads(str(error.body))["reason"] != "AlreadyExists":
                raise RefusedError(str(error.summary()), error.status in (400, 422)) from None

    async def delete_pod(self, namespace: str, name: str, grace: int | None) -> None:
        try:
            await self._request("delete", _POD, namespace, name, grace_period_seconds=grace)
        except NotFoundError:
            return


def _type(body: Json) -> tuple[str, str]:
    return body["apiVersion"], body["kind"]


def _controller_kind(pod: Json) -> str | None:
    owners = pod["metadata"].get("ownerReferences", [])
    return next((owner["kind"] for owner in owners if owner.get("controller")), None)

"""Requests to the Kubernetes API with the user's kubeconfig, as plain JSON."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import kubernetes
from kubernetes.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME
from urllib3.exceptions import HTTPError

from outlast.errors import ClusterUnavailableError, ForbiddenError
from outlast_api.errors import InputError, OutlastError

Json = dict[str, Any]

TIMEOUT_SECONDS = 30.0
_CONNECT_SECONDS = 10.0


class NotFoundError(InputError):
    """The API server knows this kind of object, and has none by this name."""


class Kube:
    def __init__(self, kubeconfig: str | os.PathLike[str] | None, context: str | None) -> None:
        settings = kubernetes.client.Configuration()
        self.default_namespace = _load(settings, kubeconfig, context)
        # Callers try again themselves, within their own time limits.
        settings.retries = False
        self._api = kubernetes.client.ApiClient(settings)
        self._host = settings.host

    def get(self, path: str, timeout: float = TIMEOUT_SECONDS, **query: object) -> Json:
        with self._request("GET", path, query, timeout) as response:
            answer: Json = json.loads(response.data)
            return answer

    def read(self, path: str, timeout: float = TIMEOUT_SECONDS, **query: object) -> bytes:
        with self._request("GET", path, query, timeout) as response:
            return bytes(response.data)

    def patch(self, path: str, body: Json, kind: str = "merge-patch+json", **query: object) -> Json:
        query |= {"fieldValidation": "Strict"}
        with self._request("PATCH", path, query, TIMEOUT_SECONDS, body, kind) as response:
            answer: Json = json.loads(response.data)
            return answer

    def delete(self, path: str) -> None:
        with self._request("DELETE", path, {}, TIMEOUT_SECONDS):
            pass

    def watch(self, path: str, seconds: int, **query: object) -> Iterator[tuple[str, Json]]:
        """Each event's type and object, for about that long. It may end early."""
        query |= {"watch": "true", "timeoutSeconds": seconds}
        # A link that has died in silence would otherwise be waited on for ever.
        with self._request("GET", path, query, seconds + 2) as response:
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                yield event["type"], event["object"]

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, object],
        timeout: float,
        body: Json | None = None,
        body_kind: str = "json",
    ) -> Iterator[Any]:
        try:
            request = self._api.param_serialize(
                method,
                path,
                query_params=[item for item in query.items() if item[1] is not None],
                header_params={"Content-Type": f"application/{body_kind}"},
                body=body,
                auth_settings=["BearerToken"],
            )
            timeouts = min(timeout, _CONNECT_SECONDS), timeout
            with closing(self._api.call_api(*request, timeouts).response) as response:
                if response.status >= 300:
                    raise _refusal(response.status, response.data, self._host)
                yield response
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            why = "its answer is cut short, or is not that of a Kubernetes API"
            raise ClusterUnavailableError(f"cannot reach {self._host}: {why}") from error
        except (HTTPError, kubernetes.client.ApiException) as error:
            why = str(error.__cause__ or error).strip().replace("\n", " ")
            raise ClusterUnavailableError(f"cannot reach {self._host}: {why}") from error


def _load(settings: Any, kubeconfig: str | os.PathLike[str] | None, context: str | None) -> str:
    """Fills in the settings as kubectl would, and returns the namespace that it would use."""
    files = os.fspath(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    found = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
    in_pod = SERVICE_HOST_ENV_NAME in os.environ and not (kubeconfig or context)
    if not (found or in_pod):
        raise InputError(f"there is no kubeconfig at {files}; set KUBECONFIG or give --kubeconfig")
    try:
        if not found:
            kubernetes.config.load_incluster_config(settings)
            return Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
        merged = kubernetes.config.kube_config.KubeConfigMerger(files).config
        loader = kubernetes.config.kube_config.KubeConfigLoader(
            merged, context, config_base_path=None
        )
        loader.load_and_set(settings)
        return str(loader.current_context["context"].get("namespace") or "default")
    except Exception as error:
        # A file of the wrong shape raises nearly anything, and YAML's errors quote its lines.
        foreseen = isinstance(error, kubernetes.config.ConfigException | OSError)
        what = f"the kubeconfig {files}" if found else "this pod's service account"
        raise InputError(f"cannot use {what}: {error if foreseen else 'it is malformed'}") from None


def _refusal(status: int, body: bytes, host: str) -> OutlastError:
    try:
        answer = json.loads(body)
        message, named = answer["message"], bool(answer.get("details", {}).get("name"))
    except ValueError, KeyError, TypeError:
        message, named = body.decode(errors="replace").strip()[:200], False
    match status:
        case 401:
            return ForbiddenError(f"{host} does not accept your credentials; log in again")
        case 403:
            return ForbiddenError(message)
        case 404 if named:
            return NotFoundError(message)
        case 404:
            return InputError(f"{host} does not know Outlast's kinds; install its chart there")
        case 400 | 409 | 413 | 422:
            return InputError(message)
    return ClusterUnavailableError(f"{host} answered {status}: {message}")

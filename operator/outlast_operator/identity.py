"""Names, labels and the token: what marks an object as one job's."""

import hashlib
import hmac
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from outlast_api.job import GROUP, VERSION
from outlast_api.model_spec import Kind

Json = dict[str, Any]
Role = Literal["head", "worker"]

JOB_LABEL = f"{GROUP}/job"
KIND_LABEL = f"{GROUP}/kind"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
GANG_LABEL = f"{GROUP}/gang"
AVOIDS_ANNOTATION = f"{GROUP}/avoids"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


@dataclass(frozen=True)
class Identity:
    kind: Kind
    namespace: str
    name: str
    uid: str
    token: str = field(repr=False)

    @classmethod
    def of(cls, resource: Json, key: bytes) -> Self:
        """The token is derived from the operator's key, so that it need read no job's Secret."""
        meta = resource["metadata"]
        token = hmac.new(key, meta["uid"].encode(), "sha256").hexdigest()
        return cls(resource["kind"], meta["namespace"], meta["name"], meta["uid"], token)

    @property
    def stem(self) -> str:
        """Starts each child's name. It differs between two jobs that had the same name."""
        return f"{self.name[:36].replace('.', '-')}-{digest(self.uid)[:6]}"

    @property
    def service_name(self) -> str:
        # Unlike a job's name, a Service's may not start with a digit.
        return f"outlast-{self.stem}"

    @property
    def secret_name(self) -> str:
        return f"{self.stem}-token-{digest(self.token)[:6]}"

    def pod_name(self, role: Role, number: int) -> str:
        return f"{self.stem}-{role}-{number}"

    def labels(self, role: Role | None = None) -> dict[str, str]:
        return {KIND_LABEL: self.kind, JOB_LABEL: self.name} | ({ROLE_LABEL: role} if role else {})

    @property
    def metric_labels(self) -> tuple[str, str, str]:
        """The values of the metric table's JOB_LABELS."""
        return self.namespace, self.kind, self.name

    @property
    def reference(self) -> Json:
        api_version = f"{GROUP}/{VERSION}"
        return {"apiVersion": api_version, "kind": self.kind, "name": self.name, "uid": self.uid}

    def child_metadata(self, name: str) -> Json:
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels(),
            "ownerReferences": [self.reference | {"controller": True, "blockOwnerDeletion": True}],
        }

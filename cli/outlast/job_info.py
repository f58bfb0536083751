"""A job as the cluster holds it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from outlast_api.errors import InputError
from outlast_api.job import GROUP, KINDS, VERSION
from outlast_api.status import JobStatus
from outlast_operator.identity import JOB_LABEL, KIND_LABEL, selector


@dataclass(frozen=True)
class JobInfo:
    kind: str
    namespace: str
    name: str
    uid: str
    created: datetime
    generation: int
    spec: dict[str, Any] = field(repr=False)
    """As stored, since the cluster's Outlast may be newer than this one."""
    status: JobStatus = field(repr=False)

    @classmethod
    def of(cls, resource: dict[str, Any]) -> Self:
        meta = resource["metadata"]
        # The ledger is the operator's own, and its fields may differ in any release.
        status = {key: x for key, x in resource.get("status", {}).items() if key != "ledger"}
        return cls(
            kind=resource["kind"],
            namespace=meta["namespace"],
            name=meta["name"],
            uid=meta["uid"],
            created=datetime.fromisoformat(meta["creationTimestamp"]),
            generation=meta["generation"],
            spec=resource["spec"],
            status=JobStatus.model_validate(status),
        )

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def output(self) -> str:
        return str(self.spec["output"])

    @property
    def up_to_date(self) -> bool:
        """Whether `status` describes this spec, and not one from before a retry or a resume."""
        observed = self.status.observed_generation or 0
        return observed >= self.generation or self.status.phase == "Succeeded"

    @property
    def ended(self) -> bool:
        return self.up_to_date and self.status.phase in ("Succeeded", "Failed")

    @property
    def pod_selector(self) -> str:
        return selector({KIND_LABEL: self.kind, JOB_LABEL: self.name})

    @property
    def path(self) -> str:
        return f"{collection(self.kind, self.namespace)}/{self.name}"


def collection(kind: str, namespace: str) -> str:
    return f"/apis/{GROUP}/{VERSION}/namespaces/{namespace}/{kind.lower()}s"


def kind_named(word: str) -> str | None:
    """As kubectl spells a kind: in any case, singular or plural, with or without its group."""
    word = word.lower().removesuffix(f".{GROUP}").removesuffix("s")
    return next((kind for kind in KINDS if kind.lower() == word), None)


def kinds_and_name(reference: str) -> tuple[list[str], str]:
    """Of `NAME` or `KIND/NAME`."""
    word, _, name = reference.rpartition("/")
    if not word:
        return list(KINDS), name
    if not (kind := kind_named(word)):
        raise InputError(f"{reference}: expected NAME or KIND/NAME, with one of {', '.join(KINDS)}")
    return [kind], name

"""What a job has learnt of its own failures and time, which each head hands to the next."""

import re

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from outlast_api.schema import Record
from outlast_core import storage


class Interruption(Record):
    time: float
    machine: str = ""
    """The one at fault, if that is known."""


class Experience(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )

    node_seconds: float = 0.0
    """The time that nodes have trained, summed over them."""
    failures: int = 0
    """Those with no step between them count once, since this gives the mean time to failure."""
    uncovered_failures: int = 0
    """Those after which no snapshot was left in memory."""
    failed_attempts: dict[str, int] = {}
    """By cause."""
    interruptions: dict[str, Interruption] = {}
    """The latest of each cause."""
    useful_seconds: float = 0.0
    lost_seconds: dict[str, float] = {}
    """By cause."""
    recovery_seconds: float | None = None
    """What the latest failure has cost."""
    repeated_steps: int = 0
    usual_step: float = 0.0
    progressed_at: float = 0.0
    booked_until: float = 0.0
    """Up to when the job's time is counted above."""
    head_at_work: bool = False
    """If the next head finds this set, the one before has died."""


def write_experience(output: str, epoch: int, experience: Experience) -> None:
    """Each head has its own file, so one that was replaced changes nothing that counts."""
    storage.write(_uri(output, epoch), experience.model_dump_json().encode())


def read_experience(output: str) -> Experience:
    """The newest that can be read: no statistic is worth stopping a job for."""
    names = storage.names(storage.join(output, "history"))
    matches = (re.fullmatch(r"totals-epoch-(\d+)\.json", name) for name in names)
    for epoch in sorted((int(match[1]) for match in matches if match), reverse=True):
        try:
            return Experience.model_validate_json(storage.read(_uri(output, epoch)))
        except ValidationError:
            continue
    return Experience()


def _uri(output: str, epoch: int) -> str:
    return storage.join(output, "history", f"totals-epoch-{epoch}.json")

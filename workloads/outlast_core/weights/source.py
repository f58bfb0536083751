"""What `model.weights` named when the job first started. Recorded in the output."""

from typing import Literal

from pydantic import JsonValue

from outlast_api.schema import Record
from outlast_core.data.prepared import Version

HUB_SCHEME = "hf://"


class WeightsSource(Record):
    kind: Literal["hub", "folder", "checkpoint"]
    uri: str
    """hf://ORG/NAME, a Hugging Face folder, or a checkpoint's folder."""
    commit: str | None = None
    """On the hub, this pins every file."""
    entry: str
    """The file that holds the tensors, or lists the files that do."""
    versions: dict[str, Version] = {}
    """Elsewhere, these pin the entry and the files that it lists, by name."""
    generation: dict[str, JsonValue] = {}
    """Its generation_config.json without the token ids, for the job's exports."""

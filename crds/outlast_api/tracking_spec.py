"""`spec.tracking`: where a job's curves go, beside its output."""

from typing import Annotated

from pydantic import Field

from outlast_api.schema import Section

# Patterns, since the API server checks those as `outlast validate` does.
WandbName = Annotated[str, Field(max_length=128, pattern=r"^[^/\\#?%:\x00-\x1f]+$")]
# With no place for a password or a query: a spec must hold no secret.
ServerUrl = Annotated[
    str, Field(max_length=2048, pattern=r"^https?://[^/@?#\x00- ]+(/[^@?#\x00- ]*)?$")
]
Tag = Annotated[str, Field(min_length=1, max_length=64)]


class WandbSpec(Section):
    """A run in Weights & Biases."""

    project: WandbName
    """The project of the run. It may hold none of `/\\#?%:`."""
    entity: WandbName | None = None
    """The team or user that owns the project. Default: that of the key."""
    name: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    """The name that W&B shows. Default: the last part of the output's path."""
    tags: Annotated[list[Tag], Field(max_length=64)] | None = None
    """The run's tags, of up to 64 characters each."""
    base_url: ServerUrl | None = None
    """Your own server, as `https://HOST` with no password or query. Default: the head's
    WANDB_BASE_URL, else W&B's cloud."""


class TrackingSpec(Section):
    """Where the curves go, beside the output's history and TensorBoard files."""

    wandb: WandbSpec | None = None
    """Sends the curves to Weights & Biases, with the key in the head's WANDB_API_KEY."""

"""The Hugging Face hub. Its client finds HF_TOKEN itself, so no token passes through here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outlast_api.errors import InputError
from outlast_core.storage import StoreUnavailableError
from outlast_core.weights.documents import CONFIG_NAME
from outlast_core.weights.source import HUB_SCHEME

_PASSING_STATUSES = (408, 429)


def look_up(uri: str) -> tuple[str, str, list[str]]:
    """For hf://ORG/NAME[@REVISION]: the URI without the revision, its commit, and its files."""
    from huggingface_hub import constants, hf_hub_download, model_info

    name, _, revision = uri.removeprefix(HUB_SCHEME).rstrip("/").partition("@")
    with _asking(uri):
        if constants.HF_HUB_OFFLINE:
            cached = Path(hf_hub_download(name, CONFIG_NAME, revision=revision or None)).parent
            return HUB_SCHEME + name, cached.name, sorted(os.listdir(cached))
        info = model_info(name, revision=revision or None, timeout=60)
    assert info.sha
    return HUB_SCHEME + name, info.sha, [file.rfilename for file in info.siblings or ()]


def fetch(uri: str, commit: str, name: str) -> str:
    """A file's path in this machine's cache, which its processes fill once between them."""
    from huggingface_hub import hf_hub_download

    with _asking(f"{uri}@{commit}/{name}"):
        return hf_hub_download(uri.removeprefix(HUB_SCHEME), name, revision=commit)


@contextmanager
def _asking(uri: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{uri} should be hf://ORG/NAME or hf://ORG/NAME@REVISION") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{uri} is gated; accept its terms on the hub, and set HF_TOKEN to your token"
        ) from None
    except Exception as error:  # Each version of the client has other errors for a lost link.
        if constants.HF_HUB_OFFLINE:
            raise InputError(f"{uri} is not in the cache, and HF_HUB_OFFLINE is set") from None
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", 500)
        if status >= 500 or status in _PASSING_STATUSES:
            raise StoreUnavailableError(f"{uri}: {error}") from error
        raise InputError(
            f"the hub answers {status} for {uri}; check the name, "
            "and for a private model set HF_TOKEN to a token that may read it"
        ) from None

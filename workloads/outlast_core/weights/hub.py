"""The Hugging Face hub. Its client finds HF_TOKEN itself, so no token passes through here."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outlast_api.errors import InputError
from outlast_core.storage import StoreUnavailableError
from outlast_core.weights.documents import CONFIG_NAME
from outlast_core.weights.source import HUB_SCHEME

# People set a huge one to mean none, and httpcore2 overflows beyond 24 days.
_LONGEST_TIMEOUT = 86400
_PASSING_STATUSES = (408, 429)
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)]


def look_up(uri: str) -> tuple[str, str, list[str]]:
    """For hf://ORG/NAME[@REVISION]: the URI without the revision, its commit, and its files."""
    from huggingface_hub import constants, hf_hub_download, model_info

    name, _, revision = uri.removeprefix(HUB_SCHEME).rstrip("/").partition("@")
    with _asking(uri):
        if constants.HF_HUB_OFFLINE:
            cached = Path(hf_hub_download(name, CONFIG_NAME, revision=revision or None)).parent
            files = sorted(str(path.relative_to(cached)) for path in cached.rglob("*"))
            return HUB_SCHEME + name, cached.name, files
        info = model_info(name, revision=revision or None, timeout=60)
    assert info.sha
    return HUB_SCHEME + name, info.sha, [file.rfilename for file in info.siblings or ()]


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def fetch(uri: str, commit: str, name: str, on_bytes: Callable[[], None] = lambda: None) -> str:
    """A file's path in this machine's cache, which its processes fill once between them.

    `on_bytes` is called whenever some of it arrives.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            on_bytes()
            return super().update(n)

    with _asking(f"{uri}@{commit}/{name}"):
        return hf_hub_download(uri.removeprefix(HUB_SCHEME), name, revision=commit, tqdm_class=Bar)


def _is_the_caches_fault(error: Exception) -> bool:
    """A socket's error names no file. Xet, which is not Python, passes on only the words."""
    names_a_file = isinstance(error, OSError) and error.filename is not None
    return names_a_file or any(words in str(error) for words in _NO_ROOM)


@contextmanager
def _asking(uri: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{uri} should be hf://ORG/NAME or hf://ORG/NAME@REVISION") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{uri} is gated; accept its terms on the hub, and set HF_TOKEN to your token"
        ) from None
    except Exception as error:  # Each version of the client has other errors for a lost link.
        if _is_the_caches_fault(error):
            raise InputError(
                f"{uri} cannot be kept in {constants.HF_HUB_CACHE} ({error}); set HF_HOME to a "
                "folder that can be written and has room for the model"
            ) from None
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

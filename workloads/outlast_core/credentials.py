"""Tells which of S3's errors are about credentials, in words that hold no secret."""

import logging
import os
import traceback
from collections.abc import Iterator
from typing import NamedTuple

_PROVIDERS = ("botocore.credentials", "aiobotocore.credentials")
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_MISSING = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a role"
# By the class of botocore's error.
_SET_UP_WRONG = {
    "NoCredentialsError": _MISSING,
    "PartialCredentialsError": "the credentials lack their key id or their secret key",
    "ProfileNotFound": "the credentials' profile, which AWS_PROFILE names, does not exist",
}
# By the store's code. Its message may repeat what the request held.
_WRONG = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidSecurity",
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")


class Refusal(NamedTuple):
    words: str
    is_lasting: bool
    """False if the next request may get new keys."""


def refusal_in(error: BaseException) -> Refusal | None:
    causes = list(_causes(error))
    for cause in causes:
        if words := _SET_UP_WRONG.get(type(cause).__name__):
            return Refusal(words, True)
    if failed := next(filter(_arose_in_a_provider, reversed(causes)), None):
        return Refusal(f"the source of the credentials gave no valid keys ({_kind(failed)})", False)
    code = next(filter(None, map(_code, causes)), None)
    # `echo` leaves one in a Secret. A key id or a token then fails as a header, with no code.
    is_suspect = code in (*_WRONG, "403") or type(error).__name__ == "HTTPClientError"
    if is_suspect and (name := next(filter(_has_line_end, _VARIABLES), None)):
        return Refusal(f"the credentials hold a line end, in {name}; remove it", True)
    if code in _WRONG:
        return Refusal(f"the store refused the credentials ({code})", True)
    if code in _EXPIRED:
        are_fixed = bool(os.environ.get("AWS_ACCESS_KEY_ID"))
        return Refusal(f"the credentials have expired ({code})", are_fixed)
    if code == "AccessDenied":
        return Refusal(f"the credentials do not allow this ({error})", True)
    # The answer to a HEAD has a status, and no code.
    if code == "403":
        return Refusal("the store refused the credentials (403)", True)
    if code == "400":
        return Refusal("the store answered 400, as it does if the credentials have expired", False)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _arose_in_a_provider(error: BaseException) -> bool:
    """Providers raise anything: RuntimeError for stale keys, FileNotFoundError for no token."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in _PROVIDERS for frame, _ in frames)


def _has_line_end(variable: str) -> bool:
    return bool({"\r", "\n"} & set(os.environ.get(variable, "")))


def _code(error: BaseException) -> str | None:
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _kind(error: BaseException) -> str:
    """Not its text, which quotes whatever a credential process or an endpoint printed."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RuntimeError) and "expired" in str(error):
        return "they have expired"
    return _code(error) or type(error).__name__


def _without_output(record: logging.LogRecord) -> bool:
    record.exc_info = None
    if isinstance(record.args, tuple):
        record.args = tuple(_kind(a) if isinstance(a, BaseException) else a for a in record.args)
    return True


# botocore logs a failed refresh with its error.
for _name in _PROVIDERS:
    logging.getLogger(_name).addFilter(_without_output)

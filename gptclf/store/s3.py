"""Reaching S3, for stores and data. Credentials and the endpoint are found as by AWS's CLI."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gptclf.errors import GptclfError, InputError, UnreachableError

# The pauses between them add up to about half a minute. In boto's `standard` mode they would be
# three seconds, and a few outages would use up a quota of retries.
_ATTEMPTS, _MODE = 7, "legacy"
# boto3 and s3transfer have cycles of imports, in which two threads can deadlock.
_IMPORTING = threading.Lock()


def split_uri(uri: str) -> tuple[str, str]:
    """Return the bucket, and the key or prefix within it."""
    if not (found := re.fullmatch(r"s3://([\w.-]+)(?:/(.*))?", uri)):
        raise InputError(f"{uri} is not of the form s3://BUCKET/PATH, the only URI that is known")
    return found[1], (found[2] or "").strip("/")


@cache
def client(*, patient: bool = True) -> Any:
    """Return the client. One that is not `patient` gives up within seconds, as a scrape must."""
    with _IMPORTING:
        import boto3
        from botocore.config import Config

    settings = Config(
        retries={"mode": _MODE, "total_max_attempts": _ATTEMPTS if patient else 1},
        connect_timeout=5 if patient else 2,
        read_timeout=60 if patient else 2,
        max_pool_connections=16,
    )
    try:
        return boto3.Session().client("s3", config=settings)
    except ValueError as error:
        raise InputError(f"the settings for S3 are wrong: {error}") from None


@contextmanager
def mapping_errors(uri: str) -> Iterator[None]:
    """Give S3's failures their meaning.

    A missing object is a FileNotFoundError. Only an outage is an UnreachableError, because callers
    try those again.
    """
    with _IMPORTING:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError
        from s3transfer.exceptions import RetriesExceededError  # type: ignore[import-untyped]

    try:
        yield
    except (BotoCoreError, Boto3Error, ClientError, RetriesExceededError) as error:
        code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError(2, "No such object", uri) from None
        if code == "NoSuchBucket":
            raise InputError(f"the bucket of {uri} does not exist") from None
        if isinstance(error, RetriesExceededError) or _is_outage(error):
            raise UnreachableError(f"cannot reach {uri}: {error}") from None
        hint = ". Check the credentials, and the permissions that docs/store.md lists"
        denied = code in ("AccessDenied", "403")
        raise GptclfError(f"cannot use {uri}: {error}{hint if denied else ''}") from None


def _is_outage(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        timed_out = error.response["Error"].get("Code") == "RequestTimeout"
        return timed_out or status in (408, 429) or (status >= 500 and status != 501)
    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    return isinstance(error, broken) and "CERTIFICATE_VERIFY_FAILED" not in str(error)

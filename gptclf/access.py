"""Who may ask: anyone on loopback if there are no keys, and otherwise whoever has one."""

import base64
import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from starlette.requests import Request

from gptclf.errors import InputError
from gptclf.hashing import hash_bytes
from gptclf.http_errors import ApiError

KEYS_VARIABLE = "GPTCLF_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def hash_keys(keys: Iterable[str]) -> list[str]:
    """Only hashes go to Ray, which shows an application's arguments. A comma parts two keys."""
    parts = [part.strip() for key in keys for part in key.split(",")]
    if not all(part.isascii() and part.isprintable() and part for part in parts):
        raise InputError("an API key must be ASCII, and cannot be empty")
    return [hash_bytes(part.encode()) for part in parts]


@dataclass(frozen=True)
class Access:
    hashes: tuple[str, ...] = ()
    no_auth: bool = False

    @classmethod
    def of(cls, hashes: Iterable[str], no_auth: bool) -> Self:
        """With the keys in this process's environment."""
        more = hash_keys([os.environ[KEYS_VARIABLE]] if KEYS_VARIABLE in os.environ else [])
        return cls((*hashes, *more), no_auth)

    def refusal(self, request: Request, *, basic: bool = False) -> ApiError | None:
        """With `basic`, a password counts as a key. A browser can send nothing else."""
        if self.hashes:
            given = hash_bytes(_key(request, basic))
            if not any(hmac.compare_digest(given, known) for known in self.hashes):
                return ApiError(401, "Give a valid API key, as `Authorization: Bearer KEY`")
        # By the address that the request came in on, because a Serve config chooses its own.
        elif not (self.no_auth or is_loopback((request.scope.get("server") or [""])[0])):
            return ApiError(403, f"Beyond loopback, the server needs {KEYS_VARIABLE} or no_auth")
        return None


def _key(request: Request, basic: bool) -> bytes:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if basic and scheme.lower() == "basic":
        try:
            return base64.b64decode(token).partition(b":")[2]
        except ValueError:
            return b""
    key = token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    return key.encode()

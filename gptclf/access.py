"""Who may ask the server and the exporter, and how a request is refused."""

import base64
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Self

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gptclf.errors import InputError
from gptclf.records import hash_bytes

KEYS_VARIABLE = "GPTCLF_API_KEY"
_HOST_HEADER = re.compile(r"(?:(?P<name>[a-z0-9._-]+)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::[0-9]{1,5})?")
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    """A refusal with an HTTP status. Its message never quotes the request's texts."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.headers = _HEADERS.get(status, {})


@dataclass(frozen=True)
class Access:
    hashes: tuple[str, ...] = ()  # of the API keys
    no_auth: bool = False

    @classmethod
    def of(cls, hashes: Iterable[str], no_auth: bool) -> Self:
        """Add the keys in this process's environment to those that were given."""
        more = hash_keys([os.environ[KEYS_VARIABLE]] if KEYS_VARIABLE in os.environ else [])
        return cls((*hashes, *more), no_auth)

    def refusal(self, request: Request, *, basic: bool = False) -> ApiError | None:
        """Say why a request may not use a route that is not open to all.

        With `basic`, a password counts as a key, because a browser can send nothing else.
        """
        if self.hashes:
            given = hash_bytes(_key(request, basic))
            if not any(hmac.compare_digest(given, known) for known in self.hashes):
                return ApiError(401, "Give a valid API key, as `Authorization: Bearer KEY`")
        elif not (self.no_auth or _came_on_loopback(request)):
            return ApiError(403, f"Beyond loopback, the server needs {KEYS_VARIABLE} or no_auth")
        return self.cross_site_refusal(request)

    def cross_site_refusal(self, request: Request, alias: str | None = None) -> ApiError | None:
        """Keep web pages out where loopback is the only protection.

        A page can send a request to loopback, which shows in Origin. It can also point a name of
        its own there, which shows in Host. `alias` is one more host name to accept.
        """
        if self.hashes or self.no_auth or not _came_on_loopback(request):
            return None
        # Joined, a repeated header matches nothing.
        host = ",".join(request.headers.getlist("host")).lower()
        parsed = _HOST_HEADER.fullmatch(host)
        name = parsed and (parsed["name"] or parsed["ipv6"])
        if not name or not (is_loopback(name) or name == alias):
            return ApiError(403, f"Without {KEYS_VARIABLE}, Host must be localhost or loopback")
        origins = [origin.lower() for origin in request.headers.getlist("origin")]
        if origins not in ([], [f"http://{host}"], [f"https://{host}"]):
            return ApiError(
                403, f"Without {KEYS_VARIABLE}, a request from another Origin is refused"
            )
        return None


@dataclass(frozen=True)
class Guard:
    """ASGI middleware that runs a check before every route, and answers what it refuses."""

    app: ASGIApp
    check: Callable[[Request], ApiError | None]
    refuse: Callable[[Request, ApiError], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self.check(request := Request(scope))):
            response = await self.refuse(request, refusal)
            await response(scope, receive, send)
        else:
            await self.app(scope, receive, send)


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
    """Only hashes go to Ray, which shows an application's arguments. Commas separate keys."""
    parts = [part.strip() for key in keys for part in key.split(",")]
    if not all(part.isascii() and part.isprintable() and part for part in parts):
        raise InputError("an API key must be ASCII, and cannot be empty")
    return [hash_bytes(part.encode()) for part in parts]


def _came_on_loopback(request: Request) -> bool:
    """Go by the address that the request came in on, because a Serve config chooses its own."""
    return is_loopback((request.scope.get("server") or [""])[0])


def _key(request: Request, basic: bool) -> bytes:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if basic and scheme.lower() == "basic":
        try:
            return base64.b64decode(token).partition(b":")[2]
        except ValueError:
            return b""
    key = token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    return key.encode()

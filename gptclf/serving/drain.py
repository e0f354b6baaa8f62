"""Lets a replica finish the requests in flight before it stops."""

import math
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from gptclf.http_errors import ApiError
from gptclf.serving.api import refuse

DRAIN_SECONDS = 25  # Kubernetes kills a pod 30 s after SIGTERM
_SECONDS_TO_DELIVER = 1.0  # for the last response to get through the proxy and out of its buffers


class InFlight:
    """Counts the requests that a replica is answering. It runs on the replica's event loop."""

    def __init__(self) -> None:
        self._count = 0
        self._last_ended = -math.inf
        self._draining = False

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
            elif self._draining:
                response = await refuse(Request(scope), ApiError(503, "The server is stopping"))
                response.headers.update({"Connection": "close", "Retry-After": "1"})
                await response(scope, receive, send)
            else:
                self._count += 1
                try:
                    await app(scope, receive, send)
                finally:
                    self._count -= 1
                    self._last_ended = time.monotonic()

        return counted

    def drain(self) -> bool:
        """Refuse new requests from now on, and return whether the others have been answered."""
        self._draining = True
        return not self._count and time.monotonic() - self._last_ended > _SECONDS_TO_DELIVER

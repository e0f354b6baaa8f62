"""What happens around every request: access, the body, errors, counting and draining."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gptclf.access import Access, ApiError
from gptclf.errors import OverloadedError
from gptclf.records import describe, hash_json
from gptclf.serving.protocols import Body, Route, error_response
from gptclf.serving.router import Call, Router, log_failure

MAX_BODY_BYTES = 4 * 2**20
MAX_JSON_VALUES = 2**15  # parsing and validating take time and memory for each
# Bodies that are still arriving. Ray Serve lets in 4,096 requests beyond the scheduler's queue.
MAX_UPLOADS = 2048
MAX_UPLOAD_BYTES = 128 * 2**20
SECONDS_OF_SILENCE = 30.0
_SECONDS_TO_DELIVER = 1.0  # for the last response to get through the proxy and out of its buffers
_KEY_HEADERS = ("authorization", "x-api-key")


@dataclass(frozen=True)
class Endpoint:
    """Answers one route. It is a plain ASGI application, so that it sees the end of a stream."""

    route: Route
    router: Router
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, started = Call(self.route.path), time.perf_counter()
        status = 499  # the client left, unless the whole response gets sent

        async def watched(message: Message) -> None:
            nonlocal status
            await send(message)
            # A stream that is cut off by a disconnect returns as if it had ended.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = response.status_code

        try:
            with call.cleanup:
                response = await self._answer(call, Request(scope, receive))
                await response(scope, receive, watched)
        except ClientDisconnect:
            pass
        finally:
            seconds = time.perf_counter() - started
            self.router.traffic.count_request(call.route, call.models, status, seconds)

    async def _answer(self, call: Call, request: Request) -> Response:
        try:
            if refusal := self.access.refusal(request):
                raise refusal
            call.caller = hash_json([request.headers.get(name) for name in _KEY_HEADERS])
            body = _parse(await _UPLOADS.read(request), self.route.body)
            return await self.route.handle(self.router, call, body, request)
        except ClientDisconnect:
            raise
        except ApiError as error:
            failure = error
        except OverloadedError as error:
            failure = ApiError(429, f"The server is overloaded: {error}")
        except Exception as error:
            log_failure(error, call.route)
            failure = ApiError(500, "The server failed: see its log")
        return error_response(call.route, failure)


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
                # To close a connection while its body is arriving would lose the response.
                with suppress(ApiError, ClientDisconnect):
                    await _UPLOADS.read(Request(scope, receive))
                response = error_response(scope["path"], ApiError(503, "The server is stopping"))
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


class Uploads:
    """Reads bodies. If too many are under way, the one that has been silent longest is dropped.

    So stalled clients never take all the server's places, and never keep out one that is sending.
    """

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Timeout, int] = {}  # the longest silent first
        self._bytes = 0

    async def read(self, request: Request) -> bytes:
        too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body, timer = bytearray(), asyncio.timeout(None)
        try:
            async with timer:
                self._record_progress(timer, 0)
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    self._record_progress(timer, len(body))
            return bytes(body)
        except TimeoutError:
            raise ApiError(408, "The body stopped arriving") from None
        finally:
            self._forget(timer)
            body.clear()  # an error's traceback would hold it until the next garbage collection

    def _record_progress(self, timer: asyncio.Timeout, size: int) -> None:
        self._forget(timer)
        timer.reschedule(asyncio.get_running_loop().time() + SECONDS_OF_SILENCE)
        self._sizes[timer] = size
        self._bytes += size
        while len(self._sizes) > MAX_UPLOADS or self._bytes > MAX_UPLOAD_BYTES:
            stalled = next(iter(self._sizes))
            self._forget(stalled)
            if not stalled.expired():
                stalled.reschedule(0)

    def _forget(self, timer: asyncio.Timeout) -> None:
        self._bytes -= self._sizes.pop(timer, 0)


_UPLOADS = Uploads()  # one for all routes, because they share the process's memory


def _parse(content: bytes, kind: Any) -> Body:
    """The body is JSON whatever its Content-Type says, so a plain `curl -d` works."""
    if _has_too_many_values(content):
        raise ApiError(413, f"The body has over {MAX_JSON_VALUES:,} JSON values")
    try:
        return _validator(kind).validate_json(content)
    except ValidationError as error:
        errors = error.errors(include_input=False, include_url=False, include_context=False)
        param = str(errors[0]["loc"][0])[:100] if errors[0]["loc"] else None
        raise ApiError(400, describe(errors)[:1000], param) from None


@cache
def _validator(kind: Any) -> TypeAdapter[Body]:
    return TypeAdapter(kind)


def _has_too_many_values(content: bytes) -> bool:
    """Count them without building them: a comma or an opening bracket comes before each."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_JSON_VALUES:  # a value and its key have four at most
        return True
    between_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(between_strings.count, b",[{")) > MAX_JSON_VALUES

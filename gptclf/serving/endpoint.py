"""What happens around every request to a model: access, the body, errors and counting."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from gptclf.access import Access
from gptclf.errors import OverloadedError
from gptclf.http_errors import ApiError
from gptclf.schema import describe
from gptclf.serving.limits import MAX_BODY_BYTES
from gptclf.serving.protocols.common import Body
from gptclf.serving.router import Call, Router

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    handle: Callable[[Router, Call, Any, Request], Awaitable[Response]]
    body: type[Body]
    response: Any  # its type, for the OpenAPI document
    word: Callable[[ApiError], dict[str, object]] = ApiError.for_openai


@dataclass(frozen=True)
class Endpoint:
    """A plain ASGI application, so that it also sees the end of a stream."""

    route: Route
    router: Router
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, started, status = Call(self.route.path), time.perf_counter(), 499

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
            body = _parse(await _read(request), self.route.body)
            return await self.route.handle(self.router, call, body, request)
        except ClientDisconnect:
            raise
        except ApiError as error:
            failure = error
        except OverloadedError as error:
            failure = ApiError(429, f"The server is overloaded: {error}")
        except Exception as error:  # without its message, which could quote a text
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("%s on %s:\n%s", type(error).__name__, call.route, frames)
            failure = ApiError(500, "The server failed: see its log")
        return JSONResponse(self.route.word(failure), failure.status, failure.headers)


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _parse(content: bytes, kind: type[Body]) -> Body:
    """The body is JSON whatever its Content-Type says, so a plain `curl -d` works."""
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        errors = error.errors(include_input=False, include_url=False, include_context=False)
        param = str(errors[0]["loc"][0])[:100] if errors[0]["loc"] else None
        raise ApiError(400, describe(errors)[:1000], param) from None

"""The HTTP routes."""

from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from gptclf.schema import Schema, describe
from gptclf.serving.metrics import GateCollector, ServedCollector
from gptclf.serving.protocol import MAX_BODY_BYTES, ApiError, ClassifyRequest, CompletionRequest
from gptclf.serving.router import Router

Body = TypeVar("Body", bound=Schema)


def build_api(router: Router) -> FastAPI:
    api = FastAPI(title="gptclf", openapi_url=None)
    catalog = router.catalog
    registry = CollectorRegistry()
    registry.register(GateCollector(catalog.store))
    registry.register(ServedCollector(catalog))

    @api.exception_handler(ApiError)
    @api.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        if isinstance(error, HTTPException):  # no such route, or not with that method
            error = ApiError(error.status_code, error.detail)
        return JSONResponse(error.body(), error.status)

    @api.post("/classify")
    async def classify(request: Request) -> Response:
        return _json(await router.classify(await _parse(request, ClassifyRequest)))

    @api.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return _json(await router.complete(await _parse(request, CompletionRequest)))

    @api.get("/v1/models")
    async def models() -> Response:
        data = [
            {"id": base, "object": "model", "created": 0, "owned_by": "gptclf"}
            for base in catalog.generators()
        ]
        return JSONResponse({"object": "list", "data": data})

    @api.get("/health")
    async def health() -> Response:
        return JSONResponse(
            {
                "status": "ok",
                "base": catalog.default_base,
                "classifiers": catalog.versions(),
                "refused": catalog.refused,
            }
        )

    @api.get("/metrics")
    def metrics() -> Response:  # not async: it reads the store, so it gets a thread
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return api


async def _parse(request: Request, kind: type[Body]) -> Body:
    """The body is JSON whatever its Content-Type says, so a plain `curl -d` works."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        errors = error.errors()
        param = str(errors[0]["loc"][0]) if errors[0]["loc"] else None
        raise ApiError(400, describe(errors), param) from None


def _json(response: Schema) -> Response:
    return Response(response.model_dump_json(), media_type="application/json")

"""Describes the routes that read their own bodies, which FastAPI cannot see into."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from gptclf.serving.endpoint import Route

_ERRORS = {
    "400": "Bad input",
    "401": "No valid API key",
    "404": "No such model",
    "408": "The body stopped arriving",
    "413": "Too large",
    "429": "Overloaded: see Retry-After",
}
_TEXT = {"type": "string"}
_PARAMETERS = {
    "/predict": [{"name": "model", "in": "query", "schema": _TEXT}],
    "/models/{name}": [{"name": "name", "in": "path", "required": True, "schema": _TEXT}],
}


def document(openapi: dict[str, Any], routes: Sequence[Route]) -> None:
    kinds = {kind for route in routes for kind in (route.body, route.response)}
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> dict[str, object]:
        return {"content": {"application/json": {"schema": schemas[kind, "validation"]}}}

    components = openapi.setdefault("components", {})
    components.setdefault("schemas", {}).update(shared["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    openapi["security"] = [{"key": []}, {}]
    for route in routes:
        path = route.path.replace(":path", "")
        responses = {"200": {"description": "The answer"} | content(route.response)}
        operation = {
            "summary": route.summary,
            "parameters": _PARAMETERS.get(path, []),
            "requestBody": {"required": True} | content(route.body),
            "responses": responses | {code: {"description": why} for code, why in _ERRORS.items()},
        }
        openapi["paths"][path] = {"post": operation}

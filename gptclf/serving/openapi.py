"""The OpenAPI document, and the page that shows it without any script."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment
from markupsafe import Markup
from pydantic import TypeAdapter

from gptclf.serving.protocols import Route

_ERRORS = {
    "400": "Bad input",
    "401": "No valid API key",
    "404": "No such model, or a version that has not passed the gate",
    "408": "The body stopped arriving",
    "413": "Too large",
    "422": "A text is too long, and truncation is turned off",
    "429": "Overloaded: see Retry-After",
}
_TEXT = {"type": "string"}
_PARAMETERS = {
    "/predict": [{"name": "model", "in": "query", "schema": _TEXT}],
    "/": [{"name": "model", "in": "query", "schema": _TEXT}],
    "/models/{name}": [{"name": "name", "in": "path", "required": True, "schema": _TEXT}],
}
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_CONSTRAINTS = ["default", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"]
_CONSTRAINTS += ["minLength", "maxLength", "minItems", "maxItems"]
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ info.title }} API</title>
<style>
  :root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
  body { max-width: 56rem; margin: auto; padding: 1rem }
  h3 { margin: 2rem 0 0; font-family: ui-monospace, monospace }
  table { width: 100%; border-collapse: collapse; table-layout: fixed; overflow-wrap: anywhere }
  th, td { padding: .3rem .5rem; border-top: 1px solid #8886; text-align: left }
  th { width: 30% }
</style>
<h1>{{ info.title }} {{ info.version }}</h1>
<p>Bodies are JSON. If the server has a key, send <code>Authorization: Bearer KEY</code>.
<a href="openapi.json">openapi.json</a> says all of this for programs.
<h2>Routes</h2>
{% for path, methods in paths.items() %}{% for method, route in methods.items() %}
<h3>{{ method | upper }} {{ path }}</h3>
<p>{{ route.description or route.summary }}
<table>
  {% for one in route.parameters %}
  <tr><th>{{ one.name }}, in the {{ one.in }}<td>{{ one.schema | type }}
  {% endfor %}
  {% if route.requestBody %}
  <tr><th>Body<td>{{ route.requestBody.content["application/json"].schema | type }}
  {% endif %}
  {% for status, response in route.responses.items() %}
  <tr><th>{{ status }}<td>{{ response.description }}
    {%- for body in (response.content or {}).values() %}: {{ body.schema | type }}{% endfor %}
  {% endfor %}
</table>
{% endfor %}{% endfor %}
<h2>Schemas</h2>
{% for name, schema in components.schemas | dictsort %}
<h3 id="{{ name }}">{{ name }}</h3>
<p>{{ schema.description }}
<table>
  {% for key, field in (schema.properties or {}).items() %}
  <tr><th>{{ key }}<td>{{ field | type }}{{ ". Required" if key in schema.required }}
    {%- if field.description %}. {{ field.description }}{% endif %}
  {% endfor %}
</table>
{% endfor %}
"""


def document_routes(openapi: dict[str, Any], routes: Sequence[Route]) -> None:
    """Add the routes to FastAPI's document, which leaves out plain ASGI applications."""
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
            "summary": route.handle.__doc__,
            "parameters": _PARAMETERS.get(path, []),
            "requestBody": {"required": True} | content(route.body),
            "responses": responses | {code: {"description": why} for code, why in _ERRORS.items()},
        }
        openapi["paths"][path] = {"post": operation}


def docs_page(openapi: dict[str, Any]) -> str:
    environment = Environment(autoescape=True)
    environment.filters["type"] = _describe
    return environment.from_string(_PAGE).render(openapi)


def _describe(schema: dict[str, Any]) -> Markup:
    """Put a JSON Schema into a few words, with links to the schemas that it names."""
    if "$ref" in schema:
        words = Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    elif choices := schema.get("anyOf") or schema.get("oneOf"):
        words = Markup(" or ").join(map(_describe, choices))
    elif "const" in schema or "enum" in schema:
        words = Markup(" or ").join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    elif schema.get("type") == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})]
        words = Markup("array of [{}]").format(Markup(", ").join(map(_describe, items)))
    else:
        words = Markup.escape(schema.get("type", "any"))
    notes = [f"{key} {json.dumps(schema[key])}" for key in _CONSTRAINTS if key in schema]
    return words + f" ({', '.join(notes)})" if notes else words

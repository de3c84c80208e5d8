"""The OpenAPI document, made from the operations and their structs."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from ...common.records import NewTask
from ...scheduler.service import EDITABLE
from ...scheduler.webhooks import PROOFS
from .exchange import Failure, Operation
from .routes import DELIVER, FORM, Changes

Json = dict[str, Any]

_ERRORS = {
    400: "The input is wrong. Nothing was written.",
    401: "The API key, or the proof of a webhook's secret, is missing or wrong.",
    403: "The task has rights that `api.allow` does not give, or the Host is foreign.",
    404: "There is no such task or webhook.",
    408: "The body took too long to arrive.",
    409: "The task's status does not allow this; or the wait ended first (`still_queued`), and the work stays queued.",
    413: "The body is too large.",
    429: "The webhook is past its rate. See Retry-After.",
    503: "The store or the scheduler cannot work just now, or the webhook's settings are wrong.",
}
_EVERYWHERE = (400, 401, 403, 408, 413, 503)


def document(operations: Sequence[Operation]) -> Json:
    types = [Failure, NewTask, *(kind for each in operations for kind in (each.answers, each.body) if kind)]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, found, strict=True))
    schemas[Changes] = _changes(components.pop("NewTask"))
    paths: Json = {}
    for each in operations:
        paths.setdefault(each.path, {})[each.method.lower()] = _operation(each, schemas)
    keys = {name: {"type": "apiKey", "in": "header", "name": header} for name, header in PROOFS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tickwork", "version": version("tickwork"), "description": "Times are epoch milliseconds."},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}, **keys}},
    }


def _changes(new_task: Json) -> Json:
    """The schema of a PATCH body. An absent field stays as it is, so none is required and none has a default."""
    fields = {name: new_task["properties"][name] for name in (*EDITABLE, "when")} | {"tz": {"type": "string"}}
    for schema in fields.values():
        schema.pop("default", None)
    fields["env"] = {"type": ["object", "null"], "additionalProperties": {"type": ["string", "null"]}}
    return {"type": "object", "properties": fields, "additionalProperties": False}


def _operation(operation: Operation, schemas: dict[Any, Json]) -> Json:
    media = "text/plain" if operation.answers is str else "application/json"
    responses = {operation.status: _content(HTTPStatus(operation.status).phrase, schemas[operation.answers], media)}
    for status in sorted(_EVERYWHERE + operation.errors):
        responses[status] = _content(_ERRORS[status], schemas[Failure])
    described: Json = {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__ or "",
        "parameters": _parameters(operation),
        "responses": {str(status): response for status, response in responses.items()},
    }
    if operation.path.startswith("/api/"):
        described["security"] = [{"key": []}]
    if operation.body:
        described["requestBody"] = _content("JSON.", schemas[operation.body]) | {"required": True}
    if operation is DELIVER:
        described["security"] += [{name: []} for name in PROOFS]
        described["requestBody"] = _content("What the template takes its values from.", {})
        described["requestBody"]["content"][FORM] = {"schema": {"type": "object"}}
    return described


def _parameters(operation: Operation) -> list[Json]:
    text = {"type": "string"}
    query: Json = {}
    if operation.query:
        query = msgspec.json.schema(operation.query)["$defs"][operation.query.__name__]["properties"]
    in_path = re.findall(r"\{(\w+)\}", operation.path)
    return [
        *({"name": name, "in": "path", "required": True, "schema": text} for name in in_path),
        *({"name": name, "in": "query", "schema": schema} for name, schema in query.items()),
        *({"name": name, "in": "header", "schema": text} for name in operation.headers),
    ]


def _content(description: str, schema: Json, media: str = "application/json") -> Json:
    return {"description": description, "content": {media: {"schema": schema}}}

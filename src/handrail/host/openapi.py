"""Describes and sends bodies that are msgspec values, which FastAPI cannot do by itself."""

from typing import Any

from fastapi import FastAPI, Response
from msgspec import json

from handrail.journal.events import AuditRecord, Event
from handrail.messages import Message
from handrail.runtime.records import ThreadInfo
from handrail.wire import Accepted, ErrorBody, RunView, ToolView

_REFERENCE = "#/components/schemas/{name}"
_SENT = (Accepted, RunView, ToolView, ErrorBody, Event, AuditRecord, Message, ThreadInfo)

Responses = dict[int | str, dict[str, Any]]


def encoded(value: Any) -> Response:
    return Response(json.encode(value), headers={"Cache-Control": "no-store"}, media_type="application/json")


def sends(*shapes: Any) -> Responses:
    """For a route's `responses`: its body is of one of these shapes."""
    return {200: _described("Success.", *shapes)}


def streams(description: str) -> Responses:
    return {200: {"description": description, "content": {"text/event-stream": {}}}}


def _described(description: str, *shapes: Any) -> dict[str, Any]:
    schemas = list(json.schema_components(shapes, ref_template=_REFERENCE)[0])
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


REFUSALS: Responses = {
    status: _described(description, ErrorBody)
    for status, description in {
        401: "No valid credentials.",
        403: "A capability or an agent that the caller lacks.",
        404: "No such object, or another's.",
        408: "The body took too long to arrive.",
        409: "The thread waits, the key was used with other input, the digest is wrong or the definitions changed.",
        413: "Too large.",
        422: "Malformed, or nested too deep.",
        429: "Too many requests or open streams. See Retry-After.",
        503: "The store is unavailable.",
    }.items()
}


def describe(app: FastAPI) -> None:
    """Adds the shapes, and the bearer scheme, to the app's OpenAPI document."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            components = generate().setdefault("components", {})
            components.setdefault("schemas", {}).update(json.schema_components(_SENT, ref_template=_REFERENCE)[1])
            if app.state.host.authenticate is None:
                components.setdefault("securitySchemes", {})["bearer"] = {"type": "http", "scheme": "bearer"}
                generate()["security"] = [{"bearer": []}]
        return generate()

    app.openapi = openapi  # type: ignore[method-assign]

"""A call's arguments on their way to a server, and its result on the way back."""

from base64 import b64decode
from itertools import islice
from typing import Any

import mcp_types as types
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from msgspec import DecodeError, json
from referencing import Registry

from handrail.definitions.shape import Misfit
from handrail.errors import invalid_config
from handrail.messages import Media

_MAX_PROBLEMS = 20


class SchemaArguments:
    """Parameters that a JSON Schema describes."""

    def __init__(self, schema: dict[str, Any], owner: str) -> None:
        self.schema = {"properties": {}, **schema}
        try:
            validator = validator_for(schema, Draft202012Validator)
            validator.check_schema(schema)
        except SchemaError, RecursionError, TypeError, AttributeError:
            raise invalid_config(f"{owner}: its input schema is not valid JSON Schema; leave the tool out") from None
        # With an empty registry, a `$ref` in the server's schema cannot make this process fetch an address.
        self._validator = validator(schema, registry=Registry())

    def parse(self, json_text: str) -> dict[str, Any]:
        try:
            arguments = json.decode(json_text, type=dict[str, Any])
        except DecodeError, RecursionError:
            raise Misfit(["they must be one JSON object"]) from None
        if errors := list(islice(self._validator.iter_errors(arguments), _MAX_PROBLEMS)):
            raise Misfit([f"{error.json_path:.200}: {error.message:.300}" for error in errors])
        return arguments


def result_text(result: types.CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))


def result_value(result: types.CallToolResult) -> Any:
    """Structured content stands in for the text that repeats it, so that a contract's `Check` gets a value."""
    parts = [_part(block) for block in result.content]
    media = [part for part in parts if isinstance(part, Media)]
    value = result.structured_content
    if value is None:
        value = "\n".join(part for part in parts if isinstance(part, str))
    elif isinstance(value, dict) and value.keys() == {"result"}:
        value = value["result"]  # How the SDK's servers wrap a value that is not an object.
    return [value, *media] if media else value


def _part(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return Media(block.mime_type, b64decode(block.data))
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    return Media(resource.mime_type or "application/octet-stream", b64decode(resource.blob))

"""Users' types at the boundary with a model: a JSON Schema going out, a validated value coming in."""

from functools import cached_property
from typing import Any, TypeAliasType

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from handrail.errors import invalid_config
from handrail.messages import storable

_MAX_PROBLEMS = 20


class Misfit(Exception):
    """A value does not have its shape. Each problem starts with the field's path."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class _UntitledSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Shape:
    """A type that pydantic can validate."""

    def __init__(self, annotation: Any, owner: str) -> None:
        self.annotation = annotation
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema: dict[str, Any] = self._adapter.json_schema(schema_generator=_UntitledSchema)
        except (PydanticUserError, TypeError, NameError) as error:
            cause = str(error).partition(". ")[0]
            raise invalid_config(f"{owner}: {cause}; use a type that pydantic can describe as JSON") from error
        self.schema.pop("title", None)

    @cached_property
    def is_record(self) -> bool:
        """Whether its fields can be a call's arguments as they stand."""
        return "properties" in self.schema

    def parse(self, json_text: str) -> Any:
        try:
            return self._adapter.validate_json(json_text)
        except ValidationError as error:
            found = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            raise Misfit([_problem(item["loc"], item["msg"]) for item in found]) from None

    def admits(self, value: Any) -> bool:
        """Whether a value is of this type as it stands, with no conversion."""
        try:
            self._adapter.validate_python(value, strict=True)
        except ValidationError:
            return False
        return True


def unaliased(annotation: Any) -> Any:
    """What a `type` statement's name stands for."""
    return unaliased(annotation.__value__) if isinstance(annotation, TypeAliasType) else annotation


def _problem(path: tuple[int | str, ...], message: str) -> str:
    return f"{'.'.join(map(str, path))[:200]}: {message}" if path else message


def json_text(value: Any) -> str:
    """Any value that pydantic can serialise, as JSON. Raises ValueError for another."""
    try:
        return to_json(value, by_alias=True, inf_nan_mode="null").decode()
    except ValueError as error:
        if "surrogate" not in str(error):
            raise
        return to_json(_without_surrogates(value), by_alias=True, inf_nan_mode="null").decode()


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    fields = value if isinstance(value, dict | frozendict) else getattr(value, "__dict__", None)
    if not fields:
        return value
    return {_without_surrogates(key): _without_surrogates(item) for key, item in fields.items()}

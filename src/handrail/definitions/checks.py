"""Checks that every definition shares."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from handrail.errors import invalid_config

MAX_TOOL_NAME = 128
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise invalid_config(f"{kind} name {name!r}: start with a letter, then use letters, digits, '_', '.' or '-'")
    if len(name) > MAX_TOOL_NAME:
        raise invalid_config(f"{kind} name {name[:40]!r}...: use at most {MAX_TOOL_NAME} characters")


def check_type(owner: str, field: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise invalid_config(f"{owner}: {field} must be {wanted}, not {type(value).__name__}")


def check_function(owner: str, field: str, value: object) -> None:
    if value is not None and not callable(value):
        raise invalid_config(f"{owner}: {field} must be a function, not {type(value).__name__}")


def check_count(owner: str, field: str, value: object, least: int = 0, most: int = 2**53) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise invalid_config(f"{owner}: {field} must be a whole number from {least} to {most:,}, not {value!r}")


def check_seconds(owner: str, field: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise invalid_config(f"{owner}: {field} must be a number of seconds above 0, not {value!r}")


def listed(owner: str, field: str, values: Any, kind: Any = str, wanted: str = "strings") -> tuple[Any, ...]:
    """A copy of a list, so that the caller cannot change a definition afterwards."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise invalid_config(f"{owner}: {field} must be a list of {wanted}; put the value in [brackets]")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            raise invalid_config(f"{owner}: {field} takes {wanted}, not {getattr(item, '__name__', item)!r}")
    return items


def settle(definition: object, **fields: object) -> None:
    """Sets fields of a frozen definition while it is being made."""
    for name, value in fields.items():
        object.__setattr__(definition, name, value)

"""Every error that Handrail raises, and those that an application raises to it."""

import shlex
import sys
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal
lazy from difflib import get_close_matches

Code = Literal[
    "INVALID_CONFIG",
    "INVALID_INPUT",
    "INVALID_OUTPUT",
    "PERMISSION_DENIED",
    "HANDOFF_REJECTED",
    "GUARD_BLOCKED",
    "BUDGET_EXCEEDED",
    "LIMIT_EXCEEDED",
    "TIMEOUT",
    "MODEL_FAILED",
    "DEFINITION_CHANGED",
    "CONFLICT",
    "NOT_FOUND",
    "STORAGE_UNAVAILABLE",
]
Reason = Literal["invalid", "stale", "unauthorized"]


class HandrailError(Exception):
    """The base of every error. `message` is safe to show: it holds no secret and no foreign exception text."""

    def __init__(self, code: Code, message: str, reason: Reason | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.code!r}, {self.message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return HandrailError, (self.code, self.message, self.reason)


class Blocked(HandrailError):
    """Raised by a guard or a `before_` hook to end the run with GUARD_BLOCKED."""

    def __init__(self, reason: str) -> None:
        super().__init__("GUARD_BLOCKED", str(reason))


class ToolError(HandrailError):
    """Raised by a tool to say that nothing happened. The model is shown the message."""

    def __init__(self, message: str) -> None:
        super().__init__("INVALID_INPUT", str(message))


class ModelError(HandrailError):
    """Raised by a model that has given up. `billed` says that the provider may have charged for the attempt."""

    def __init__(self, message: str, *, billed: bool = False) -> None:
        super().__init__("MODEL_FAILED", message)
        self.billed = billed


def invalid_config(message: str) -> HandrailError:
    return HandrailError("INVALID_CONFIG", message)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about a name that does not exist: the nearest one that does."""
    nearest = get_close_matches(wrong[:200], list(known), n=1, cutoff=0.0)
    return f'; did you mean "{nearest[0]}"?' if nearest else ""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports of an extra, so that a missing one gives the command that installs it."""
    try:
        yield
    except ImportError as error:
        # This interpreter's pip finds Handrail installed, however it got there, and adds only the extra's libraries.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"handrail[{extra}]"])
        raise invalid_config(f"{purpose} needs the extra handrail[{extra}]: run {command}") from error


async def if_found[T](reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except HandrailError as error:
        if error.code != "NOT_FOUND":
            raise
        return None

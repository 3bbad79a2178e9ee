"""History filters as values, so that a journal can record which one was applied."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct


class _Filter(Struct, frozen=True, omit_defaults=True, tag_field="filter"):
    pass


class LastTurns(_Filter, frozen=True, tag="last_turns"):
    count: int

    def __str__(self) -> str:
        return f"last_turns({self.count})"


class WithoutTools(_Filter, frozen=True, tag="without_tools"):
    keep_current: bool = False

    def __str__(self) -> str:
        return "without_tools(keep_current=True)" if self.keep_current else "without_tools()"


class Redact(_Filter, frozen=True, tag="redact"):
    """With no patterns it stands for the common shapes of credentials."""

    patterns: tuple[str, ...] = ()

    def __str__(self) -> str:
        # A pattern may spell out the very secret that it hides.
        count = len(self.patterns)
        return f"redact({count} pattern{'s' * (count > 1)})" if count else "redact()"


Filter = Literal["full", "reference", "none"] | LastTurns | WithoutTools | Redact | Callable[..., Any]
History = Filter | Sequence[Filter]

"""Filters for `Handoff(history=...)`: what of a conversation crosses an edge."""

import re

from handrail.definitions.checks import check_count, check_type
from handrail.definitions.filters import LastTurns, Redact, WithoutTools
from handrail.errors import invalid_config
from handrail.history.exchange import Exchange

__all__ = ["Exchange", "last_turns", "redact", "without_tools"]

_INLINE_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}


def last_turns(n: int) -> LastTurns:
    """Keeps the newest `n` turns, the current one among them."""
    check_count("last_turns", "n", n)
    return LastTurns(n)


def without_tools(keep_current: bool = False) -> WithoutTools:
    """Drops tool calls and their results, or with `keep_current` only those of earlier turns."""
    return WithoutTools(bool(keep_current))


def redact(*patterns: str | re.Pattern[str]) -> Redact:
    """Hides what matches these regular expressions, or with none the common shapes of credentials."""
    return Redact(tuple(map(_source, patterns)))


def _source(pattern: str | re.Pattern[str]) -> str:
    check_type("redact", "each pattern", pattern, str | re.Pattern, "a regular expression")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise invalid_config(f"redact: a pattern is no regular expression ({error}); re.escape() plain text") from None
    flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if compiled.flags & flag)
    return f"(?{flags}){compiled.pattern}" if flags else compiled.pattern

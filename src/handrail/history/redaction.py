"""Hiding text from an agent."""

import re
from collections.abc import Callable
from functools import lru_cache

from handrail.definitions.filters import Redact
from handrail.history.credentials import redact_credentials
from handrail.history.exchange import map_json_text, map_text
from handrail.messages import Message

Redactions = tuple[Redact, ...]
MARK = "[redacted]"


def merged(held: Redactions, added: Redactions) -> Redactions:
    return tuple(dict.fromkeys((*held, *added))) if added else held


def redacted(message: Message, redactions: Redactions) -> Message:
    return map_text(message, _redactor(redactions)) if redactions else message


def redacted_text(text: str, redactions: Redactions) -> str:
    return map_json_text(text, _redactor(redactions)) if redactions else text


@lru_cache(maxsize=256)
def _redactor(redactions: Redactions) -> Callable[[str], str]:
    patterns = [re.compile(pattern) for each in redactions for pattern in each.patterns]
    credentials = any(not each.patterns for each in redactions)

    def redact(text: str) -> str:
        for pattern in patterns:
            text = pattern.sub(_mark, text)
        return redact_credentials(text) if credentials else text

    return redact


def _mark(match: re.Match[str]) -> str:
    return MARK if match[0] else ""

"""Hiding text from an agent, however the text is spelt: as it is, or escaped for JSON, a URL or reference material."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any
from urllib.parse import unquote

from msgspec import json
from msgspec.structs import replace

from handrail.definitions.filters import Redact
from handrail.history.credentials import REDACTED, is_secret_name, redact_credentials
from handrail.messages import Media, Message, ToolCall

Redactions = tuple[Redact, ...]
# Messages already redacted, so that an edge that is crossed at every turn searches only what is new.
Memo = dict[Redact, dict[Message, Message]]
_Span = tuple[int, int]

# Kinds of escape are undone one at a time, since a secret may itself look like another kind. What each costs of the
# depth bounds the search: JSON is often nested, and the others seldom.
_DEPTH = 7
_ESCAPES = (
    (re.compile(r"""\\(?:["'\\/bfnrt]|u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*+)"""), 1),
    (re.compile("&lt;"), 3),
    (re.compile("%[0-9a-fA-F]{2}(?:%[0-9a-fA-F]{2})*+"), 3),
)
_ANY_ESCAPE = re.compile("|".join(kind.pattern for kind, _ in _ESCAPES))
_SINGLE_ESCAPES = {"&lt;": "<"} | {f"\\{a}": b for a, b in zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True)}
_TEXT_TYPE = re.compile(r"text/|application/(?:.*\+)?(?:json|xml|yaml)\b")


def merged(held: Redactions, added: Redactions) -> Redactions:
    return tuple(dict.fromkeys((*held, *added))) if added else held


def redacted(message: Message, redactions: Redactions) -> Message:
    """The same object if it holds nothing to hide."""
    return _redactor(redactions).message(message) if redactions else message


def all_redacted(messages: Iterable[Message], redaction: Redact, memo: Memo) -> list[Message]:
    done, redact = memo.setdefault(redaction, {}), _redactor((redaction,)).message
    return [done.get(message) or done.setdefault(message, redact(message)) for message in messages]


def redacted_text(text: str, redactions: Redactions) -> str:
    return _redactor(redactions).text(text) if redactions else text


class _Redactor:
    def __init__(self, redactions: Redactions) -> None:
        self._patterns = [re.compile(pattern) for each in redactions for pattern in each.patterns]
        self._credentials = any(not each.patterns for each in redactions)

    def message(self, message: Message) -> Message:
        content = self.text(message.content)
        calls = tuple(ToolCall(call.name, self.text(call.arguments), call.id) for call in message.calls)
        media = []
        for item in message.media:
            if item.url and self._plain(item.url) != item.url:
                # Part of an address fetches nothing, and the provider would fail the request.
                content = f"{content}\n[Left out, since its address is hidden: {item.media_type}]".lstrip()
            else:
                media.append(self._file(item))
        if (content, calls, tuple(media)) == (message.content, message.calls, message.media):
            return message
        return replace(message, content=content, calls=calls, media=tuple(media))

    def text(self, text: str) -> str:
        """JSON is redacted value by value, so that it stays JSON."""
        if not text.startswith(("{", "[")):
            return self._plain(text)
        try:
            value = json.decode(text)
            hidden = self._value(value)
        except ValueError, RecursionError:
            return self._plain(text)
        # A pattern may span a key and its value, so the whole gets a pass of its own.
        return self._plain(text if hidden == value else json.encode(hidden).decode(), after_values=True)

    def _file(self, item: Media) -> Media:
        data = item.data
        if data and _TEXT_TYPE.match(item.media_type):
            data = self._plain(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return replace(item, data=data, name=item.name and self._plain(item.name))

    def _value(self, value: Any, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                self._plain(key): self._value(item, self._credentials and is_secret_name(key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, is_secret) for item in value]
        if value is None or value == "" or isinstance(value, bool):
            return value
        if is_secret:
            return REDACTED
        hidden = self.text(written := str(value))
        return value if hidden == written else hidden

    def _plain(self, text: str, after_values: bool = False) -> str:
        # Large JSON comes here once for each key and value, and nearly all of them are clean.
        if self._patterns and (_ANY_ESCAPE.search(text) or any(pattern.search(text) for pattern in self._patterns)):
            text = self._without_matches(text, after_values)
        return redact_credentials(text) if self._credentials else text

    def _without_matches(self, text: str, after_values: bool) -> str:
        # Every pattern sees the same text, so that none cuts into what a longer one would have hidden.
        spans = sorted(span for span in self._spans(text, _DEPTH, set()) if not _is_hidden(text, span, after_values))
        pieces: list[str] = []
        copied = 0
        for start, end in spans:
            if start >= copied:
                pieces += (text[copied:start], REDACTED)
            copied = max(copied, end)
        return "".join(pieces) + text[copied:]

    def _spans(self, text: str, depth: int, searched: set[str]) -> list[_Span]:
        if text in searched:
            return []
        searched.add(text)
        spans = [found.span() for pattern in self._patterns for found in pattern.finditer(text) if found[0]]
        for kind, cost in _ESCAPES:
            if cost <= depth and (deeper := self._spans(kind.sub(_unescape, text), depth - cost, searched)):
                spans += map(_Escapes(kind, text).source_of, deeper)
        return spans


_redactor = lru_cache(maxsize=256)(_Redactor)


def _is_hidden(text: str, span: _Span, after_values: bool) -> bool:
    """Whether a match is only of an earlier mark. Text is redacted at every edge, and must not grow each time."""
    start, end = span
    if after_values and text.startswith(f'{REDACTED}"', start):
        return True
    return text.find(REDACTED, max(end - len(REDACTED), 0), start + len(REDACTED)) >= 0


class _Escapes:
    """Leads from positions in a text's unescaped form back to the text."""

    def __init__(self, kind: re.Pattern[str], source: str) -> None:
        # For each escape: where its characters start and end once unescaped, and where it does in the source.
        self._places = [(0, 0, 0, 0)]
        for found in kind.finditer(source):
            _, end, _, source_end = self._places[-1]
            start = end + found.start() - source_end
            self._places.append((start, start + len(_unescape(found)), *found.span()))

    def source_of(self, span: _Span) -> _Span:
        return self._source_of_character(span[0])[0], self._source_of_character(span[1] - 1)[1]

    def _source_of_character(self, index: int) -> _Span:
        _, end, source_start, source_end = self._places[bisect_right(self._places, index, key=itemgetter(0)) - 1]
        return (source_start, source_end) if index < end else (source_end + index - end, source_end + index - end + 1)


def _unescape(found: re.Match[str]) -> str:
    escape = found[0]
    if escape in _SINGLE_ESCAPES:
        return _SINGLE_ESCAPES[escape]
    if escape.startswith("%"):
        return unquote(escape)
    return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")

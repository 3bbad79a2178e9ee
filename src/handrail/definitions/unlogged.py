"""Keeps a key that stands in a peer's address out of the logs of the libraries that call it.

Webhooks and MCP servers are commonly given out as addresses that are themselves the secret. Clients log what they
call, whole or in pieces, and again in redirects and tracebacks, so it is the key's own text that is looked for.
"""

import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit

# Shorter parts are such as "v1" and "mcp", and too short to be a secret.
_MIN_KEY_CHARACTERS = 8
_LIBRARIES = re.compile(r"handrail|httpx|httpcore|urllib3|openai|anthropic|botocore|google|mistralai|mcp|a2a")

_keys: set[str] = set()


def keep_out_of_logs(url: str) -> None:
    """From now on, each part of its path or query that is long enough to be a key is logged as ***."""
    if keys := set(_possible_keys(url)) - _keys:
        _keys.update(keys)
        _pattern.cache_clear()
        _start_masking()


def _possible_keys(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    for part in (*parts.path.split("/"), *(pair.split("=", 1)[-1] for pair in parts.query.split("&"))):
        if len(part) >= _MIN_KEY_CHARACTERS:
            yield from (part, unquote(part), quote(unquote(part), safe=""), quote(part, safe="%!$&'()*+,;=:@/?"))


@cache
def _pattern() -> re.Pattern[str]:
    # Only where it stands as in an address: a path may well hold an agent's name, which the log needs elsewhere.
    return re.compile(f"(?<=[/?&=])(?:{'|'.join(map(re.escape, sorted(_keys, key=len, reverse=True)))})")


@cache
def _start_masking() -> None:
    """A logger's filters miss the records of those below it, so this is done where records are made."""
    make_record = logging.getLogRecordFactory()

    def make_masked_record(*fields: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*fields, **named)
        if _LIBRARIES.match(record.name or ""):
            _mask(record, _pattern())
        return record

    logging.setLogRecordFactory(make_masked_record)


def _mask(record: logging.LogRecord, key: re.Pattern[str]) -> None:
    if key.search(message := record.getMessage()):
        record.msg, record.args = key.sub("***", message), ()
    if record.exc_info and key.search(trace := logging.Formatter().formatException(record.exc_info)):
        record.exc_info, record.exc_text = None, key.sub("***", trace)

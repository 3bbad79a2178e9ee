"""Values as people read them, and the templates that lay them out. Everything is escaped as it goes in."""

import json
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from handrail.authority.drawing import edge_terms, tool_terms

# Of a tool's arguments or result in a timeline. A call that waits for approval is never cut short.
_SHOWN_CHARACTERS = 20_000
_ONE_LINE = 72
# Fillers and variation selectors, which Python calls printable though they draw nothing.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def address(page: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{page}?{given}" if given else page


def money(micros: int | None) -> str:
    if micros is None:
        return "unknown"
    return f"${micros / 1e6:,.{2 if micros == 0 or micros >= 1e6 else 4 if micros >= 100 else 6}f}"


def exact(value: Any) -> str:
    """As JSON, so that 5 and "5" differ, and with characters that hide or reorder text spelt out."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _ONE_LINE:
        text = json.dumps(value, ensure_ascii=False, indent=2)
    return "".join(each if _is_visible(each) else json.dumps(each)[1:-1] for each in text)


def _is_visible(character: str) -> bool:
    return character == "\n" or (character.isprintable() and not _BLANK.match(character))


def readable(text: str) -> str:
    """A tool's arguments or result, indented if they are JSON."""
    if (left_out := len(text) - _SHOWN_CHARACTERS) > 0:
        return f"{text[:_SHOWN_CHARACTERS]}\n… and {left_out:,} more characters"
    try:
        return exact(json.loads(text)) if text.startswith(("{", "[")) else text
    except ValueError, RecursionError:
        return text


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals |= {"address": address, "edge_terms": edge_terms, "tool_terms": tool_terms}
templates.filters |= {
    "money": money,
    "exact": exact,
    "readable": readable,
    "utc": lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
}

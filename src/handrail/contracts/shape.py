"""Reads untrusted input as a packet, and says everything that is wrong with its shape.

msgspec judges a sound packet at speed but stops at the first fault. Only then are the same annotations walked
field by field, to list every fault and to keep the parts that are sound.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import msgspec

from handrail.contracts.packet import MAX_ITEMS, MAX_PACKET_BYTES, Packet
from handrail.errors import suggestion

# Indentation and UTF-16 make a file larger than the packet in it, and must not change the verdict.
MAX_SOURCE_BYTES = 16 * MAX_PACKET_BYTES
_TOO_LARGE = f"$: the packet is too large; keep it within {MAX_PACKET_BYTES} bytes, and cite long material as evidence"
_TOO_DEEP = "$: the packet is nested too deeply; send one JSON object with the packet's fields"
_REPEATED = sentinel("_REPEATED")
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Packet).decode


def read_shape(source: object, *, decoded: bool = False) -> tuple[Any, list[str]]:
    """A `Packet` and no problems, or the problems and what is left of it, with None for each unsound part.

    `decoded` promises that the source holds only what a JSON decoder gives.
    """
    if isinstance(source, (str, bytes, bytearray)):
        source, problems = parse_json(source)
        if problems:
            return None, problems
    try:
        given = msgspec.convert(source, Packet)
        encoded = _encode(given)
        if len(encoded) > MAX_PACKET_BYTES:
            return None, [_TOO_LARGE]
        if decoded:
            return given, []
        # msgspec trusts a struct that is already built, so it takes the trip through JSON to check one.
        packet = _decode(encoded)
        if packet == given:
            return packet, []
    except Exception:  # A value from Python can fail in any way, and each is a problem with the packet.
        packet = None
    problems = []
    remains = _salvage(source, _packet_type(), "$", problems)
    if len(problems) > MAX_ITEMS:
        return None, [*problems[:MAX_ITEMS], "$: has too many problems to list; write the packet afresh"]
    if packet is None and not problems:
        problems.append("$: the packet must hold only plain JSON values")
    return (remains if problems else packet), problems


def quoted(text: object) -> str:
    """Foreign text as it may stand in a problem: short, on one line, and inert in a terminal."""
    whole = str(text)
    shown = whole if len(whole) <= 200 else whole[:200] + "..."
    return json.dumps(shown, ensure_ascii=not shown.isprintable())


def all_quoted(names: Iterable[object]) -> str:
    return ", ".join(map(quoted, names))


def parse_json(source: str | bytes | bytearray) -> tuple[object, list[str]]:
    """What a packet's text holds, for `read_shape` to check, or the problem that keeps it from being read."""
    if len(source) > MAX_SOURCE_BYTES:
        return None, [_TOO_LARGE]
    try:
        text = source.removeprefix("\ufeff") if isinstance(source, str) else source
        return json.loads(text, object_pairs_hook=_mark_repeats), []
    except RecursionError:
        return None, [_TOO_DEEP]
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        return None, [f"$: the packet is not JSON ({cause}); send one JSON object and nothing else"]
    except UnicodeDecodeError:
        return None, ["$: the packet is not UTF-8 or UTF-16 text; save it as UTF-8"]
    except ValueError:
        return None, ["$: the packet holds a number that is too long to read; remove it"]


def _mark_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    # Parsers disagree on which of two values wins, so neither may.
    fields: dict[str, object] = {}
    for name, value in pairs:
        fields[name] = _REPEATED if name in fields else value
    return fields


@cache
def _packet_type() -> Any:
    return msgspec.inspect.type_info(Packet)


def _salvage(value: Any, expected: Any, path: str, problems: list[str]) -> Any:
    match expected:
        case _ if len(problems) > MAX_ITEMS:
            return None
        case _ if value is _REPEATED:
            problems.append(f"{path}: is given more than once; give it once")
            return None
        case msgspec.inspect.StructType() if isinstance(value, (Mapping, expected.cls)):
            return _salvage_object(value, expected, path, problems)
        case msgspec.inspect.VarTupleType() if isinstance(value, (list, tuple, set, frozenset)):
            if len(value) > MAX_ITEMS:
                problems.append(f"{path}: has {len(value)} items; give at most {MAX_ITEMS}")
                return None
            if len(value) >= (expected.min_length or 0):
                return tuple(_salvage(v, expected.item_type, f"{path}[{i}]", problems) for i, v in enumerate(value))
        case _ if _fits(value, expected):
            if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
                problems.append(f"{path}: holds half of a Unicode surrogate pair; write the whole character")
                return None
            return value
    problems.append(f"{path}: must be {_wanted(expected)}, not {_found(value)}")
    return None


def _salvage_object(value: Any, expected: Any, path: str, problems: list[str]) -> Any:
    fields = {field.encode_name: field for field in expected.fields}
    if not isinstance(value, Mapping):
        value = {name: getattr(value, field.name) for name, field in fields.items()}
    if len(value) > MAX_ITEMS:
        problems.append(f"{path}: has {len(value)} fields; give only {all_quoted(fields)}")
        return None
    parts = dict.fromkeys(field.name for field in expected.fields)
    for name, field in fields.items():
        if name in value:
            parts[field.name] = _salvage(value[name], field.type, f"{path}.{name}", problems)
        elif field.required:
            problems.append(f"{path}.{name}: is missing; add it as {_wanted(field.type)}")
    absent = [name for name, field in fields.items() if name not in value and field.required]
    for name in value:
        if name not in fields:
            label = name if isinstance(name, str) else type(name).__name__
            step = f".{label}" if len(label) <= 64 and label.isidentifier() else f"[{quoted(label)}]"
            problems.append(f"{path}{step}: is not a known field{suggestion(label[:32], absent) or '; remove it'}")
    return expected.cls(**parts)


def _fits(value: object, expected: Any) -> bool:
    match expected:
        case msgspec.inspect.UnionType():
            return any(_fits(value, option) for option in expected.types)
        case msgspec.inspect.LiteralType():
            # Python holds True and 1.0 equal to 1.
            return any(type(value) is type(option) and value == option for option in expected.values)
        case msgspec.inspect.StrType():
            return isinstance(value, str) and re.search(expected.pattern or "", value) is not None
    return value is None and isinstance(expected, msgspec.inspect.NoneType)


def _wanted(expected: Any) -> str:
    match expected:
        case msgspec.inspect.UnionType():
            return " or ".join(map(_wanted, expected.types))
        case msgspec.inspect.LiteralType():
            return " or ".join(map(json.dumps, expected.values))
        case msgspec.inspect.StructType():
            return "{" + ", ".join(f'"{f.encode_name}": {_wanted(f.type)}' for f in expected.fields if f.required) + "}"
        case msgspec.inspect.VarTupleType():
            return (
                f"a list{' of at least one item' if expected.min_length else ''} like [{_wanted(expected.item_type)}]"
            )
        case msgspec.inspect.StrType():
            return "a non-empty string"
    return "null"


def _found(value: object) -> str:
    """Names a wrong value without repeating text, which could be long or secret."""
    match value:
        case None | bool():
            return json.dumps(value)
        case int() | float():
            return f"the number {value}" if abs(value) < 1000 else "a number"
        case str():
            return "the string given" if value.strip() else "a blank string"
        case list() | tuple():
            return "a list" if value else "an empty list"
        case Mapping():
            return "an object"
    return f"a Python {type(value).__name__}"

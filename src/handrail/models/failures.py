"""Why an attempt failed, in Handrail's own words: a provider's may quote a key or the conversation."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from time import time

log = logging.getLogger("handrail.models")

# Not every client says what its key is, so any long word with a digit in it is taken for one.
_LONG_WORD = re.compile(r"[\w+/=-]{20,}")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|input is too long", re.IGNORECASE)


@dataclass(eq=False)
class Failure(Exception):
    """One failed attempt. `problem` follows the model's name in a sentence; `wait` is the server's Retry-After.

    `of_content` says that something in the request, such as a file, may be the cause.
    """

    problem: str
    retry: bool = False
    billed: bool = False
    wait: float | None = None
    of_content: bool = False


def unreachable(server: str) -> Failure:
    return Failure(f"could not be reached at {server}; check the address and that the server is up", retry=True)


def broken_off() -> Failure:
    return Failure("broke off its reply", retry=True, billed=True)


def unreadable() -> Failure:
    return Failure("sent a reply that is not in its API's form; check the address", retry=True, billed=True)


def truncated() -> Failure:
    advice = "raise \"max_tokens\" in the agent's settings, or the server's context size"
    return Failure(f"ran out of tokens before the end of its reply; {advice}", billed=True)


def refused() -> Failure:
    return Failure("refused to answer, or its provider's content filter withheld the reply", billed=True)


def denied(status: int) -> Failure:
    # Gemini answers 403 to the address of a file that has expired.
    return Failure(
        f"was denied access (HTTP {status}); check the API key and what it may use", of_content=status == 403
    )


def out_of_credit(status: int) -> Failure:
    return Failure(f"has no credit or quota left (HTTP {status}); check the account's billing")


def too_long(status: int) -> Failure:
    advice = 'set "context_window" in the agent\'s settings, so that history is fitted to it'
    return Failure(f"was sent more than its context window holds (HTTP {status}); {advice}", of_content=True)


def busy(status: int, wait: float | None) -> Failure:
    problem = "is rate limited" if status == 429 else "is unavailable"
    return Failure(f"{problem} (HTTP {status})", retry=True, wait=wait, of_content=status == 500)


def http_failure(status: int, wait: float | None, body: object, keys: Iterable[object]) -> Failure:
    """`keys` are kept out of the log, which gets the provider's explanation of a request that it found wrong."""
    if status in (401, 403):
        return denied(status)
    explanation = str(body)
    if status == 402 or "insufficient_quota" in explanation:
        return out_of_credit(status)
    if status == 413 or (status != 429 and _TOO_LONG.search(explanation)):
        return too_long(status)
    if status == 500:  # Local servers answer so to a request that their model or its template cannot take.
        log_explanation(explanation, keys)
    if status in (408, 409, 429) or status >= 500:
        return busy(status, wait)
    if status == 404:
        return Failure("was not found (HTTP 404); check the model's name and the address, which often ends in /v1")
    log_explanation(explanation, keys)
    return Failure(f'rejected the request (HTTP {status}); the log "{log.name}" has the reason', of_content=True)


def log_explanation(explanation: str, keys: Iterable[object]) -> None:
    for key in keys:
        if isinstance(key, str) and key:
            explanation = explanation.replace(key, "[key]")
    masked = _LONG_WORD.sub(lambda word: "[key]" if re.search(r"\d", word[0]) else word[0], explanation[:2000])
    log.warning("A model request failed: %r", masked)


def retry_after(headers: Mapping[str, str]) -> float | None:
    for header, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(header, "")):
            return float(value) * seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(0.0, mktime_tz(date) - time())
    return None

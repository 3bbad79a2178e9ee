"""Checks of a peer's address and headers. Either may hold a secret, so no error repeats them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from handrail.definitions.checks import check_type
from handrail.errors import invalid_config

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def checked_url(owner: str, url: str) -> str:
    check_type(owner, "url", url, str, "text")
    with suppress(ValueError):
        parts = urlsplit(url := url.strip())
        if parts.username is not None:
            raise invalid_config(f"{owner}: a url is logged, so it cannot hold a password; use headers=")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return url
    raise invalid_config(f"{owner}: url must be a whole address that starts with https:// or http://")


def checked_headers(owner: str, headers: Mapping[str, str] | None) -> dict[str, str]:
    """A copy, without the line ending that a secret read from a file often has."""
    check_type(owner, "headers", headers, Mapping | None, "a dict")
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise invalid_config(f"{owner}: each key of headers must be a header's name alone")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise invalid_config(f"{owner}: the header {name} must be one line of ASCII text")
    return {name: value.strip() for name, value in (headers or {}).items()}

"""Checks of a peer's address and headers. Either may hold a secret, so no error repeats them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from handrail.definitions.checks import check_type
from handrail.definitions.unlogged import keep_out_of_logs
from handrail.errors import invalid_config

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def address_and_login(what: str, url: str) -> tuple[str, tuple[str, str] | None]:
    """HTTP clients log each address that they call, so a user's name and password are taken out of it,
    and any key in its path or query is masked there."""
    with suppress(ValueError):
        parts = urlsplit(url := url.strip() if isinstance(url, str) else "")
        is_one_word = url.isprintable() and " " not in url
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_one_word:
            keep_out_of_logs(url)
            if parts.username is None:
                return url, None
            login = unquote(parts.username), unquote(parts.password or "")
            return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), login
    raise invalid_config(f"{what} must be a whole address that starts with https:// or http://")


def base_and_query(url: str) -> tuple[str, str]:
    """A client adds its own path at the very end of a base address, so a query must be added after that."""
    parts = urlsplit(url)
    return parts._replace(query="", fragment="").geturl(), parts.query


def checked_url(owner: str, url: str) -> str:
    """The address of a peer whose credentials are given as headers."""
    address, login = address_and_login(f"{owner}: url", url)
    if login:
        raise invalid_config(f"{owner}: a url cannot hold a password; use headers=")
    return address


def checked_headers(owner: str, headers: Mapping[str, str] | None) -> dict[str, str]:
    """A copy, without the line ending that a secret read from a file often has."""
    check_type(owner, "headers", headers, Mapping | None, "a dict")
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise invalid_config(f"{owner}: each key of headers must be a header's name alone")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise invalid_config(f"{owner}: the header {name} must be one line of ASCII text")
    return {name: value.strip() for name, value in (headers or {}).items()}

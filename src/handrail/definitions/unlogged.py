"""Keeps a key that stands in a peer's address out of the logs of the libraries that call it.

Webhooks and MCP servers are commonly given out as addresses that are themselves the secret, and HTTP clients log
each address that they call.
"""

import logging
import re
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

# A logger's filters do not see the records of those below it, so each is named in full.
_LOGGERS = ("httpx", "httpx2", "openai._base_client", "mcp.client.streamable_http", "a2a.client.card_resolver")
_ADDRESS = re.compile(r'https?://[^\s"]+', re.IGNORECASE)

# By server: how many parts at the start of a path were given in its address.
_hidden_parts: dict[tuple[bytes, int], int] = {}


def keep_out_of_logs(url: str) -> None:
    """From now on its path and any query are logged as ***. What a client adds to the path is still shown."""
    parts = urlsplit(url)
    depth = parts.path.rstrip("/").count("/")
    if depth or parts.query:
        server = _server(parts)
        _hidden_parts[server] = max(depth, _hidden_parts.get(server, 0))
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_mask)


def _server(parts: SplitResult) -> tuple[bytes, int]:
    """The same however it is written, since clients log an address in their own normal form."""
    return (parts.hostname or "").encode("idna"), parts.port or (443 if parts.scheme == "https" else 80)


def _mask(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (masked := _ADDRESS.sub(_shown, message)) != message:
        record.msg, record.args = masked, ()
    return True


def _shown(address: re.Match[str]) -> str:
    with suppress(ValueError):
        if (depth := _hidden_parts.get(_server(parts := urlsplit(address[0])))) is not None:
            path = "/".join(["/***" if depth else "", *parts.path.split("/")[1 + depth :]])
            return parts._replace(path=path, query=parts.query and "***", fragment="").geturl()
    return address[0]

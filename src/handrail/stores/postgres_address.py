"""Reading a postgresql:// URL. No message made here, or from what is kept here, holds its password."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from handrail.errors import HandrailError, invalid_config

# Without these, a server that vanishes from the network holds its callers for many minutes.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "fallback_application_name": "handrail",
}
_DIRECT = {"direct_host": "host", "direct_port": "port"}


class Outage(HandrailError):
    """The database could not be used, as opposed to holding something that cannot be read."""

    def __init__(self, message: str) -> None:
        super().__init__("STORAGE_UNAVAILABLE", message)


@dataclass(frozen=True, slots=True)
class Address:
    """libpq's parameters for the pool, and for the one connection that must not pass through a pooler."""

    name: str
    pooled: dict[str, Any] = field(repr=False)
    direct: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, url: str) -> Address:
        base, _, query = url.strip().partition("?")
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        direct = {_DIRECT[name]: unquote(value) for name, _, value in pairs if name in _DIRECT}
        rest = "&".join("".join(pair) for pair in pairs if pair[0] not in _DIRECT)
        # With a bare @, / or ? in a password, libpq takes part of it for the host, and would show it in errors.
        login = url.partition("://")[2].rpartition("@")[0]
        try:
            given: dict[str, Any] | None = conninfo_to_dict(f"{base}?{rest}")
        except psycopg.Error, UnicodeError:
            given = None
        if given is None or set(login) & set("@/?") or not _are_ports(given.get("port", ""), direct.get("port", "")):
            raise invalid_config(
                "the store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE;"
                " check its port and its parameters' names, and percent-encode any @ / ? % or space within a part"
            )
        pooled = _DEFAULTS | given | {"client_encoding": "utf8", "autocommit": True}
        where = ":".join(given[part] for part in ("host", "port") if part in given)
        return cls(f"postgresql://{where}/{given.get('dbname', '')}", pooled, pooled | direct)

    def unavailable(self, cause: BaseException | str) -> HandrailError:
        said = cause.diag.message_primary if isinstance(cause, psycopg.Error) else None
        line = (said or str(cause)).partition("\n")[0].rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        message = f"cannot use the store {self.name}: {line}"
        # Waiting does not help if it was the data that the server refused.
        is_refusal = isinstance(cause, psycopg.DataError | psycopg.IntegrityError | errors.ProgramLimitExceeded)
        return HandrailError("STORAGE_UNAVAILABLE", message) if is_refusal else Outage(message)


def _are_ports(*lists: str) -> bool:
    return all(port.isdecimal() for ports in lists for port in ports.split(",") if port)

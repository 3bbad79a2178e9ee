"""What a channel does: read its provider's requests and post replies. Storing, order and retries are the courier's."""

import re
from abc import ABC, abstractmethod
from typing import Any, Literal, Protocol

from fastapi import Request, Response
from msgspec import Struct

from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.policy import check_identifier
from handrail.errors import invalid_config

Address = dict[str, str]


class Incoming(Struct, frozen=True):
    """A user's message. `id` stays the same when it is delivered again, and `address` is where replies go."""

    id: str
    subject: str
    conversation: str
    text: str
    address: Address


class Reply(Struct, frozen=True):
    """`id` stays the same through retries."""

    id: str
    type: Literal["reply", "waiting", "error"]
    text: str
    agent: str = ""
    run: str | None = None


class TryLater(Exception):
    """A reply may go through if it is sent again. The text is logged, so it must hold no secret."""

    def __init__(self, why: str, retry_after: str | None = None) -> None:
        super().__init__(why)
        self.seconds = int(retry_after) if retry_after and re.fullmatch("[0-9]{1,6}", retry_after) else None


class Undeliverable(Exception):
    """A reply can never go through."""


class Inbox(Protocol):
    async def put(self, message: Incoming) -> None:
        """Returns once the message is on disk."""

    async def knows(self, message: Incoming) -> bool:
        """Whether the message's conversation has begun."""


class Channel(ABC):
    """Served at /channels/<name>. Its conversations begin with the entry agent `agent`."""

    def __init__(self, agent: Agent[Any] | str, name: str, tenant: str) -> None:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,63}", name):
            raise invalid_config(f"channel {name!r}: a name is a letter and up to 63 letters, digits, _ or -")
        check_identifier(f"channel {name}: the tenant", tenant, "INVALID_CONFIG")
        self.agent = agent_name(agent)
        self.name = name
        self.tenant = tenant

    @abstractmethod
    async def receive(self, request: Request, inbox: Inbox) -> Response:
        """Checks the request's signature, puts any message in the inbox, and only then acknowledges it."""

    @abstractmethod
    async def deliver(self, address: Address, reply: Reply) -> None:
        """Makes one attempt, and may raise `TryLater` or `Undeliverable`."""

    def split(self, text: str) -> list[str]:
        """The text in pieces that the provider takes whole."""
        return [text]

    async def close(self) -> None:
        """Frees its connections. It may be used again afterwards."""
        return

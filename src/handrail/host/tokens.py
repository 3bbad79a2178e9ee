"""Bearer tokens. The store keeps only a hash, so a copy of it lets nobody in."""

import hmac
import math
import secrets
import time
from collections.abc import AsyncIterator
from hashlib import sha256

from msgspec import Struct, json

from handrail.definitions.policy import Principal, check_identifier
from handrail.errors import HandrailError, suggestion
from handrail.host.caller import Caller
from handrail.host.documents import every_document
from handrail.runtime.runtime import Runtime
from handrail.stores.protocol import Document

_KIND = "token"
_ID_DIGITS = 16


class Token(Struct, frozen=True):
    """What is known of a token. `id` is the start of its hash, and is safe to show."""

    hash: str
    principal: Principal
    can: tuple[str, ...]
    agents: tuple[str, ...]
    created_at: float
    expires_at: float | None

    @property
    def id(self) -> str:
        return self.hash[:_ID_DIGITS]

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    @property
    def caller(self) -> Caller:
        return Caller(self.principal, self.can, self.agents)


_decode = json.Decoder(Token).decode


class Tokens:
    def __init__(self, runtime: Runtime) -> None:
        self._store = runtime.store
        self._entries = runtime.graph.entries

    async def create(self, caller: Caller, *, expires_in: float | None = None) -> str:
        """Returns the token, which cannot be read again. With no agents it names today's entry agents."""
        agents = self._entries if caller.agents is None else caller.agents
        for name in agents:
            if name not in self._entries:
                advice = "a token for the source carries a run through its transfers"
                raise HandrailError(
                    "INVALID_INPUT", f'"{name}" is not an entry agent ({advice}){suggestion(name, self._entries)}'
                )
        if not caller.can:
            raise HandrailError("INVALID_INPUT", "a token needs at least one capability")
        if expires_in is not None and not 0 < expires_in < math.inf:
            raise HandrailError("INVALID_INPUT", "a token's lifetime must be a number of seconds above 0")
        secret, now, who = f"hr_{secrets.token_urlsafe(32)}", time.time(), caller.principal
        can, expires_at = tuple(sorted(caller.can)), expires_in and now + expires_in
        token = Token(hash_secret(secret), who, can, agents, created_at=now, expires_at=expires_at)
        await self._store.swap_document(None, Document(_KIND, token.id, json.encode(token), who.tenant, who.subject))
        return secret

    async def verify(self, secret: str) -> Caller | None:
        """None if the token is unknown, revoked or expired."""
        hashed = hash_secret(secret)
        token = await self._current(hashed[:_ID_DIGITS])
        return token.caller if token and hmac.compare_digest(token.hash, hashed) else None

    async def caller_of(self, token_id: str) -> Caller | None:
        """For a session that began with a token and must end with it. An id is no secret, and proves nothing."""
        token = await self._current(token_id)
        return token.caller if token else None

    @staticmethod
    def id_of(secret: str) -> str:
        return hash_secret(secret)[:_ID_DIGITS]

    async def list(self, tenant: str | None = None) -> AsyncIterator[Token]:
        if tenant is not None:
            check_identifier("a tenant", tenant)
        async for document in every_document(self._store, _KIND, tenant):
            yield _decode(document.body)

    async def revoke(self, token: str) -> bool:
        """Takes a token or its id, and says whether there was one."""
        key = self.id_of(token) if token.startswith("hr_") else token
        check_identifier("a token's id", key)
        document = await self._store.document(_KIND, key)
        return document is not None and await self._store.swap_document(document, None)

    async def _current(self, token_id: str) -> Token | None:
        document = await self._store.document(_KIND, token_id)
        token = _decode(document.body) if document else None
        return token if token and not token.is_expired else None


def hash_secret(secret: str) -> str:
    # The secret has 256 random bits, so a slow hash would add nothing.
    return sha256(secret.encode(errors="replace")).hexdigest()

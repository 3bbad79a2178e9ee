"""Who is signed in. A browser keeps a random secret, and the store keeps only its hash."""

import secrets
import time

from msgspec import Struct, json
from msgspec.structs import replace

from handrail.errors import HandrailError
from handrail.host.caller import Caller
from handrail.host.documents import every_document
from handrail.host.tokens import hash_secret
from handrail.runtime.runtime import Runtime
from handrail.stores.protocol import Document, Store

LINK_SECONDS = 600
SESSION_SECONDS = 12 * 3600

_LINK, _SESSION = "console-link", "console-session"
_OPERATOR = Caller("operator", ["operate"])


class Session(Struct, frozen=True):
    """One that was opened with a token has that token's id, and ends with it. `customer` is who it chats as."""

    caller: Caller
    customer: Caller | None = None
    token_id: str | None = None
    expires_at: float = 0


_decode = json.Decoder(Session).decode


async def sign_in_link(
    runtime: Runtime,
    base_url: str,
    caller: Caller = _OPERATOR,
    *,
    customer: Caller | None = None,
    expires_in: float = LINK_SECONDS,
) -> str:
    """An address that signs one browser in as `caller`, once. `base_url` is where the app is served.

    Nobody approves their own request. To try both sides in one browser, give a `customer` for the chat to speak as.
    """
    if not 0 < expires_in <= SESSION_SECONDS:
        raise HandrailError("INVALID_INPUT", f"a sign-in link lasts more than 0 and at most {SESSION_SECONDS} seconds")
    code = await _keep(runtime.store, _LINK, Session(caller, customer), expires_in)
    return f"{base_url.rstrip('/')}/sign-in?code={code}"


def new_secret() -> str:
    return secrets.token_urlsafe(32)


async def open_session(store: Store, session: Session) -> str:
    return await _keep(store, _SESSION, session, SESSION_SECONDS)


async def find_session(store: Store, secret: str) -> Session | None:
    return _unexpired(await store.document(_SESSION, hash_secret(secret)))


async def end_session(store: Store, secret: str) -> None:
    await _take(store, _SESSION, secret)


async def spend_link(store: Store, code: str) -> Session | None:
    return await _take(store, _LINK, code)


async def _take(store: Store, kind: str, secret: str) -> Session | None:
    """Of two that ask at once, only the one whose removal counts gets it."""
    document = await store.document(kind, hash_secret(secret))
    return _unexpired(document) if document and await store.swap_document(document, None) else None


async def _keep(store: Store, kind: str, session: Session, seconds: float) -> str:
    secret, who = new_secret(), session.caller.principal
    async for old in every_document(store, kind, who.tenant):
        if not _unexpired(old):
            await store.swap_document(old, None)
    body = json.encode(replace(session, expires_at=time.time() + seconds))
    await store.swap_document(None, Document(kind, hash_secret(secret), body, who.tenant, who.subject))
    return secret


def _unexpired(document: Document | None) -> Session | None:
    session = document and _decode(document.body)
    return session if session and session.expires_at > time.time() else None

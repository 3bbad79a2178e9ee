"""A channel for any system that can post JSON. Both directions are signed as Standard Webhooks."""

import hmac
import json
import re
import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Annotated, Any

import httpx
from fastapi import Request, Response
from msgspec import Meta, Struct, convert, to_builtins

from handrail.definitions.addresses import address_and_login
from handrail.definitions.agent import Agent
from handrail.definitions.checks import check_type
from handrail.definitions.shape import json_text
from handrail.errors import HandrailError, invalid_config
from handrail.host.channels.channel import Address, Channel, Inbox, Incoming, Reply, TryLater, Undeliverable
from handrail.host.refusals import Refusal
from handrail.messages import storable

TOLERANCE_SECONDS = 300
_MIN_KEY_BYTES = 16
_TIMEOUT_SECONDS = 15
# The receiver refuses this reply itself. Any other failure may be mended at its end.
_FINAL = (400, 410, 413, 422)

_Name = Annotated[str, Meta(min_length=1, max_length=200)]


class _Posted(Struct, forbid_unknown_fields=True):
    """A signed reply has other fields, so it cannot be sent back as a message."""

    user: _Name
    conversation: _Name
    text: str


class Webhook(Channel):
    """`secret` is `whsec_` and base64, or any other text, whose bytes are then the key."""

    def __init__(
        self, agent: Agent[Any] | str, *, secret: str, reply_url: str, name: str = "webhook", tenant: str = "default"
    ) -> None:
        super().__init__(agent, name, tenant)
        check_type(f"channel {name}", "secret", secret, str, "text")
        try:
            self._key = b64decode(secret[6:] + "==") if secret.startswith("whsec_") else secret.encode()
        except ValueError:
            raise invalid_config(f"channel {name}: a secret that starts with whsec_ must go on in base64") from None
        if len(self._key) < _MIN_KEY_BYTES:
            raise invalid_config(f"channel {name}: the secret must have at least {_MIN_KEY_BYTES} bytes")
        self._reply_url, self._login = address_and_login(f"channel {name}: reply_url", reply_url)
        self._http: httpx.AsyncClient | None = None

    def sign(self, message_id: str, body: bytes, at: int | None = None) -> dict[str, str]:
        """The headers for a request with this body."""
        timestamp = int(time.time()) if at is None else at
        digest = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": f"v1,{b64encode(digest).decode()}",
        }

    def is_signed(self, headers: Mapping[str, str], body: bytes) -> bool:
        message_id, timestamp = headers.get("webhook-id"), headers.get("webhook-timestamp", "")
        if not (message_id and re.fullmatch("[0-9]{1,12}", timestamp)):
            return False
        expected = self.sign(message_id, body, int(timestamp))["webhook-signature"].encode()
        offered = headers.get("webhook-signature", "").encode().split()
        is_fresh = abs(time.time() - int(timestamp)) <= TOLERANCE_SECONDS
        return is_fresh and any(hmac.compare_digest(each, expected) for each in offered)

    async def receive(self, request: Request, inbox: Inbox) -> Response:
        body = await request.body()
        if not self.is_signed(request.headers, body):
            raise Refusal(401, "PERMISSION_DENIED", "the signature is missing, wrong or more than five minutes old")
        try:
            posted = convert(json.loads(body), _Posted)
        except (ValueError, RecursionError) as error:
            raise HandrailError("INVALID_INPUT", f"send UTF-8 JSON with user, conversation and text: {error}") from None
        address = {"user": posted.user, "conversation": storable(posted.conversation)}
        subject = f"{self.name}:{posted.user}"
        await inbox.put(Incoming(request.headers["webhook-id"], subject, posted.conversation, posted.text, address))
        return Response(status_code=202)

    async def deliver(self, address: Address, reply: Reply) -> None:
        self._http = self._http or httpx.AsyncClient(auth=self._login, timeout=_TIMEOUT_SECONDS)
        body = json_text(address | to_builtins(reply)).encode()
        try:
            request = self._http.build_request("POST", self._reply_url, content=body, headers=self.sign(reply.id, body))
            # Only the status counts, so a body of any size is left unread.
            response = await self._http.send(request, stream=True)
            await response.aclose()
        except httpx.HTTPError as error:
            raise TryLater(f"reply_url did not answer ({type(error).__name__})") from None
        why = f"reply_url answered HTTP {response.status_code}"
        if response.status_code in _FINAL:
            raise Undeliverable(why)
        if not response.is_success:
            raise TryLater(why, response.headers.get("retry-after"))

    async def close(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.aclose()

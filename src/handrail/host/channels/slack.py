"""Slack, through its Events API and `chat.postMessage`."""

import asyncio
import re
import time
from html import escape
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from handrail.definitions.agent import Agent
from handrail.errors import invalid_config, needs_extra
from handrail.host.channels.channel import Address, Channel, Inbox, Incoming, Reply, TryLater, Undeliverable
from handrail.host.refusals import Refusal

with needs_extra("slack", "the Slack channel"):
    from aiohttp import ClientError
    from slack_sdk.errors import SlackApiError
    from slack_sdk.signature import SignatureVerifier
    from slack_sdk.web.async_client import AsyncWebClient

# Slack asks for no more than this many characters in a message, and one message a second in a channel.
MAX_MESSAGE = 4000
POST_EVERY_SECONDS = 1.0

_TIMEOUT_SECONDS = 15
_FINAL = ("channel_not_found", "is_archived", "msg_too_long", "no_text", "cannot_reply_to_message")
_WRITTEN_BY_A_USER = (None, "file_share", "thread_broadcast")
_LINK = re.compile(r"<((?:https?|mailto|tel):[^<>|]*)(?:\|([^<>]*))?>")


class Slack(Channel):
    """Answers direct messages, mentions, and a user's later messages in a thread where they mentioned it."""

    def __init__(
        self,
        agent: Agent[Any] | str,
        *,
        bot_token: str,
        signing_secret: str,
        name: str = "slack",
        tenant: str = "default",
        api_url: str = AsyncWebClient.BASE_URL,
    ) -> None:
        super().__init__(agent, name, tenant)
        if not all(isinstance(each, str) and each.strip() for each in (bot_token, signing_secret)):
            raise invalid_config(f"channel {name}: give both bot_token and signing_secret")
        self._verifier = SignatureVerifier(signing_secret.strip())
        # The outbox does the retrying, since it survives a restart.
        self._web = AsyncWebClient(bot_token.strip(), base_url=api_url, timeout=_TIMEOUT_SECONDS, retry_handlers=[])
        self._next_post: dict[str, float] = {}

    async def receive(self, request: Request, inbox: Inbox) -> Response:
        if not self._verifier.is_valid_request((await request.body()).decode(errors="replace"), request.headers):
            raise Refusal(401, "PERMISSION_DENIED", "the signature is missing, wrong or more than five minutes old")
        try:
            body = await request.json()
        except ValueError:
            raise Refusal(400, "INVALID_INPUT", "this address takes only the Events API's requests") from None
        if body["type"] == "url_verification":
            return JSONResponse({"challenge": body["challenge"]})
        if body["type"] == "event_callback":
            await self._on_event(body, body["event"], inbox)
        return Response()

    async def _on_event(self, body: dict[str, Any], event: dict[str, Any], inbox: Inbox) -> None:
        is_message = event["type"] in ("message", "app_mention") and event.get("subtype") in _WRITTEN_BY_A_USER
        if not is_message or event.get("bot_id") or not event.get("user"):
            return
        mention = "".join(f"<@{each['user_id']}>" for each in body.get("authorizations", ())[:1])
        text, is_direct = event.get("text", ""), event.get("channel_type") == "im"
        address = {"channel": event["channel"]}
        if thread := event.get("thread_ts") or (None if is_direct else event["ts"]):
            address["thread_ts"] = thread
        # A mention comes as two events, so a message is known by its `ts` and not by its event's id.
        subject = f"{self.name}:{body['team_id']}:{event['user']}"
        message = Incoming(event["ts"], subject, " ".join(address.values()), _plain(text.replace(mention, "")), address)
        is_addressed = is_direct or event["type"] == "app_mention" or bool(mention and mention in text)
        if message.text and (is_addressed or await inbox.knows(message)):
            await inbox.put(message)

    def split(self, text: str) -> list[str]:
        pieces = []
        while len(text) > MAX_MESSAGE:
            cuts = (text.rfind(gap, MAX_MESSAGE // 2, MAX_MESSAGE) + 1 for gap in "\n ")
            cut = next(filter(None, cuts), MAX_MESSAGE)
            pieces.append(text[:cut])
            text = text[cut:]
        return [piece for piece in (*pieces, text) if piece.strip()]

    async def deliver(self, address: Address, reply: Reply) -> None:
        await self._take_turn(address["channel"])
        try:
            await self._web.chat_postMessage(
                channel=address["channel"],
                thread_ts=address.get("thread_ts"),
                text=escape(reply.text, quote=False),
                mrkdwn=False,
                parse="none",
                unfurl_links=False,
                unfurl_media=False,
            )
        except SlackApiError as error:
            answer = getattr(error.response, "data", None)
            code = answer.get("error") if isinstance(answer, dict) else None
            if code in _FINAL:
                raise Undeliverable(f"Slack answered {code}") from None
            headers = {name.lower(): value for name, value in error.response.headers.items()}
            raise TryLater(f"Slack answered {code or 'with an error'}", headers.get("retry-after")) from None
        except (ClientError, TimeoutError) as error:
            raise TryLater(f"Slack did not answer ({type(error).__name__})") from None

    async def _take_turn(self, channel: str) -> None:
        now = time.monotonic()
        self._next_post = {name: at for name, at in self._next_post.items() if at > now}
        turn = self._next_post.get(channel, now)
        self._next_post[channel] = turn + POST_EVERY_SECONDS
        await asyncio.sleep(turn - now)


def _plain(text: str) -> str:
    """What the user typed, without the wrapping that Slack puts round an address or its three escapes."""

    def unwrapped(link: re.Match[str]) -> str:
        address, label = link.groups()
        return address if not label else label if address.endswith(label) else f"{label} ({address})"

    return _LINK.sub(unwrapped, text).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&").strip()

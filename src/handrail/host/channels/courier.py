"""Takes a channel's stored messages to the runtime, and the runs' replies back, in order and across restarts."""

import asyncio
from hashlib import sha256

from handrail.definitions.policy import Principal
from handrail.errors import HandrailError
from handrail.host.access import CHANNEL_THREADS
from handrail.host.channels.channel import Channel, Incoming
from handrail.host.channels.mailbox import Letter, Mailbox, Mailboxes, decode
from handrail.host.channels.round import Round
from handrail.host.documents import every_document
from handrail.host.host import Host
from handrail.host.refusals import Refusal, log_setback
from handrail.messages import storable

MAX_TEXT = 40_000
MAX_BACKLOG = 200
SWEEP_SECONDS = 1.0


class Courier:
    """A channel's `Inbox`. It keeps one `Round` going for each mailbox that this process owns."""

    def __init__(self, host: Host, channel: Channel) -> None:
        self._host = host
        self._store = host.runtime.store
        self._channel = channel
        self._mailboxes = Mailboxes(self._store, channel.name)
        self._rounds: dict[str, tuple[Round, asyncio.Task[None]]] = {}

    async def put(self, message: Incoming) -> None:
        if not self._host.is_serving:
            raise Refusal(503, "CONFLICT", "the host is draining or has not started; send the message again")
        if not message.text.strip():
            raise HandrailError("INVALID_INPUT", "the message is blank")
        if len(message.text) > MAX_TEXT:
            raise HandrailError("LIMIT_EXCEEDED", f"the message is longer than {MAX_TEXT:,} characters")
        principal, thread = Principal(message.subject, self._channel.tenant), self._thread_of(message)
        self._host.meter.admit(principal)
        letter = Letter(_hash(thread, message.id), storable(message.text))

        def add(box: Mailbox) -> None:
            if box.backlog >= MAX_BACKLOG:
                why = f"this conversation has {MAX_BACKLOG} messages and replies outstanding; try again later"
                raise Refusal(429, "LIMIT_EXCEEDED", why, {"Retry-After": "60"})
            if all(each.key != letter.key for each in box.inbox):
                box.inbox.append(letter)

        await self._mailboxes.change(thread, add, Mailbox(thread, principal, message.address, self._store.owner))
        self._attend(thread)

    async def knows(self, message: Incoming) -> bool:
        thread = self._thread_of(message)
        return bool(await self._mailboxes.get(thread) or await self._store.thread(thread))

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._sweep()
                except Exception as error:
                    log_setback(f"channel {self._channel.name} could not read its mailboxes", error)
                await asyncio.sleep(SWEEP_SECONDS)
        finally:
            tasks = [task for _, task in self._rounds.values()]
            for each, _ in self._rounds.values():
                each.stop()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._channel.close()

    async def _sweep(self) -> None:
        """Finds what another host put in this one's mailboxes, and takes over those of hosts that are gone."""
        alive: dict[str | None, bool] = {None: False}
        # Another tenant's host may have a channel of the same name, which replies to somewhere else.
        async for document in every_document(self._store, self._mailboxes.kind, self._channel.tenant):
            box = decode(document.body)
            if box.owner != self._store.owner:
                if box.owner not in alive:
                    alive[box.owner] = await self._store.is_alive(box.owner or "")
                if alive[box.owner]:
                    continue
                await self._take_over(box)
            if box.inbox or box.thread not in self._rounds:
                self._attend(box.thread)

    async def _take_over(self, seen: Mailbox) -> None:
        def claim(box: Mailbox) -> None:
            if box.owner == seen.owner:
                box.owner = self._store.owner

        await self._mailboxes.change(seen.thread, claim)

    def _attend(self, thread: str) -> None:
        if thread in self._rounds:
            self._rounds[thread][0].nudge()
        elif self._host.is_serving:
            each = Round(self._host.runtime, self._channel, self._mailboxes, thread)
            self._rounds[thread] = each, asyncio.create_task(self._go(thread, each))

    async def _go(self, thread: str, each: Round) -> None:
        """The next sweep takes up a mailbox whose round failed."""
        try:
            await each.go()
        except Exception as error:
            log_setback(f"channel {self._channel.name} will try thread {thread} again", error)
        finally:
            del self._rounds[thread]

    def _thread_of(self, message: Incoming) -> str:
        return CHANNEL_THREADS + _hash(self._channel.name, self._channel.tenant, message.subject, message.conversation)


def _hash(*parts: str) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:32]

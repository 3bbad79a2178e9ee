"""The work on one mailbox: start its turns, read their runs' replies, and deliver them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from msgspec import json
from msgspec.structs import replace

from handrail.errors import Code, HandrailError
from handrail.host.channels.channel import Address, Channel, Reply, TryLater, Undeliverable
from handrail.host.channels.mailbox import Mailbox, Mailboxes, Watch
from handrail.host.disclosure import PLAIN_WORDS, public_event
from handrail.host.refusals import log, log_setback
from handrail.journal.events import Event
from handrail.runtime.handle import Handle
from handrail.runtime.runtime import Runtime

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 300.0
GIVE_UP_SECONDS = 3 * 86_400

_TELLING = ("run.completed", "run.waiting", "person.replied")


class Round:
    def __init__(self, runtime: Runtime, channel: Channel, mailboxes: Mailboxes, thread: str) -> None:
        self._runtime = runtime
        self._channel = channel
        self._mailboxes = mailboxes
        self._thread = thread
        self._nudged = asyncio.Event()
        self._is_stopping = False

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        """Not a cancellation, since a delivery that is cut short would be repeated."""
        self._is_stopping = True
        self.nudge()

    async def go(self) -> None:
        """Returns when the mailbox is empty, erased or another process's."""
        while not self._is_stopping:
            self._nudged.clear()
            box = await self._mailboxes.get(self._thread)
            if box is None or box.owner != self._runtime.store.owner:
                if self._nudged.is_set():
                    continue
                return
            if box.inbox:
                await self._start_turn(box)
            elif box.outbox and box.not_before <= time.time():
                await self._deliver(box)
            else:
                await self._await_news(box)
        await self._change(lambda box: setattr(box, "owner", None))

    async def _change(self, edit: Callable[[Mailbox], object]) -> None:
        """A process that stalled, and has lost the mailbox to another, changes nothing."""
        await self._mailboxes.change(self._thread, lambda box: box.owner == self._runtime.store.owner and edit(box))

    async def _start_turn(self, box: Mailbox) -> None:
        letter, refusal = box.inbox[0], []
        if not await self._mailboxes.has_receipt(letter):
            try:
                handle: Handle[Any] = await self._runtime.start(
                    None,
                    letter.text,
                    thread=box.thread,
                    default=self._channel.agent,
                    principal=box.principal,
                    key=letter.key,
                    if_waiting="queue",
                )
            except HandrailError as error:
                if error.code == "STORAGE_UNAVAILABLE":
                    raise
                log.warning("channel %s: a message on thread %s was refused: %s", self._channel.name, box.thread, error)
                # A CONFLICT is a redelivery whose run has since been deleted, and was answered in its time.
                refusal = [] if error.code == "CONFLICT" else [Reply(letter.key, "error", _apology(error.code))]
            else:
                await self._change(lambda box: _watch(box, handle.id))
                await self._mailboxes.add_receipt(letter, box)

        def take(box: Mailbox) -> None:
            if letter in box.inbox:
                box.inbox.remove(letter)
                box.outbox += refusal

        await self._change(take)

    async def _await_news(self, box: Mailbox) -> None:
        """Runs on a thread follow one another, so only the first needs watching."""
        nudge = asyncio.create_task(self._nudged.wait())
        reading = [asyncio.create_task(self._next_news(box.watched[0]))] if box.watched else []
        try:
            timeout = box.not_before - time.time() if box.outbox else None
            await asyncio.wait([nudge, *reading], timeout=timeout, return_when="FIRST_COMPLETED")
        finally:
            for task in (nudge, *reading):
                task.cancel()
        if reading and reading[0].done():
            await self._change(lambda now: self._record(now, box.watched[0], reading[0].result()))

    async def _next_news(self, watch: Watch) -> Event | None:
        """None if the run has nothing more to say, has been removed, or only stands for one watched before it."""
        try:
            handle = await self._runtime.attach(watch.run, resume=False)
            async with aclosing(handle.events(watch.seq, through_waits=True)) as events:
                async for event in events:
                    if event.run != watch.run:
                        break
                    if event.type in _TELLING:
                        return public_event(event)
        except HandrailError as error:
            if error.code != "NOT_FOUND":
                raise
        return None

    def _record(self, box: Mailbox, seen: Watch, event: Event | None) -> None:
        """The reply and the place in its run are stored together, so it is queued exactly once."""
        if box.watched[:1] != [seen]:
            return
        watch = box.watched[0]
        if event and (reply := _reply_to(event, watch)):
            pieces = enumerate(self._channel.split(reply.text))
            box.outbox += [replace(reply, id=f"{reply.id}-{number}", text=text) for number, text in pieces]
        if event is None or event.type == "run.completed":
            del box.watched[0]
        else:
            watch.seq = event.seq
            watch.waits += [wait["id"] for wait in event.data.get("waiting", ()) if wait["id"] not in watch.waits]

    async def _deliver(self, box: Mailbox) -> None:
        reply, name = box.outbox[0], self._channel.name
        try:
            await self._attempt(box.address, reply)
        except TryLater as trouble:
            if time.time() - (box.failing_since or time.time()) < GIVE_UP_SECONDS:
                backoff = min(FIRST_RETRY_SECONDS * 2 ** min(box.attempts, 20), LONGEST_RETRY_SECONDS)
                pause = trouble.seconds or backoff
                log.warning("channel %s will send reply %s again in %g s: %s", name, reply.id, pause, trouble)
                return await self._change(lambda box: _postpone(box, pause))
            log.error("channel %s gave up on reply %s: %s", name, reply.id, trouble)
        except Undeliverable as trouble:
            log.error("channel %s cannot deliver reply %s: %s", name, reply.id, trouble)
        return await self._change(lambda box: _strike(box, reply))

    async def _attempt(self, address: Address, reply: Reply) -> None:
        try:
            await self._channel.deliver(address, reply)
        except TryLater, Undeliverable:
            raise
        except Exception as error:
            log_setback(f"channel {self._channel.name} failed on reply {reply.id}", error)
            raise TryLater(f"deliver raised {type(error).__name__}") from None


def _watch(box: Mailbox, run: str) -> None:
    # Every message to a person joins the one run that waits for them.
    if all(watch.run != run for watch in box.watched):
        box.watched.append(Watch(run))


def _postpone(box: Mailbox, seconds: float) -> None:
    box.attempts += 1
    box.not_before, box.failing_since = time.time() + seconds, box.failing_since or time.time()


def _strike(box: Mailbox, reply: Reply) -> None:
    if box.outbox[:1] == [reply]:
        del box.outbox[0]
        box.attempts, box.not_before, box.failing_since = 0, 0, None


def _reply_to(event: Event, watch: Watch) -> Reply | None:
    reply, data = partial(Reply, f"{event.run}-{event.seq}", agent=event.agent, run=event.run), event.data
    if event.type == "run.waiting":
        kinds = {wait["kind"] for wait in data["waiting"] if wait["id"] not in watch.waits}
        text = "A person will answer you here." if "person" in kinds else "A person has to check this first."
        return reply("waiting", text) if kinds else None
    if data.get("error"):
        return reply("error", _apology(data["error"]["code"]))
    said = data.get("text", data.get("output"))
    if said in (None, ""):
        return None
    return reply("reply", said if isinstance(said, str) else json.encode(said).decode())


def _apology(code: Code) -> str:
    return f"Sorry, {PLAIN_WORDS[code]}."

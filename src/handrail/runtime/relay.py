"""Tells other processes of this one's commits and live text, and hears of theirs.

A message may be lost, and nothing rests on one: a reader that misses text gets the rest of it from the journal.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import DecodeError, Struct, json

from handrail.engine.execution import Execution
from handrail.engine.feed import Delta, Feed
from handrail.journal.events import Event
from handrail.runtime.driver import Driver
from handrail.stores.protocol import MAX_BROADCAST_BYTES, Broadcaster, Row

Place = tuple[str, int]

# News goes out at once after a quiet spell, and otherwise this often, for all runs together.
_GATHER_SECONDS = 0.02
# JSON may spend six bytes on a character.
_PIECE_CHARACTERS = 1000
# A draft is dropped at its run's next commit, so only those of processes that died are ever pushed out.
_MOST_DRAFTS = 10_000


class _Notice(Struct, array_like=True):
    """A run has committed the rows before `place`. `delta` is the `number`th since."""

    run: str
    place: Place
    number: int = 0
    delta: Delta | None = None


class _Cursor(Struct):
    """How much of a feed has been told."""

    run: str
    feed: Feed
    place: Place
    items: int = 0
    deltas: int = 0


_notices = json.Decoder(list[_Notice]).decode


class Relay:
    def __init__(self, driver: Driver, store: Broadcaster) -> None:
        self._driver = driver
        self._store = store
        self._drafts: dict[str, tuple[Place, list[Delta]]] = {}
        self._untold: dict[Feed, _Cursor] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._told_at = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None
        driver.observers.append(self._follow)
        store.on_broadcast = self._hear

    def draft(self, run: str, place: Place) -> list[Delta]:
        """What is known of the text that a model has written since the rows before `place`."""
        found = self._drafts.get(run)
        return found[1] if found and found[0] == place else []

    def _follow(self, x: Execution) -> None:
        feed, loop = x.feed, asyncio.get_running_loop()
        cursor = _Cursor(x.run.id, feed, feed.start)
        if loop is not self._loop:
            self._loop, self._timer = loop, None

        def mark() -> None:
            self._untold[feed] = cursor
            self._timer = self._timer or loop.call_later(self._told_at + _GATHER_SECONDS - time.monotonic(), self._tell)

        feed.on_publish = mark

    def _tell(self) -> None:
        cursors, self._untold, self._timer = self._untold.values(), {}, None
        self._told_at = time.monotonic()
        self._store.broadcast(list(_packed(notice for cursor in cursors for notice in _news(cursor))))

    def _hear(self, message: str) -> None:
        try:
            notices = _notices(message)
        except DecodeError:
            return
        for notice in notices:
            if notice.run in self._driver.live:
                continue
            draft = self.draft(notice.run, notice.place)
            if notice.delta is None:
                self._drafts.pop(notice.run, None)
            elif notice.number == len(draft):
                draft.append(notice.delta)
                self._drafts[notice.run] = (notice.place, draft)
            self._driver.wake(notice.run)
        while len(self._drafts) > _MOST_DRAFTS:
            del self._drafts[next(iter(self._drafts))]


class RelayedText:
    """One reader's live text from another process. Its deltas add up to the stored text, or are taken back."""

    def __init__(self, relay: Relay, run: str) -> None:
        self._relay = relay
        self._run = run
        self._agent = ""
        self._shown: list[str] = []
        self._taken = 0

    def is_behind(self, place: Place) -> bool:
        return len(self._relay.draft(self._run, place)) > self._taken

    def arrived(self, place: Place) -> list[Delta]:
        deltas = self._relay.draft(self._run, place)[self._taken :]
        self._taken += len(deltas)
        for delta in deltas:
            self._agent = delta.agent
            if delta.text is None:
                self._shown.clear()
            else:
                self._shown.append(delta.text)
        return deltas

    def before(self, event: Event) -> list[Delta]:
        """What must come ahead of the next stored event."""
        text, shown = event.data["text"] if event.type == "model.completed" else "", "".join(self._shown)
        taken_back, rest = self.taken_back(), text.removeprefix(shown)
        return [*(() if text.startswith(shown) else taken_back), *([Delta(event.agent, rest)] if rest else ())]

    def taken_back(self) -> list[Delta]:
        shown, self._shown, self._taken = self._shown, [], 0
        return [Delta(self._agent, None)] if shown else []


def _news(cursor: _Cursor) -> Iterator[_Notice]:
    items, cursor.items = cursor.feed.items[cursor.items :], len(cursor.feed.items)
    deltas: list[Delta] = []
    for item in items:
        if isinstance(item, Row):
            cursor.place, cursor.deltas, deltas = (item.journal, item.seq + 1), 0, []
        else:
            deltas.append(item)
    if not deltas:
        yield _Notice(cursor.run, cursor.place)
    for delta in _joined(deltas):
        yield _Notice(cursor.run, cursor.place, cursor.deltas, delta)
        cursor.deltas += 1


def _joined(deltas: list[Delta]) -> Iterator[Delta]:
    for (agent, is_discard), group in groupby(deltas, lambda delta: (delta.agent, delta.text is None)):
        text = "".join(delta.text or "" for delta in group)
        if is_discard:
            yield Delta(agent, None)
        for start in range(0, len(text), _PIECE_CHARACTERS):
            yield Delta(agent, text[start : start + _PIECE_CHARACTERS])


def _packed(notices: Iterable[_Notice]) -> Iterator[str]:
    message = bytearray()
    for encoded in map(json.encode, notices):
        if len(message) + len(encoded) + 2 > MAX_BROADCAST_BYTES:
            yield f"[{message[:-1].decode()}]"
            message.clear()
        message += encoded + b","
    if message:
        yield f"[{message[:-1].decode()}]"

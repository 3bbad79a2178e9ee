"""Reading runs and threads. Nothing here writes, or starts work."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from handrail.definitions.policy import Principal
from handrail.engine.feed import Delta, Feed
from handrail.engine.opening import no_such_thread
from handrail.engine.writer import stored_rows
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.events import Event, Replay
from handrail.journal.values import UNDER_WAY
from handrail.runtime.driver import Driver
from handrail.runtime.relay import Place, Relay, RelayedText
from handrail.runtime.result import Result
from handrail.runtime.scheduler import POLL_SECONDS, SLOWEST_POLL_SECONDS
from handrail.runtime.unbegun import Unbegun
from handrail.stores.protocol import Broadcaster, Row, RunRecord, Store, ThreadRecord, belongs_to

_SLOWEST_WAITING_POLL_SECONDS = 2.0


class _RunReader:
    """A place in one run's rows, which it follows from thread to thread."""

    def __init__(self, record: RunRecord, narrated: bool) -> None:
        assert record.journal is not None
        self.replay = Replay(record.origin, narrated)
        self.journal, self.seq = record.journal, record.seq
        self.is_past_the_run = False

    @property
    def status(self) -> str:
        return self.replay.run.status if self.replay.run else "running"

    def fold(self, row: Row) -> list[Event]:
        replay = self.replay
        entries = e.decode(row.body, replay.thread, row.seq)
        if replay.run and any(isinstance(entry, e.Started) for entry in entries[:2]):
            self.is_past_the_run = True
            return []
        events = replay.fold(entries, row.seq, row.time)
        self.seq += 1
        if replay.moved:
            self.journal, self.seq, replay.thread, replay.moved = replay.moved.journal, 0, replay.moved.thread, None
        return events

    async def catch_up(self, store: Store, until: Place | None = None) -> list[Event]:
        events: list[Event] = []
        journal = None
        while journal != self.journal:
            journal = self.journal
            async for rows in (pages := stored_rows(store, self.replay.thread, journal, self.seq)):
                for row in rows:
                    events += self.fold(row)
                    if self.is_past_the_run or (self.journal, self.seq) == until:
                        await pages.aclose()
                        return events
        return events


class Reading:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._store = driver.store
        self._relay = Relay(driver, driver.store) if isinstance(driver.store, Broadcaster) else None

    async def run_record(self, run: str, principal: Principal | None = None) -> tuple[RunRecord, Unbegun]:
        """The record of a run, or of the one that stands for it."""
        record = await self._store.run(run)
        if record is None or not _is_owned(record, principal):
            raise HandrailError("NOT_FOUND", f"there is no run {run}")
        unbegun = Unbegun() if record.journal else Unbegun.of(record)
        return ((await self.run_record(unbegun.same_as))[0] if unbegun.same_as else record), unbegun

    async def thread_record(self, thread: str, principal: Principal | None) -> ThreadRecord:
        record = await self._store.thread(thread)
        if record is None or not _is_owned(record, principal):
            raise no_such_thread(thread)
        return record

    async def result(self, run: str, principal: Principal | None = None) -> Result[Any]:
        record, unbegun = await self.run_record(run, principal)
        if record.journal is None:
            agent = (unbegun.turn and (unbegun.turn.agent or unbegun.turn.default)) or ""
            return Result(
                record.id, record.origin, record.status, agent, error=unbegun.error.error() if unbegun.error else None
            )
        reader = _RunReader(record, narrated=False)
        await reader.catch_up(self._store)
        if reader.replay.run is None:
            await self.run_record(run)
            raise e.damaged(record.origin, record.seq)
        if reader.status in UNDER_WAY and record.status not in UNDER_WAY:
            await self.run_record(run)
            raise e.damaged(reader.replay.thread, reader.seq)  # It ended, so the row that says so is lost.
        result = Result.of(reader.replay.run, self._driver.deployment.graph)
        result.input_accepted = unbegun.input_accepted
        return result

    async def replay(self, record: ThreadRecord, replay: Replay) -> AsyncGenerator[list[Event]]:
        """Folds a thread from its first row, a page at a time."""
        async for rows in stored_rows(self._store, record.id, record.journal, 0, 256):
            yield [
                event
                for row in rows
                for event in replay.fold(e.decode(row.body, record.id, row.seq), row.seq, row.time)
            ]

    async def events(self, run: str, after: int, through_waits: bool, feed: Feed | None) -> AsyncGenerator[Event]:
        """A run's events, from the store or, while this process works on it, from its feed."""
        reader, pause, text = None, POLL_SECONDS, None
        while True:
            if reader is None:
                record, unbegun = await self.run_record(run)
                run = record.id
                if record.journal is None and record.status != "queued":
                    if after < 1:
                        yield _never_began(record, unbegun)
                    return
                reader = _RunReader(record, narrated=True) if record.journal else None
            if reader:
                seen = reader.replay.seq
                async for event in self._read_on(reader, run, feed, text):
                    if event.seq > after:
                        yield event
                feed, pause = None, pause if reader.replay.seq == seen else POLL_SECONDS
                if reader.status != "running" and not (through_waits and reader.status == "waiting"):
                    return
            if self._relay and text is None:
                # From here on the reader is live. What it found already stored, it got as finished text.
                text = RelayedText(self._relay, run)
            if reader and text and text.is_behind((reader.journal, reader.seq)):
                continue
            if run not in self._driver.live or reader is None:
                await self._driver.next_change(run, pause)
                is_waiting = reader is not None and reader.status == "waiting"
                pause = min(pause * 2, _SLOWEST_WAITING_POLL_SECONDS if is_waiting else SLOWEST_POLL_SECONDS)
                if reader and pause >= SLOWEST_POLL_SECONDS and run not in self._driver.live:
                    await self.run_record(run)  # An erased run would otherwise be waited for for ever.

    async def _read_on(
        self, reader: _RunReader, run: str, feed: Feed | None, text: RelayedText | None
    ) -> AsyncIterator[Event]:
        if feed is None and (x := self._driver.live.get(run)):
            feed = x.feed
        place = feed.place_of(reader.journal, reader.seq) if feed else None
        if place is None:
            for event in await self._read_stored(reader, run, feed, text):
                yield event
            if feed is None:
                return
            while (place := feed.place_of(reader.journal, reader.seq)) is None:
                if feed.closed:
                    return
                await feed.changed()
        assert feed is not None
        feed.streaming = True
        for delta in text.taken_back() if text else ():
            yield _live_text(delta, reader.replay.seq, run)
        while place < len(feed.items) or not feed.closed:
            if place == len(feed.items):
                await feed.changed()
                continue
            item = feed.items[place]
            place += 1
            for event in [_live_text(item, reader.replay.seq, run)] if isinstance(item, Delta) else reader.fold(item):
                yield event

    async def _read_stored(
        self, reader: _RunReader, run: str, feed: Feed | None, text: RelayedText | None
    ) -> list[Event]:
        """The events up to where the feed takes over, or to the end, with any text that another process relays."""
        if text is None:
            return await reader.catch_up(self._store, feed.start if feed else None)
        events: list[Event] = []
        # While more of a model's text keeps coming, there is no new row to look for.
        if feed or not text.is_behind((reader.journal, reader.seq)):
            for event in await reader.catch_up(self._store, feed.start if feed else None):
                events += (*(_live_text(delta, event.seq - 1, run) for delta in text.before(event)), event)
        deltas = () if feed else text.arrived((reader.journal, reader.seq))
        return [*events, *(_live_text(delta, reader.replay.seq, run) for delta in deltas)]


def _is_owned(record: RunRecord | ThreadRecord, principal: Principal | None) -> bool:
    return principal is None or belongs_to(record, principal)


def _live_text(delta: Delta, seq: int, run: str) -> Event:
    if delta.text is None:
        return Event(seq, "text.discarded", delta.agent, {}, run)
    return Event(seq, "text.delta", delta.agent, {"text": delta.text}, run)


def _never_began(record: RunRecord, unbegun: Unbegun) -> Event:
    error = unbegun.error and {"code": unbegun.error.code, "message": unbegun.error.message}
    data = {"status": record.status, "output": None, "error": error, "to_thread": None, "cost_micros": 0}
    return Event(1, "run.completed", "", data, record.id)

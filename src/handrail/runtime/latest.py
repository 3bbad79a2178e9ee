"""A thread's latest turns, read from the end of its journal, so that the cost does not grow with its age."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from handrail.definitions.graph import Graph
from handrail.journal import entries as e
from handrail.journal.events import AuditRecord, Event, Replay
from handrail.messages import Message
from handrail.runtime.result import Result
from handrail.stores.protocol import Row, Store, ThreadRecord

_ROWS_PER_READ = 32

_Decoded = tuple[Row, list[e.Entry]]


@dataclass(frozen=True, slots=True)
class TurnRecord:
    """The part of one run that took place on one thread. `place` is 0 for the thread's first turn.

    `messages` begins with what the thread was given, if it began with a move or an import. `result` is as the
    run stood at its last entry here, and `seq` in `events` counts from 1.
    """

    place: int
    result: Result[Any]
    messages: list[Message]
    events: list[Event]
    audit: list[AuditRecord]


async def latest_turns(
    store: Store, graph: Graph, record: ThreadRecord, before: int | None, limit: int
) -> list[TurnRecord]:
    head = await store.head(record.journal)
    turns: list[TurnRecord] = []
    rows: list[_Decoded] = []
    async with aclosing(_backwards(store, record, head if before is None else min(before, head))) as older:
        async for row, entries in older:
            rows.append((row, entries))
            if row.seq == 0 or any(isinstance(entry, e.Started) for entry in entries):
                turns.append(_folded(graph, record, rows[::-1]))
                rows = []
                if len(turns) == limit:
                    break
    return turns[::-1]


async def _backwards(store: Store, record: ThreadRecord, end: int) -> AsyncGenerator[_Decoded]:
    while end > 0:
        start = max(0, end - _ROWS_PER_READ)
        rows = await store.rows(record.journal, start, end - start)
        if [row.seq for row in rows] != list(range(start, end)):
            raise e.damaged(record.id, start)
        for row in reversed(rows):
            yield row, e.decode(row.body, record.id, row.seq)
        end = start


def _folded(graph: Graph, record: ThreadRecord, rows: list[_Decoded]) -> TurnRecord:
    replay, place = Replay(record.id), rows[0][0].seq
    events = [event for row, entries in rows for event in replay.fold(entries, row.seq, row.time)]
    if replay.run is None:
        raise e.damaged(record.id, place)
    return TurnRecord(place, Result.of(replay.run, graph), replay.messages, events, replay.audit)

"""The SQL that removes threads. It gathers them in the temporary table `doomed`, then removes all that is theirs."""

from collections.abc import Iterator
from typing import Any

from handrail.stores.protocol import Doomed

Step = tuple[str, tuple[Any, ...]]

# A run that ended inside a write keeps its wait, and its record is needed to answer that.
_BUSY_RUNS = (
    "runs WHERE status IN ('queued', 'running', 'waiting')"
    " OR (status IN ('failed', 'cancelled') AND thread IN (SELECT thread FROM waits))"
)
_THEIRS = "tenant = ? AND subject = ?"


def removal(doomed: Doomed) -> Iterator[Step]:
    who = (doomed.principal.tenant, doomed.principal.subject) if doomed.principal else ("", "")
    which, values = (_THEIRS, who) if doomed.principal else _idle_threads(doomed)
    yield "DROP TABLE IF EXISTS doomed", ()
    yield "CREATE TEMPORARY TABLE doomed (id TEXT PRIMARY KEY, journal TEXT)", ()
    yield f"INSERT INTO doomed SELECT id, journal FROM threads WHERE {which}", values
    gone = "IN (SELECT id FROM doomed)"
    runs = f"FROM runs WHERE origin {gone} OR thread {gone} OR ({_THEIRS})"
    yield f"UPDATE keys SET digest = '' WHERE run IN (SELECT id {runs})", who
    yield f"DELETE {runs}", who
    yield f"DELETE FROM documents WHERE thread {gone} OR ({_THEIRS})", who
    yield f"DELETE FROM waits WHERE thread {gone}", ()
    yield "DELETE FROM journal WHERE journal IN (SELECT journal FROM doomed)", ()
    yield f"DELETE FROM threads WHERE id {gone}", ()


def _idle_threads(doomed: Doomed) -> Step:
    if doomed.before is not None:
        # A client goes on using the id of the thread that it began with, so a chain of moves goes only as a whole.
        in_use = "SELECT root FROM threads WHERE updated_at >= ? OR id IN (SELECT thread FROM waits)"
        in_use += f" UNION SELECT root FROM {_BUSY_RUNS}"
        return f"root IN (SELECT root FROM threads EXCEPT SELECT root FROM ({in_use}) AS in_use)", (doomed.before,)
    if doomed.even_if_unfinished:
        return "id = ?", (doomed.thread,)
    busy = f"SELECT origin FROM {_BUSY_RUNS} UNION SELECT thread FROM {_BUSY_RUNS} UNION SELECT thread FROM waits"
    return f"id = ? AND id NOT IN ({busy})", (doomed.thread,)

"""What a thread's one writer does with it: take a turn, resume or end a run, or add a few entries.

Each raises `Stale` if another process wrote first.
"""

from typing import Literal

from msgspec import json
from msgspec.structs import replace

from handrail.engine.loop import end
from handrail.engine.opening import Turn, check_resumable, choose_agent, no_such_thread, opening_entries
from handrail.engine.writer import Writer
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.journal.values import APPROVABLE, Status
from handrail.runtime.driver import Driver
from handrail.runtime.ticket import Ticket
from handrail.runtime.unbegun import Unbegun
from handrail.stores.protocol import Commit, RunRecord

# A turn begins as it arrives, or is claimed from the queue.
Opening = Literal["begin", "claim"]


async def take_turn(driver: Driver, thread: Thread, turn: Turn, ticket: Ticket | None, step: Opening) -> None:
    """Runs a turn on a thread that has no run under way."""
    deployment, last = driver.deployment, thread.run
    if last and thread.principal != turn.principal:
        raise no_such_thread(turn.thread)
    if last and thread.moved:
        return await _stand_in(driver, turn, ticket, step, last.id)
    if last and last.waits:
        choose_agent(deployment, thread, turn)
        if turn.proposal is None and any(wait.kind == "person" for wait in last.waits.values()):
            return await _hear(driver, thread, turn, ticket, step)
        await withdraw(driver, thread, turn)
    entries = opening_entries(deployment, thread, turn)
    first = _first_commit(turn, step)
    first.sync = bool(ticket and ticket.streaming)
    if not deployment.is_stored:
        first.documents = (deployment.document,)
    await driver.run(thread, entries, first, ticket)
    deployment.is_stored = True
    return None


async def _stand_in(driver: Driver, turn: Turn, ticket: Ticket | None, step: Opening, moved_run: str) -> None:
    if step == "claim" and (queued := await driver.store.run(turn.run)):
        await dismiss(driver, queued, "completed", Unbegun(same_as=moved_run, input_accepted=False))
    elif ticket:
        ticket.input_accepted = False
        ticket.accept(moved_run)


async def _hear(driver: Driver, thread: Thread, turn: Turn, ticket: Ticket | None, step: Opening) -> None:
    """While a person holds the thread, a message joins the run that waits for them."""
    assert thread.run is not None and turn.text is not None
    limit = driver.deployment.limits.max_context_bytes
    if thread.conversation.turns.get(thread.facts.turn, (0, 0))[0] + turn.size > limit // 2:
        raise HandrailError("LIMIT_EXCEEDED", f"the messages waiting for a person have passed {limit // 2:,} bytes")
    first = _first_commit(turn, step)
    first.run = Unbegun(same_as=thread.run.id).record(turn, thread.facts.root, thread.id, "completed")
    heard = e.Heard(turn.text, turn.media, turn.ceiling, turn.budgets)
    await append(driver, thread, [heard, e.Changed(turn.state)] if turn.state else [heard], first)
    driver.wake(turn.run)
    if ticket:
        ticket.accept(thread.run.id)


async def withdraw(driver: Driver, thread: Thread, turn: Turn) -> None:
    """Ends the run that waits, but only for a turn that may withdraw its waits and will then begin."""
    _check_withdrawable(thread, turn)
    opening_entries(driver.deployment, thread, turn)
    await cancel_idle(driver, thread)


async def resume(driver: Driver, thread: Thread, entries: list[e.Entry], ticket: Ticket | None) -> None:
    await check_resumable(driver.deployment, thread, driver.store)
    if ticket and driver.uses_workers:
        return await append(driver, thread, [*entries, e.Resumed()], Commit(dispatch=True))
    return await driver.run(thread, [*entries, e.Resumed()], Commit(sync=bool(entries)), ticket)


async def append(driver: Driver, thread: Thread, entries: list[e.Entry], first: Commit | None = None) -> None:
    """Commits entries that need no work from a model or a tool."""
    writer = Writer(driver.store, thread, first=first)
    for entry in entries:
        writer.add(entry, sync=True)
    await writer.flush()
    assert thread.run is not None
    driver.wake(thread.run.id)


async def cancel_idle(driver: Driver, thread: Thread) -> None:
    """Ends a run that no process is at work on."""
    assert thread.run is not None
    writer = Writer(driver.store, thread)
    end(writer, "cancelled")
    await writer.flush()
    driver.wake(thread.run.id)


async def dismiss(driver: Driver, queued: RunRecord, status: Status, outcome: Unbegun) -> None:
    """Closes a queued turn that will never begin. If it was refused, its keys may be used again."""
    turn = Unbegun.of(queued).turn
    freed = [key.hash for key in turn.keys] if turn and status != "cancelled" else []
    record = replace(queued, status=status, owner=None, request=json.encode(outcome))
    await driver.store.commit(Commit(sync=True, run=record, step="claim", freed_keys=freed))
    driver.wake(queued.id)


def _first_commit(turn: Turn, step: Opening) -> Commit:
    commit = Commit(step=step, keys=turn.keys if step == "begin" else ())
    if turn.budgets:
        commit.budget_limits = [(budget.name, budget.max_cost_micros) for budget in turn.budgets]
    return commit


def _check_withdrawable(thread: Thread, turn: Turn) -> None:
    assert thread.run is not None
    for wait in thread.run.waits.values():
        may_go = wait.kind in APPROVABLE
        if not (may_go and turn.if_waiting == "withdraw"):
            remedy = 'answer it, or pass if_waiting="withdraw"' if may_go else "it must be answered first"
            raise HandrailError("CONFLICT", f"thread {thread.id} has the open {wait.kind} wait {wait.id}; {remedy}")

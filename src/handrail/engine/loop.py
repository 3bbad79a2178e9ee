"""The one loop. It looks at the fold and does the next thing, so starting, resuming and recovering are the same."""

import asyncio
import inspect
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from typing import Any

from handrail.engine import broker, gate
from handrail.engine.answer import Answer, judge_answer
from handrail.engine.entering import enter
from handrail.engine.execution import Execution, Fatal, Objection, Suspended, log
from handrail.engine.model_call import ask_model
from handrail.engine.waits import new_wait, unknown_outcome
from handrail.engine.workspace import decoded
from handrail.engine.writer import Writer, load_thread
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.values import Failure
from handrail.stores.protocol import Stale

_ERROR_HOOK_SECONDS = 30


async def work(x: Execution, lane_id: str) -> Answer:
    """Takes the holder, or a child, from wherever the journal left it to an answer."""
    nodes = x.deployment.graph.nodes
    while True:
        run = x.run
        lane = run.lanes[lane_id]
        if lane.entering or run.arrival:
            await enter(x, lane)
        elif run.code_call:
            await gate.transfer(x, lane, [run.code_call])
        elif lane.calls:
            await broker.advance(x, lane, work)
            if not lane.calls and nodes[lane.agent].agent.hooks:
                await x.notify(lane, "after_step")
        elif lane.reply:
            answer = await judge_answer(x, lane)
            if nodes[lane.agent].agent.hooks:
                await x.notify(lane, "after_step")
                if answer:
                    await x.notify(lane, "on_complete", output=answer.value)
            if answer:
                return answer
        elif nodes[lane.agent].model_grant:
            await ask_model(x, lane)
        else:
            if not run.waits:
                x.add(e.Waited(new_wait(x.thread, "person", None, {})))
            raise Suspended


async def drive(x: Execution) -> None:
    """Works on a run until it ends or waits. If this raises, the run is left as a crash would leave it."""
    x.task = asyncio.current_task()
    seconds_left = x.limits.max_active_seconds - x.active_ms / 1000
    deadline = asyncio.get_running_loop().call_later(seconds_left, x.interrupt, "deadline")
    resources = AsyncExitStack() if x.deployment.makes_deps else None
    try:
        try:
            await _work_to_a_stop(x, resources)
        except asyncio.CancelledError:
            if x.interruption not in ("cancel", "deadline"):
                raise
            await _end_interrupted(x)
        except Exception as error:
            if x.writer.has_failed or isinstance(error, HandrailError | Stale):
                raise
            # Left running, it would meet the same error at every recovery, and block its thread for good.
            log.exception("run %s met an unexpected error", x.run.id)
            x.interruption = "fault"
            await x.writer.flush()
            await _end_interrupted(x)
        x.task = None
        await x.writer.flush()
    finally:
        x.task = None
        deadline.cancel()
        if resources:
            await _release(resources)


def end(writer: Writer, status: str, error: HandrailError | None = None) -> None:
    """Ends a run without an answer. It needs no definitions. A write that was under way keeps a wait."""
    run = writer.thread.run
    assert run is not None
    for call in run.calls.values():
        if call.write_at and not (call.result or call.wait or call.answer("unknown_outcome")):
            writer.add(unknown_outcome(writer.thread, call))
    writer.add(
        e.Ended("cancelled" if status == "cancelled" else "failed", error=Failure.of(error) if error else None),
        sync=True,
    )


async def _work_to_a_stop(x: Execution, resources: AsyncExitStack | None) -> None:
    try:
        x.deps = await _open_deps(x, resources) if resources else x.deployment.deps
        answer = await work(x, "")
        if x.workspace.is_touched:
            x.keep_changes()
        if x.fault or x.interruption:
            await x.check_in()
        x.add(e.Ended("completed", answer.replacement, answer.typed_by), sync=True)
    except Suspended:
        if x.interruption == "cancel":
            await x.check_in()
        x.add(e.Paused(x.active_ms), sync=True)
    except HandrailError as error:
        if error.code == "STORAGE_UNAVAILABLE":
            raise
        await _fail(x, error)


async def _fail(x: Execution, error: HandrailError) -> None:
    x.task = None
    if x.deployment.graph.nodes[x.run.agent].agent.hooks:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ERROR_HOOK_SECONDS):
                await x.notify(x.run.holder, "on_error", x.run.agent, error=error)
    x.keep_changes()
    for entry in error.entries if isinstance(error, Fatal) else ():
        x.writer.add(entry)
    end(x.writer, "cancelled" if x.interruption == "cancel" else "failed", None if error is _CANCELLED else error)


_CANCELLED = HandrailError("CONFLICT", "the run was cancelled")


async def _end_interrupted(x: Execution) -> None:
    """The interruption may have cut into a commit, so the ending is written on what the store really holds."""
    task, x.task, run_id, old = asyncio.current_task(), None, x.run.id, x.writer
    while task and task.cancelling():
        task.uncancel()
    store = old.store
    run = await store.run(run_id)
    record = await store.thread(run.thread) if run else None
    thread = await load_thread(store, record) if record else None
    if thread is None or thread.run is None or thread.run.id != run_id:
        raise Stale
    # Readers follow the feed row by row, so they need those of a commit that landed unheard.
    if old.unheard and old.unheard[-1].journal == thread.journal and old.unheard[-1].seq < thread.head:
        for row in old.unheard:
            x.feed.publish(row)
    x.writer = x.workspace.writer = Writer(store, thread, x.feed)
    x.writer.landed, x.writer.on_landing, x.writer.keeps_run = old.landed, old.on_landing, old.keeps_run
    x.workspace.users = 0
    x.workspace.discard()
    if x.run.status == "running":
        seconds = x.limits.max_active_seconds
        errors = {
            "deadline": HandrailError("TIMEOUT", f"the run was active for longer than max_active_seconds={seconds}"),
            "fault": HandrailError("INVALID_OUTPUT", "a step could not be handled; the log says why"),
        }
        await _fail(x, errors.get(x.interruption or "", _CANCELLED))


async def _open_deps(x: Execution, resources: AsyncExitStack) -> Any:
    what, state = "the deps factory", decoded(x.thread.facts.state)
    try:
        # It comes back in a list so that it is not awaited yet: one that can also be entered must be, to be released.
        [deps] = await x.call(what, lambda: [x.deployment.deps(x.thread.principal, state)])
        if inspect.isawaitable(deps) and not isinstance(deps, AbstractAsyncContextManager):
            deps = await x.call(what, lambda: deps)
        if isinstance(deps, AbstractAsyncContextManager):
            return await x.call(what, resources.enter_async_context, deps)
        return await x.call(what, resources.enter_context, deps) if isinstance(deps, AbstractContextManager) else deps
    except Objection as objection:
        raise HandrailError("INVALID_CONFIG", str(objection)) from None


async def _release(resources: AsyncExitStack) -> None:
    try:
        await resources.aclose()
    except Exception:
        log.exception("closing deps failed")

"""Running a tool's function. A write's intent is on disk first, and one whose outcome is unknown is not guessed at."""

import asyncio
import contextvars
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from handrail.definitions.agent import Transfer
from handrail.definitions.shape import Misfit, json_text
from handrail.definitions.tool import Tool
from handrail.engine import account
from handrail.engine.execution import Execution, Fatal, Suspended, log
from handrail.engine.proposals import proposal_of
from handrail.engine.waits import unknown_outcome
from handrail.errors import HandrailError, ToolError
from handrail.journal import entries as e
from handrail.journal.run import Call
from handrail.messages import Media, media_bytes, storable, text_bytes

MAX_ATTEMPTS = 3
_RETRY_PAUSE_SECONDS = 0.1


@cache
def _threads_of(pid: int) -> ThreadPoolExecutor:
    """The event loop's own pool has a handful of threads, and a call that queued for one would spend its timeout
    there. A forked process needs a pool of its own, since its parent's idle threads do not come with it."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="handrail-tool")


class _Failed(Exception):
    """The function raised or timed out. The text is safe to show to a model."""


def parse_arguments(tool: Tool, call: Call) -> dict[str, Any]:
    try:
        return tool.arguments.parse(call.call.arguments)  # type: ignore[no-any-return]
    except Misfit:
        raise
    except Exception:
        log.exception("a validator of tool %s failed", tool.name)
        raise Misfit(["they could not be checked"]) from None


async def perform(x: Execution, tool: Tool, call: Call, arguments: dict[str, Any]) -> e.Finished:
    if call.attempts >= MAX_ATTEMPTS:
        return e.Finished(call.call.id, f"The tool was interrupted {MAX_ATTEMPTS} times, and gave no result.", True)
    try:
        return await _attempt(x, tool, call, arguments)
    except _Failed as failure:
        if tool.effect != "write":
            return e.Finished(call.call.id, str(failure), True)
    return await settle_uncertain(x, tool, call, True)


async def settle_uncertain(x: Execution, tool: Tool, call: Call, is_granted: bool) -> e.Finished:
    """A write began and gave no result. In order: a person's word, a safe retry, `reconcile`, a wait."""
    assert call.write_at is not None
    if answer := call.answer("unknown_outcome"):
        if answer.verdict == "done":
            return e.Finished(call.call.id, answer.text or "Done.", is_json=answer.is_json)
        return e.Finished(call.call.id, "The call was interrupted. A person checked: nothing happened.", True)
    # The window alone would not do: on a clock that is behind the first attempt's, even an empty one is open.
    may_retry, retry_until = is_granted and tool.idempotent, call.write_at + tool.retry_seconds
    while may_retry and call.attempts < MAX_ATTEMPTS and _is_over(x) and time.time() < retry_until:
        await asyncio.sleep(_RETRY_PAUSE_SECONDS * call.attempts)
        try:
            result = await _attempt(x, tool, call, parse_arguments(tool, call))
        except _Failed:
            continue
        except Misfit:
            break
        # That this attempt did nothing says nothing of the one before it.
        if result.error:
            break
        return result
    if tool.reconcile and _is_over(x) and (reconciled := await _reconcile(x, tool, tool.reconcile, call)):
        return reconciled
    x.add(unknown_outcome(x.thread, call))
    raise Suspended


def _is_over(x: Execution) -> bool:
    return all(attempt.done() for attempt in x.stragglers)


async def _attempt(x: Execution, tool: Tool, call: Call, arguments: dict[str, Any]) -> e.Finished:
    is_write = tool.effect == "write"
    await account.admit(x, call.lane, "retry" if call.attempts else "tool", tool.cost_micros)
    x.add(e.Began(call.call.id, tool.cost_micros, time.time() if is_write else None), sync=is_write)
    x.writes += is_write
    try:
        await x.writer.flush()
        leading = (x.context(call.lane.agent, call.call.id),) if tool.takes_context else ()
        value = await _invoke(x, tool, tool.fn, tool.is_async, leading, arguments)
    except ToolError as error:
        return e.Finished(call.call.id, storable(error.message), True)
    finally:
        x.writes -= is_write
    return _result(x, tool, call, value)


async def _reconcile(x: Execution, tool: Tool, reconcile: Callable[..., Any], call: Call) -> e.Finished | None:
    nothing_happened = "The call was interrupted, and nothing happened."
    await x.writer.flush()
    try:
        given = (x.context(call.lane.agent, call.call.id), parse_arguments(tool, call))
        value = await _invoke(x, tool, reconcile, iscoroutinefunction(reconcile), given, {})
    except ToolError as error:
        return e.Finished(call.call.id, f"{nothing_happened} {storable(error.message)}", True)
    except _Failed, Misfit:
        return None
    if value is False:
        return e.Finished(call.call.id, nothing_happened, True)
    return None if value is None else _result(x, tool, call, value)


async def _invoke(
    x: Execution,
    tool: Tool,
    function: Callable[..., Any],
    is_async: bool,
    leading: tuple[Any, ...],
    named: dict[str, Any],
) -> Any:
    x.workspace.users += 1
    try:
        try:
            async with asyncio.timeout(tool.timeout):
                if is_async:
                    return await function(*leading, **named)
                return await _in_a_thread(x, tool, lambda: function(*leading, **named))
        finally:
            x.workspace.users -= 1
    except ToolError:
        x.workspace.discard()
        raise
    except (Exception, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        x.workspace.discard()
        log.error("tool %s failed in run %s", tool.name, x.run.id, exc_info=error)
        raise _Failed("The tool timed out." if isinstance(error, TimeoutError) else "The tool failed.") from None


async def _in_a_thread(x: Execution, tool: Tool, function: Callable[[], Any]) -> Any:
    attempt = _threads_of(os.getpid()).submit(contextvars.copy_context().run, function)
    try:
        value = await asyncio.wrap_future(attempt)
    finally:
        # A thread cannot be stopped. The run stays this process's until it ends, so that nobody resolves it early.
        if not attempt.done() and tool.effect == "write":
            x.stragglers = (*x.stragglers, attempt)
            x.writer.keeps_run = True
    return await value if isawaitable(value) else value


def _result(x: Execution, tool: Tool, call: Call, value: Any) -> e.Finished:
    call_id, media = call.call.id, ()
    try:
        if isinstance(value, Transfer):
            if call.lane.id:
                return e.Finished(call_id, "The tool ran and asked for a handoff, but you cannot hand off.")
            return e.Finished(call_id, "The tool ran and asked for a handoff.", proposal=proposal_of(value))
        if isinstance(value, Media) or (isinstance(value, list) and any(isinstance(part, Media) for part in value)):
            value, media = split_media(value if isinstance(value, list) else [value])
        content = storable(value) if isinstance(value, str) else json_text(value)
    except ValueError, RecursionError, HandrailError:
        log.exception("tool %s returned a %s, which JSON cannot hold", tool.name, type(value).__name__)
        return e.Finished(call_id, "The tool ran, but its result could not be recorded.", tool.effect != "write")
    if (size := text_bytes(content) + (media_bytes(media) if media else 0)) > x.limits.max_context_bytes:
        limit = f"max_context_bytes={x.limits.max_context_bytes:,}"
        x.fault = Fatal("LIMIT_EXCEEDED", f"tool {tool.name} returned {size:,} bytes, more than {limit}")
        return e.Finished(call_id, "The tool ran, but its result was too large to keep.", tool.effect != "write")
    return e.Finished(call_id, content, False, not isinstance(value, str), media)


def split_media(parts: list[Any]) -> tuple[str, Any]:
    """The text of a list of parts, and its images and files."""
    texts = (part if isinstance(part, str) else json_text(part) for part in parts if not isinstance(part, Media))
    return "\n".join(texts), tuple(part for part in parts if isinstance(part, Media))

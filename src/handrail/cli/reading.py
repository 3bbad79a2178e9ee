"""`handrail threads`, `waits` and `show`. They start no work and create no store."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import typer

from handrail import AuditRecord, HandrailError, Message, Result, Runtime, ThreadInfo, Wait
from handrail.cli.common import JsonOption, RuntimeArgument, echo, note, one_line, print_json, print_table, run_in
from handrail.cli.narration import aside, call_of, moment, print_outcome, speak, stage_of
from handrail.errors import if_found, suggestion
from handrail.runtime.latest import TurnRecord
from handrail.runtime.records import MAX_PAGE

Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.  [default: every tenant's]")]
Subject = Annotated[
    str | None, typer.Option(metavar="SUBJECT", help='Only this principal\'s, in --tenant or else in "default".')
]
After = Annotated[str | None, typer.Option(metavar="ID", help="Begin after this id, the last of the page before.")]
Limit = Annotated[int, typer.Option(min=1, max=MAX_PAGE, metavar="N", help="The most to list.")]

_RESULT_WIDTH = 200


def threads(
    runtime: RuntimeArgument,
    tenant: Tenant = None,
    principal: Subject = None,
    after: After = None,
    limit: Limit = 50,
    json: JsonOption = False,
) -> None:
    """List threads, newest first."""

    def row(thread: ThreadInfo) -> Sequence[object]:
        holder = f"moved to {thread.moved_to}" if thread.moved_to else thread.holder or ""
        return thread.id, thread.principal.tenant, thread.principal.subject, moment(thread.updated_at), holder

    found = run_in(runtime, lambda runtime: _page(runtime.threads, tenant, principal, after, limit))
    _print_page(found, json, "threads", ("THREAD", "TENANT", "PRINCIPAL", "UPDATED", "HOLDER"), row)


def waits(
    runtime: RuntimeArgument,
    tenant: Tenant = None,
    principal: Subject = None,
    after: After = None,
    limit: Limit = 50,
    json: JsonOption = False,
) -> None:
    """List what waits for a person, oldest first.

    A long call is cut short here. `handrail show MODULE:RUNTIME WAIT` gives all of it, with its digest.
    """

    def row(wait: Wait) -> Sequence[object]:
        who = (wait.principal.tenant, wait.principal.subject)
        return wait.id, wait.kind, *who, moment(wait.created_at), wait.agent, one_line(call_of(wait), 60)

    found = run_in(runtime, lambda runtime: _page(runtime.waits, tenant, principal, after, limit))
    _print_page(found, json, "open waits", ("WAIT", "KIND", "TENANT", "PRINCIPAL", "SINCE", "AGENT", "CALL"), row)


async def _page[Listed: (ThreadInfo, Wait)](
    read: Callable[..., Awaitable[list[Listed]]], tenant: str | None, subject: str | None, after: str | None, limit: int
) -> tuple[list[Listed], bool]:
    """A page, and whether more follow it."""
    page = await read(tenant=tenant, principal=subject, after=after, limit=limit)
    return page, len(page) == limit and bool(await read(tenant=tenant, principal=subject, after=page[-1].id, limit=1))


def _print_page[Listed: (ThreadInfo, Wait)](
    found: tuple[list[Listed], bool],
    json: bool,
    what: str,
    headings: Sequence[str],
    row: Callable[[Listed], Sequence[object]],
) -> None:
    page, has_more = found
    if json:
        print_json(page)
    elif page:
        print_table(headings, map(row, page))
    else:
        note(f"No {what}.")
    if has_more:
        note(f"There are more: add --after {page[-1].id}")


def show(
    runtime: RuntimeArgument,
    id: Annotated[str, typer.Argument(metavar="ID", help="A thread, or a run or a wait in one.")],
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N turns.")] = None,
    seen_by: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Only the history that this agent is shown, after filters.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show a thread's turns, handoffs and waits.

    Each handoff comes with its audit record. Long tool results are cut short, except with --json.
    """
    if last and seen_by:
        raise HandrailError("INVALID_INPUT", "give --last or --seen-by, not both")

    async def read(runtime: Runtime) -> None:
        thread = await runtime.thread(await _thread_of(runtime, id))
        if seen_by is not None:
            return await _show_view(runtime, thread.id, seen_by, json)
        holders, turns = await runtime.holders(thread.id), await _turns(runtime, thread.id, last)
        # A run that moved went on elsewhere, so this thread's journal does not say how it ended.
        results = [await runtime.inspect(t.result.run) if t.result.to_thread else t.result for t in turns]
        if json:
            return print_json(_as_json(thread, holders, turns, results))
        _print_heading(thread, holders)
        for turn, result in zip(turns, results, strict=True):
            _print_turn(turn, result)
        return None

    run_in(runtime, read)


async def _thread_of(runtime: Runtime, id: str) -> str:
    if id.isprintable():
        if await if_found(runtime.thread(id)):
            return id
        if wait := await runtime.wait(id):
            return wait.thread
        if run := await if_found(runtime.inspect(id)):
            return run.to_thread or run.thread
    raise HandrailError("NOT_FOUND", f"there is no thread, run or open wait {one_line(id, 300)}")


async def _turns(runtime: Runtime, thread: str, last: int | None) -> list[TurnRecord]:
    turns = await runtime.turns(thread, limit=min(last or MAX_PAGE, MAX_PAGE))
    while turns[0].place and len(turns) != last:
        limit = min(last - len(turns), MAX_PAGE) if last else MAX_PAGE
        turns[:0] = await runtime.turns(thread, before=turns[0].place, limit=limit)
    return turns


async def _show_view(runtime: Runtime, thread: str, agent: str, json: bool) -> None:
    messages = await runtime.messages(thread, agent)
    if not messages and agent not in runtime.graph.nodes:
        raise HandrailError("NOT_FOUND", f'there is no agent "{agent}"{suggestion(agent, runtime.graph.nodes)}')
    if json:
        return print_json(messages)
    if not messages:
        note(f"{agent} has been shown nothing of this thread.")
    for message in messages:
        _print_message(message)
    return None


def _as_json(thread: ThreadInfo, holders: list[str], turns: list[TurnRecord], results: list[Result[Any]]) -> Any:
    return {
        "thread": thread,
        "holders": holders,
        "runs": [result.to_dict() for result in results],
        "messages": [message for turn in turns for message in turn.messages],
        "audit": [record for turn in turns for record in turn.audit],
        "waits": [wait for result in results for wait in result.waiting],
    }


def _print_heading(thread: ThreadInfo, holders: list[str]) -> None:
    echo(f"Thread     {one_line(thread.id)}", bold=True)
    echo(f"Principal  {one_line(thread.principal.subject)} (tenant {one_line(thread.principal.tenant)})")
    echo(f"Moved to   {thread.moved_to}" if thread.moved_to else f"Holders    {' -> '.join(holders) or 'none'}")


def _print_turn(turn: TurnRecord, result: Result[Any]) -> None:
    echo()
    if turn.events:
        echo(moment(turn.events[0].time), dim=True)
    for message in turn.messages:
        _print_message(message)
    for record in turn.audit:
        _print_audit(record)
    print_outcome(result)


def _print_message(message: Message) -> None:
    if message.role == "tool":
        aside(f"{message.tool} {'failed' if message.error else 'gave'}: {message.content}", _RESULT_WIDTH)
    elif message.kind != "said":
        speak(f"({message.kind})", message.content)
    elif message.content.strip():
        speak(message.agent or message.role, message.content)
    for media in message.media:
        aside(f"attached: {media.name or 'a file'} ({media.media_type})")
    for call in message.calls:
        aside(f"{message.agent} calls {call.name} {call.arguments}", _RESULT_WIDTH)


def _print_audit(record: AuditRecord) -> None:
    verdict = f"rejected as {record.reason}, then {record.then}" if record.reason else record.verdict
    aside(f"handoff {record.source} -> {record.target}: {verdict}", fg="yellow" if record.reason else "magenta")
    details = [
        *(("problem", problem) for problem in record.problems),
        ("task", record.task + (f", version {record.version}" if record.version else "")),
        ("filter", record.filter),
        ("before", ", ".join(record.authority_before)),
        ("after", ", ".join(record.authority_after)),
        ("packet", record.packet_id),
        ("stage", record.stage and stage_of(record.stage, record.checks)),
        ("moved", record.to_thread and f"to {record.to_thread}"),
    ]
    for name, value in details:
        if value:
            aside(f"  {name:<8}{value}")

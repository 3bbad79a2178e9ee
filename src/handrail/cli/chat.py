"""`handrail chat`."""

from typing import Annotated

import typer

from handrail import HandrailError, Principal, Runtime
from handrail.cli.common import (
    ByOption,
    RuntimeArgument,
    default_principal,
    echo,
    is_terminal,
    note,
    run_in,
    text_option,
)
from handrail.cli.conversation import Conversation, piped_lines
from handrail.cli.narration import aside, print_wait
from handrail.errors import if_found, suggestion


def chat(
    runtime: RuntimeArgument,
    thread: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with this thread, or create it.  [default: a new one]")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="The entry agent of a new thread.  [default: the first]")
    ] = None,
    principal: Annotated[
        str | None, text_option("SUBJECT", "Whom you write as.  [default: the thread's own, or local]")
    ] = None,
    tenant: Annotated[str | None, text_option("NAME", "The principal's tenant.")] = None,
    by: ByOption = None,
) -> None:
    """Talk to your agents, and see each handoff and the cost.

    Each line is a turn, typed or piped. /help lists what else a line can be. With piped lines, the exit status
    is 1 if any turn failed.
    """

    async def converse(runtime: Runtime) -> None:
        entries = runtime.graph.entries
        if agent is not None and agent not in entries:
            raise HandrailError("INVALID_INPUT", f'"{agent}" is not an entry agent{suggestion(agent, entries)}')
        owner = await _owner(runtime, thread)
        subject = principal or (owner.subject if owner else default_principal(runtime))
        who = Principal(subject, tenant or (owner.tenant if owner else "default"))
        conversation = Conversation(runtime, agent or entries[0], who, by)
        conversation.thread = thread
        if is_terminal():
            echo(f"You are {who.subject} (tenant {who.tenant}). /help lists commands, and Ctrl-D leaves.", dim=True)
        if thread and owner:
            await _pick_up(conversation, thread)
        try:
            await (conversation.at_terminal() if is_terminal() else conversation.play(piped_lines()))
        finally:
            if conversation.thread:
                note(f"Thread: {conversation.thread}")
        if conversation.has_failed and not is_terminal():
            raise typer.Exit(1)

    run_in(runtime, converse, creates=True)


async def _owner(runtime: Runtime, thread: str | None) -> Principal | None:
    info = None if thread is None else await if_found(runtime.thread(thread))
    return info.principal if info else None


async def _pick_up(conversation: Conversation, thread: str) -> None:
    runtime = conversation.runtime
    while (info := await runtime.thread(thread, principal=conversation.principal)).moved_to:
        thread = info.moved_to
    aside(f"[{info.holder} holds thread {thread}]")
    conversation.thread, conversation.waits = thread, (await runtime.turns(thread, limit=1))[0].result.waiting
    for wait in conversation.waits:
        print_wait(wait)

"""`handrail approve`, `reject`, `resolve`, `cancel` and `recover`: what an operator does to runs that exist."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from handrail import Handle, HandrailError, Principal, Result, Runtime, Wait
from handrail.cli.common import (
    ByOption,
    JsonOption,
    RuntimeArgument,
    ask,
    is_terminal,
    login_name,
    note,
    print_json,
    run_in,
)
from handrail.cli.narration import Narrator, answer_in, print_outcome, print_wait, takes_approval
from handrail.errors import if_found

WaitArgument = Annotated[str, typer.Argument(metavar="WAIT", help="The wait's id, from `handrail waits`.")]
Tenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="Refuse a wait of any other tenant.  [default: the wait's own]")
]

Answer = Callable[[Runtime, Principal, Wait | None], Awaitable[Handle[Any]]]


def approve(
    runtime: RuntimeArgument,
    wait: WaitArgument,
    digest: Annotated[
        str | None, typer.Option(metavar="HEX", help="Approve only if the call has this digest, and do not ask.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even at a terminal.")] = False,
    by: ByOption = None,
    tenant: Tenant = None,
    json: JsonOption = False,
) -> None:
    """Let the call behind a wait run, once.

    It shows the exact call, and at a terminal asks before it goes on. The run continues in this process.
    """

    async def answer(runtime: Runtime, who: Principal, shown: Wait | None) -> Handle[Any]:
        is_asked = shown and takes_approval(shown) and is_terminal() and not (yes or digest or json)
        if is_asked and (await ask(runtime, "Approve this call? [y/N] ") or "").strip().lower() not in ("y", "yes"):
            note("Not approved. The wait stays open.")
            raise typer.Exit(1)
        seen = shown.digest if shown and digest is None else digest
        return await runtime.approve(wait, by=who, digest=seen, wait=False)

    run_in(runtime, lambda runtime: _answer(runtime, wait, "approved", answer, by, tenant, json))


def reject(
    runtime: RuntimeArgument,
    wait: WaitArgument,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. The model is told.", show_default=False)] = "",
    by: ByOption = None,
    tenant: Tenant = None,
    json: JsonOption = False,
) -> None:
    """Refuse the call behind a wait.

    The model is told, and the run continues in this process.
    """

    def answer(runtime: Runtime, who: Principal, _: Wait | None) -> Awaitable[Handle[Any]]:
        return runtime.reject(wait, by=who, reason=reason, wait=False)

    run_in(runtime, lambda runtime: _answer(runtime, wait, "rejected", answer, by, tenant, json))


def resolve(
    runtime: RuntimeArgument,
    wait: WaitArgument,
    done: Annotated[bool, typer.Option("--done", help="The write took effect.")] = False,
    not_done: Annotated[bool, typer.Option("--not-done", help="Nothing happened.")] = False,
    result: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --done: what the model is given as the tool's result.")
    ] = None,
    by: ByOption = None,
    tenant: Tenant = None,
    json: JsonOption = False,
) -> None:
    """Say whether an interrupted write took effect.

    Check the system that the tool writes to first. The call does not run again either way, and the run
    continues in this process.
    """
    if done == not_done:
        raise HandrailError("INVALID_INPUT", "say what became of the write, with either --done or --not-done")
    if not_done and result is not None:
        raise HandrailError("INVALID_INPUT", "a write that was not done has no --result")

    def answer(runtime: Runtime, who: Principal, _: Wait | None) -> Awaitable[Handle[Any]]:
        return runtime.resolve(wait, by=who, done=done, result=result, wait=False)

    run_in(runtime, lambda runtime: _answer(runtime, wait, "done" if done else "not_done", answer, by, tenant, json))


async def _answer(
    runtime: Runtime, wait_id: str, verdict: str, answer: Answer, by: str | None, tenant: str | None, json: bool
) -> None:
    owner = await if_found(runtime.owner(wait_id))
    if owner is None or tenant not in (None, owner[0].tenant):
        where = "" if tenant is None else f" in tenant {tenant}"
        raise HandrailError("NOT_FOUND", f"there is no wait {wait_id}{where}; `handrail waits` lists the open ones")
    who, wait = Principal(by or login_name(), owner[0].tenant), await runtime.wait(wait_id)
    if wait and not json:
        print_wait(wait)
    try:
        handle = await answer(runtime, who, wait)
        if wait and not json:
            await Narrator().follow(handle, wait_id)
        result = await handle.result()
    except asyncio.CancelledError:
        note("Interrupted. If the answer was stored, `handrail recover` continues the run.")
        raise
    _print_result(result, json)
    await _check_that_it_counted(handle, wait_id, wait, verdict)
    if result.status == "failed" and wait:
        raise typer.Exit(1)


async def _check_that_it_counted(handle: Handle[Any], wait_id: str, wait: Wait | None, verdict: str) -> None:
    """The runtime takes a late answer quietly, but someone who rejects a call must learn that it ran."""
    answers = [event async for event in handle.events() if event.data.get("wait") == wait_id]
    if answers and answers[0].data["verdict"] != verdict:
        raise HandrailError("CONFLICT", f"your answer came too late: the wait was {answer_in(answers[0])}")
    if answers and not wait:
        note(f"Nothing changed: the wait was already {answer_in(answers[0])}.")
    # Resolving the write of a run that has ended resumes nothing, and so leaves no event.
    elif not answers and not (wait and wait.kind == "unknown_outcome"):
        raise HandrailError("CONFLICT", "your answer came too late: the run had ended, and the wait was closed")


def cancel(
    runtime: RuntimeArgument,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id, from `handrail show`.")],
    json: JsonOption = False,
) -> None:
    """End a run, whichever process has it.

    A write that this interrupts keeps a wait, for `handrail resolve`.
    """
    result = run_in(runtime, lambda runtime: runtime.cancel(run))
    _print_result(result, json)
    if result.status != "cancelled":
        note("Nothing changed: the run had already ended.")


def recover(runtime: RuntimeArgument, json: JsonOption = False) -> None:
    """Continue every run whose process died.

    It also continues those whose approval expired. The exit status is 1 if any of them failed or could not go on.
    """
    results = run_in(runtime, lambda runtime: runtime.recover())
    if json:
        print_json([result.to_dict() for result in results])
    elif not results:
        note("Nothing to recover.")
    else:
        for result in results:
            print_outcome(result)
    if any(result.error and result.status != "cancelled" for result in results):
        raise typer.Exit(1)


def _print_result(result: Result[Any], json: bool) -> None:
    if json:
        print_json(result.to_dict())
    else:
        print_outcome(result)

"""`handrail check`."""

from typing import Annotated

import typer

from handrail.cli.common import JsonOption, echo, one_line, print_json
from handrail.contracts import accept
from handrail.contracts.shape import MAX_SOURCE_BYTES, read_shape


def check(
    packet: Annotated[
        typer.FileBinaryRead, typer.Argument(metavar="PACKET.json", help="The packet; - is standard input.")
    ],
    task_id: Annotated[str | None, typer.Option(metavar="ID", help="The task that it must be for.")] = None,
    allowed_tools: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help='The tools that the receiver may hold, with commas between; "" for none.'),
    ] = None,
    state_version: Annotated[str | None, typer.Option(metavar="TEXT", help="The task's current version.")] = None,
    evidence: Annotated[
        list[str] | None, typer.Option(metavar="REFERENCE", help="Evidence that exists. Repeat it for each piece.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Check a handoff packet, and list every problem with it.

    The verdict is ok, invalid, stale or unauthorized, and the exit status is 0 only for ok. The shape is always
    checked; each option adds a check.
    """
    source = packet.read(MAX_SOURCE_BYTES + 1)
    # What no option speaks for is compared with the packet's own word, and reported as not checked.
    own = read_shape(source)[0]
    own_tools = (own and own.authority and own.authority.allowed_tools) or ()
    tools = [name.strip() for names in allowed_tools or () for name in names.split(",") if name.strip()]
    verdict = accept(
        source,
        task_id=own and own.task_id if task_id is None else task_id,
        allowed_tools=own_tools if allowed_tools is None else tools,
        state_version=state_version,
        evidence=evidence,
    )
    compared = {
        "task": task_id,
        "tools": allowed_tools,
        "state version": own and own.state_version and state_version,
        "evidence": evidence,
    }
    unchecked = [name for name, given in compared.items() if given is None]
    if json:
        print_json({"ok": verdict.ok, "reason": verdict.reason, "problems": verdict.problems, "unchecked": unchecked})
    else:
        echo(verdict.reason or "ok", bold=True, fg="green" if verdict.ok else "red")
        for problem in verdict.problems:
            echo(f"  {one_line(problem)}")
        if unchecked and verdict.ok:
            echo(f"  Not checked: {', '.join(unchecked)}. See --help.", dim=True)
    if not verdict.ok:
        raise typer.Exit(1)

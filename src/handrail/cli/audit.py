"""`handrail audit` and `handrail graph`."""

import json as standard_json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from handrail import Runtime
from handrail.authority import drawing, reach
from handrail.authority.reach_report import Finding, Report, Route, strength
from handrail.cli.common import (
    JsonOption,
    RuntimeArgument,
    echo,
    load_runtime,
    one_line,
    print_json,
    print_table,
    run_in,
)
from handrail.errors import HandrailError, suggestion

Grants = list[str] | None

_MOST_FINDINGS_SHOWN = 50
_UNPROVEN = "not proven: the search gave up before it could rule this out"


def audit(
    runtime: RuntimeArgument,
    require_approval: Annotated[
        Grants, typer.Option(metavar="GRANT", help="Fail if this, such as tool:refund, can run unapproved.")
    ] = None,
    staff: Annotated[
        bool, typer.Option("--staff", help="For --require-approval: a user's own confirmation is not enough.")
    ] = False,
    each_call: Annotated[
        bool, typer.Option("--each-call", help="For --require-approval: an approved handoff is not enough.")
    ] = False,
    forbid: Annotated[Grants, typer.Option(metavar="GRANT", help="Fail if this can be reached at all.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="REPORT.json", help="Fail if more is allowed than in this saved --json.")
    ] = None,
    entry: Annotated[Grants, typer.Option(metavar="AGENT", help="Look only from this entry agent.")] = None,
    json: JsonOption = False,
) -> None:
    """List or check the tools that each entry agent can ever reach.

    Each comes with its path and the approvals on the way. Nothing runs, and the store is not opened. A check that
    fails prints the path and exits 1. Options that take a grant or an agent may be repeated.
    """
    loaded, gated, forbidden = load_runtime(runtime), require_approval or [], forbid or []
    for grant in (*gated, *forbidden):
        if grant not in (known := loaded.graph.known_grants):
            raise typer.BadParameter(one_line(f'grant "{grant}" names nothing{suggestion(grant, known)}'))
    if (staff or each_call) and not gated:
        raise typer.BadParameter("--staff and --each-call say what --require-approval accepts; give that too")
    report = reach.audit(loaded.graph, loaded.deployment.limits, entry or ())
    checks = [(_approved(report, grant), report.unapproved(grant, staff=staff, each_call=each_call)) for grant in gated]
    checks += [(f"{grant} cannot be reached", report.forbidden(grant)) for grant in forbidden]
    if baseline:
        checks.append((f"nothing is allowed beyond {baseline}", report.wider_than(_read_report(baseline))))
    findings = [finding for _, found in checks for finding in found]
    if json:
        print_json({**msgspec.structs.asdict(report), "findings": findings})
    elif checks:
        for success, found in checks:
            _print_check(success, found)
    else:
        _print_report(report)
    if findings:
        raise typer.Exit(1)


def graph(
    runtime: RuntimeArgument,
    format: Annotated[Literal["mermaid", "dot"], typer.Option(help="The language to draw in.")] = "mermaid",
    thread: Annotated[str | None, typer.Option(metavar="ID", help="Mark the path that this thread took.")] = None,
) -> None:
    """Draw the agents, edges, grants and approvals, as Mermaid or DOT."""
    loaded = load_runtime(runtime)
    paths = [] if thread is None else run_in(loaded, lambda runtime: _paths_of(runtime, thread))
    echo((drawing.mermaid if format == "mermaid" else drawing.dot)(loaded.graph, *paths))


async def _paths_of(runtime: Runtime, thread: str) -> list[list[str]]:
    """Who began each turn and each transfer that was admitted, here and on the threads that this one moved to."""
    events = await runtime.timeline(thread)
    paths = [[event.agent] for event in events if event.type == "run.started"]
    paths += ([each.source, each.target] for each in await runtime.audit(thread) if each.verdict == "accepted")
    moved_to = (await runtime.thread(thread)).moved_to
    return paths + (await _paths_of(runtime, moved_to) if moved_to else [])


def _read_report(path: Path) -> Report:
    try:
        return msgspec.convert(standard_json.loads(path.read_bytes()), Report)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise HandrailError(
            "INVALID_INPUT", f"{path} is not a saved report ({error}); make one with handrail audit --json"
        ) from None


def _approved(report: Report, grant: str) -> str:
    weakest = min(report.using(grant), key=lambda r: (strength(r.call_approval), strength(r.approval)), default=None)
    if weakest is None:
        return f"{grant} cannot be reached"
    if weakest.call_approval == "none":
        return f"{grant} is behind {weakest.approval} approval of a handoff or a child, though not of each call"
    return f"{grant} needs {weakest.call_approval} approval of each call"


def _print_check(success: str, findings: list[Finding]) -> None:
    if not findings:
        echo(f"ok: {one_line(success)}", fg="green")
    for finding in findings[:_MOST_FINDINGS_SHOWN]:
        echo(f"FAIL: {one_line(finding.problem)}", fg="red", bold=True)
        echo(f"  {finding.route}")
        for remark in _remarks(finding.route):
            echo(f"  {remark}")
    if len(findings) > _MOST_FINDINGS_SHOWN:
        echo(f"... and {len(findings) - _MOST_FINDINGS_SHOWN:,} more; --json lists them all")


def _remarks(route: Route) -> Iterator[str]:
    if route.past:
        yield f"past {', '.join(route.past)}"
    if not route.proven:
        yield _UNPROVEN


def _print_report(report: Report) -> None:
    for entry, group in groupby(report.routes, lambda route: route.entry):
        routes = list(group)
        echo(f"From {entry}, the holder may be: {', '.join(route.agent for route in routes if route.tool is None)}")
        if rows := [_row(route) for route in routes if route.tool]:
            print_table(["TOOL", "EFFECT", "APPROVAL", "PATH", "NOTES"], rows)
        echo()
    echo(f"Never reached: {', '.join(report.unreachable) or 'nothing'}")


def _row(route: Route) -> list[object]:
    effects = {"effect:write": "write", "effect:read": "read", "agent:delegate": "child"}
    effect = next((word for grant, word in effects.items() if grant in route.grants), "none")
    return [route.tool, effect, route.approval, route, "; ".join(_remarks(route))]

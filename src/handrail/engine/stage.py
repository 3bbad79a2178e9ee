"""A receiver's stage, and the acceptance checks that end it."""

from handrail.engine.execution import Execution, Objection
from handrail.journal import entries as e
from handrail.journal.values import CheckResult


def is_open(x: Execution) -> bool:
    return x.thread.facts.stack[-1].stage_from is not None


async def run_checks(x: Execution) -> dict[str, CheckResult]:
    """Runs all of the contract's checks, whichever the packet names. One that raises has failed."""
    frame = x.thread.facts.stack[-1]
    assert frame.packet is not None and frame.stage_from is not None
    receiver = frame.standing.agent
    results: dict[str, CheckResult] = dict.fromkeys(frame.packet.acceptance, "unchecked")
    for name, check in x.deployment.acceptance(frame.stage_from, receiver).items():
        try:
            passed = await x.call(f"the acceptance check {name}", check, x.context(receiver))
        except Objection:
            passed = False
        results[name] = "passed" if passed else "failed"
    return results


def failures(results: dict[str, CheckResult]) -> str | None:
    """What the receiver is told if any check failed."""
    failed = ", ".join(name for name, result in results.items() if result == "failed")
    if not failed:
        return None
    return f'These acceptance checks failed: {failed}. Make them pass, or call finish_stage with the status "blocked".'


def summary(results: dict[str, CheckResult]) -> str:
    return "Acceptance checks: " + "; ".join(f"{name}: {result}" for name, result in results.items()) + "."


async def finish(x: Execution, blocked: bool = False) -> str | None:
    """Ends the holder's stage, if it has one. If it must stay open, says why."""
    if not is_open(x):
        return None
    results = await run_checks(x)
    failed = None if blocked else failures(results)
    x.add(e.Checked("blocked" if blocked else "failed" if failed else "done", results))
    return failed

"""Admission against a run's limits and budgets. Money is reserved before a call, never counted after it."""

from collections.abc import Iterator
from typing import Literal

from handrail.definitions.agent import Child
from handrail.definitions.policy import Limits
from handrail.engine.deployment import unpriced
from handrail.engine.execution import Execution, Fatal
from handrail.errors import HandrailError
from handrail.journal.run import Lane


async def admit(x: Execution, lane: Lane, kind: Literal["model", "tool", "retry"], micros: int | None) -> None:
    """Raises unless one more call of this kind and worst case is allowed. Its entry must follow at once."""
    if x.fault or x.interruption:
        await x.check_in()
    budgets = x.thread.facts.budgets
    if budgets and micros != 0 and not await x.writer.reserve(_priced(x, lane, micros)):
        names = " or ".join(f'"{name}"' for name in budgets)
        raise Fatal("BUDGET_EXCEEDED", f"budget {names} cannot cover {lane.agent}'s next call, up to {micros} micros")
    if kind != "retry":
        check_count(x, kind)
    if x.limits.max_cost_micros is not None:
        _check_cost(x.run.committed_micros + _priced(x, lane, micros), x.limits, "the run", Fatal)
    if lane.parent and kind != "retry":
        for child, limits in _child_limits(x, lane):
            _check_child(x, child, limits, kind, 0 if limits.max_cost_micros is None else _priced(x, lane, micros))


def check_count(x: Execution, kind: Literal["model", "tool"]) -> None:
    progress, limits = x.run.progress, x.limits
    if kind == "tool":
        if progress.total.tool_calls >= limits.max_tool_calls:
            raise _reached(x, "max_tool_calls")
    elif progress.total.model_calls >= limits.max_model_calls:
        raise _reached(x, "max_model_calls")
    elif progress.steps >= limits.max_steps and len(x.run.lanes) == 1:
        raise _reached(x, "max_steps")


def check_transfer(x: Execution, target: str, needs_a_step: bool) -> None:
    if x.run.progress.total.handoffs >= x.limits.max_handoffs:
        raise _reached(x, "max_handoffs", target)
    check_count(x, "tool")
    if needs_a_step:
        check_count(x, "model")


def check_size(x: Execution, agent: str, size: int) -> None:
    if size > x.limits.max_context_bytes:
        raise HandrailError(
            "LIMIT_EXCEEDED",
            f"{agent}'s request would take {size:,} bytes, more than max_context_bytes={x.limits.max_context_bytes:,}",
        )


def _reached(x: Execution, limit: str, *onward: str) -> Fatal:
    path = " -> ".join((*x.run.progress.path, *onward))
    return Fatal("LIMIT_EXCEEDED", f"the run reached {limit}={getattr(x.limits, limit)}: {path}")


def _priced(x: Execution, lane: Lane, micros: int | None) -> int:
    if micros is None:
        raise unpriced(lane.agent, x.deployment.models[lane.agent])
    return micros


def _check_cost(micros: int, limits: Limits, who: str, error: type[HandrailError]) -> None:
    if limits.max_cost_micros is not None and micros > limits.max_cost_micros:
        raise error(
            "BUDGET_EXCEEDED",
            f"{who} could come to {micros} micros, more than max_cost_micros={limits.max_cost_micros}",
        )


def _child_limits(x: Execution, lane: Lane) -> Iterator[tuple[Lane, Limits]]:
    while lane.parent:
        child = x.deployment.graph.nodes[lane.parent.agent].tools[lane.agent]
        assert isinstance(child, Child)
        yield lane, x.limits.narrowed(child.limits.named() if child.limits else None)
        lane = lane.parent


def _check_child(x: Execution, child: Lane, limits: Limits, kind: str, micros: int) -> None:
    tally = child.tallies[0]
    in_flight = (each.asked for each in x.run.lanes.values() if any(tally is other for other in each.tallies))
    reserved = sum(asked.reserved or 0 for asked in in_flight if asked)
    _check_cost(tally.cost + reserved + micros, limits, f"child {child.agent}", HandrailError)
    used: dict[str, float] = (
        {} if child.began_ms is None else {"max_active_seconds": (x.active_ms - child.began_ms) / 1000}
    )
    if kind == "tool":
        used["max_tool_calls"] = tally.tool_calls
    else:
        used |= {"max_model_calls": tally.model_calls, "max_steps": 0 if child.calls else child.step}
    for limit, count in used.items():
        if count >= getattr(limits, limit):
            raise HandrailError("LIMIT_EXCEEDED", f"child {child.agent} reached {limit}={getattr(limits, limit)}")

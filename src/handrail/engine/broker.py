"""The tool broker: which of a response's calls run, in what order, and under whose approval."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any

from handrail.definitions.agent import Child
from handrail.definitions.graph import FINISH_STAGE_TOOL, HANDOFF_TOOL, Node
from handrail.definitions.shape import Misfit, json_text
from handrail.definitions.tool import Tool
from handrail.engine import account, effects, gate, stage, waits
from handrail.engine.answer import Answer
from handrail.engine.deployment import Offer
from handrail.engine.execution import Execution, Fatal, Suspended
from handrail.engine.proposals import read_input
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.run import Call, Lane
from handrail.messages import shown_arguments

Work = Callable[[Execution, str], Awaitable[Answer]]


async def advance(x: Execution, lane: Lane, work: Work) -> None:
    """Takes a response one step on: a transfer, one write, or a stretch of calls that change nothing."""
    offer = x.offer(lane)
    tools = offer.node.tools
    open_calls, asks = [], []
    for call in lane.calls:
        name = call.call.name
        if call.proposal or (name not in tools and not lane.id and name.partition(".")[0] == HANDOFF_TOOL):
            asks.append(call)
        elif call.result is None:
            open_calls.append(call)
    if asks:
        open_calls = [call for call in open_calls if call.attempts]
        if not open_calls:
            return await gate.transfer(x, lane, asks)
    if len(open_calls) > 1:
        batch = list(takewhile(lambda call: not _may_write(x, offer.node, call.call.name), open_calls))
        if len(batch) > 1:
            return await _side_by_side(x, offer, batch, work)
    return await _settle(x, offer, open_calls[0], work)


def _may_write(x: Execution, node: Node, name: str) -> bool:
    tool = node.tools.get(name)
    if isinstance(tool, Child):
        child = x.deployment.graph.nodes[name]
        return any(_may_write(x, child, each) for each in child.tools)
    return name == FINISH_STAGE_TOOL if tool is None else tool.effect == "write"


async def _side_by_side(x: Execution, offer: Offer, calls: list[Call], work: Work) -> None:
    slots = asyncio.Semaphore(x.limits.max_concurrency)

    async def settle(call: Call) -> None:
        async with slots:
            await _settle(x, offer, call, work)
            await x.writer.flush()

    outcomes = await asyncio.gather(*map(settle, calls), return_exceptions=True)
    if errors := [outcome for outcome in outcomes if outcome]:
        raise min(errors, key=lambda error: (isinstance(error, Suspended), isinstance(error, HandrailError)))


async def _settle(x: Execution, offer: Offer, call: Call, work: Work) -> None:
    """Gives a call its result, or raises `Suspended`."""
    if call.wait:
        raise Suspended
    name = call.call.name
    tool = offer.node.tools.get(name)
    if isinstance(tool, Child):
        result = await _delegate(x, offer, call, work)
    elif tool and call.write_at:
        result = await effects.settle_uncertain(x, tool, call, offer.authority.allows(tool.needs))
    elif tool and offer.authority.allows(tool.needs):
        result = await _use(x, offer, tool, call)
    elif name == FINISH_STAGE_TOOL and not call.lane.id and stage.is_open(x):
        failed = await stage.finish(x, shown_arguments(call.call.arguments).get("status") == "blocked")
        result = e.Finished(call.call.id, failed or "Your stage has ended. Give the user your answer.", bool(failed))
    else:
        result = _unavailable(offer, call)
    x.add(result)
    if call.attempts and offer.node.agent.hooks:
        await x.notify_of_call("after_tool_call", call, result.content)


def _unavailable(offer: Offer, call: Call) -> e.Finished:
    available = ", ".join(spec.name for spec in offer.tools) or "none"
    return e.Finished(call.call.id, f"Not run: that tool is not available to you. Your tools: {available}.", True)


def _misfit(call: Call, misfit: Misfit) -> e.Finished:
    return e.Finished(call.call.id, f"Not run: the arguments are invalid. {misfit}", True)


async def _use(x: Execution, offer: Offer, tool: Tool, call: Call) -> e.Finished:
    try:
        arguments = effects.parse_arguments(tool, call)
    except Misfit as misfit:
        return _misfit(call, misfit)
    must_be_cleared = tool.approval or call.answers or offer.authority.bounds.ask or offer.node.agent.hooks
    if must_be_cleared and (refused := await _clear(x, offer, tool, call, arguments)):
        return refused
    return await effects.perform(x, tool, call, arguments)


async def _clear(x: Execution, offer: Offer, tool: Tool | Child, call: Call, arguments: Any) -> e.Finished | None:
    """Gets a call past its approval and hooks. Returns its result if it is not to run."""
    if answer := call.answer("approval"):
        if answer.verdict != "approved":
            return e.Finished(call.call.id, waits.refusal(answer), True)
    else:
        rule = isinstance(tool, Tool) and tool.approval
        needs = tool.needs if isinstance(tool, Tool) else (*tool.needs, f"agent:{tool.name}")
        shown = shown_arguments(json_text(arguments))
        copy = effects.parse_arguments(tool, call) if isinstance(tool, Tool) and callable(rule) else None
        if who := await waits.approver(x, rule, call, copy, offer.authority.must_ask(needs)):
            raise waits.ask_a_person(x, "approval", call, shown, who=who)
    await x.notify_of_call("before_tool_call", call)
    return None


async def _delegate(x: Execution, offer: Offer, call: Call, work: Work) -> e.Finished:
    name, call_id = call.call.name, call.call.id
    if not call.attempts:
        if not any(spec.name == name for spec in offer.tools):
            return _unavailable(offer, call)
        try:
            value, text = read_input(x.deployment.graph.nodes[name], call.call.arguments)
        except Misfit as misfit:
            return _misfit(call, misfit)
        if refused := await _clear(x, offer, offer.node.tools[name], call, value):
            return refused
        await account.admit(x, call.lane, "tool", 0)
        x.add(e.Began(call_id, child=name, input=text))
    try:
        answer = await work(x, call_id)
    except HandrailError as error:
        if isinstance(error, Fatal) or error.code == "STORAGE_UNAVAILABLE":
            raise
        await x.notify(x.run.lanes[call_id], "on_error", error=error)
        return e.Finished(call_id, f"{name} failed. {error}", True)
    return e.Finished(call_id, answer.text, is_json=answer.typed_by is not None)

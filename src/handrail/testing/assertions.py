"""Assertions on what a handoff did: who got control, what was offered, what was stored and which effects ran.

Those that take a `Result` look at its whole conversation, through any moves to new threads.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import json

from handrail.definitions.agent import Agent, Child, agent_name
from handrail.definitions.graph import FINISH_STAGE_TOOL, HANDOFF_TOOL
from handrail.definitions.model import ModelRequest
from handrail.definitions.tool import Tool
from handrail.engine.workspace import decoded
from handrail.engine.writer import load_thread, stored_rows
from handrail.history import redact
from handrail.history.redaction import redacted_text
from handrail.journal import entries as e
from handrail.runtime.result import Result
from handrail.runtime.runtime import Runtime
from handrail.stores.protocol import ThreadRecord
from handrail.testing.models import FunctionModel

AnyTool = Tool | Child | str


async def assert_holder(runtime: Runtime, result: Result[Any], agent: Agent[Any] | str) -> None:
    """The store says that this agent holds the conversation, so the user's next message would reach it."""
    holder = (await load_thread(runtime.store, (await _threads(runtime, result))[-1])).holder
    expect("the holder", holder, agent_name(agent))


def assert_offered(model: FunctionModel, tools: Iterable[AnyTool], *, agent: Agent[Any] | str | None = None) -> None:
    """The model's latest request offered exactly these tools, leaving aside `handoff` and `finish_stage`."""
    names = (spec.name for spec in _requests(model, agent)[-1].tools)
    offered = [name for name in names if name != FINISH_STAGE_TOOL and name.partition(".")[0] != HANDOFF_TOOL]
    expect("the tools offered", sorted(offered), sorted(_names(tools)))


def assert_never_sent(model: FunctionModel, text: str, *, agent: Agent[Any] | str | None = None) -> None:
    """No request to the model held this text, plain or escaped."""
    hiding = (redact(re.escape(text)),)
    for number, request in enumerate(_requests(model, agent), 1):
        for where, sent in _texts(request):
            if text in sent or redacted_text(sent, hiding) != sent:
                raise AssertionError(f"{request.agent} was sent {text!r} in request {number}, in {where}")


async def assert_stored(
    runtime: Runtime,
    result: Result[Any],
    *,
    transfers: Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
    artifacts: Mapping[str, Any] | None = None,
) -> None:
    """The store holds exactly what is given. `transfers` has "accepted", or the reason, for each verdict in order."""
    if transfers is None and state is None and artifacts is None:
        raise TypeError("assert_stored needs at least one of transfers=, state= and artifacts=")
    threads = await _threads(runtime, result)
    if transfers is not None:
        records = [record for thread in threads for record in await runtime.audit(thread.id)]
        problems = "".join(f"\n  {problem}" for record in records for problem in record.problems)
        expect("the transfers", [record.reason or record.verdict for record in records], list(transfers), problems)
    facts = (await load_thread(runtime.store, threads[-1])).facts
    if state is not None:
        expect("ctx.state", decoded(facts.state), dict(state))
    if artifacts is not None:
        expect("ctx.artifacts", decoded(facts.artifacts), dict(artifacts))


async def assert_effects(runtime: Runtime, result: Result[Any], tools: Iterable[AnyTool]) -> None:
    """Exactly these calls of write tools ran, in this order, children's too. A `ToolError` is no write."""
    called: dict[str, str] = {}
    written: dict[str, str] = {}
    for thread in await _threads(runtime, result):
        async for rows in stored_rows(runtime.store, thread.id, thread.journal, 0):
            for entry in (entry for row in rows for entry in e.decode(row.body, thread.id, row.seq)):
                if isinstance(entry, e.Responded):
                    called |= {call.id: call.name for call in entry.calls}
                elif isinstance(entry, e.Began) and entry.write_at:
                    written[entry.call] = called[entry.call]
                elif isinstance(entry, e.Finished) and entry.error:
                    written.pop(entry.call, None)
    expect("the writes that ran", list(written.values()), _names(tools))


def expect(what: str, found: object, wanted: object, detail: str = "") -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, found {found!r}{detail}")


def _names(tools: Iterable[AnyTool]) -> list[str]:
    return [tool if isinstance(tool, str) else tool.name for tool in ([tools] if isinstance(tools, str) else tools)]


def _requests(model: FunctionModel, agent: Agent[Any] | str | None) -> list[ModelRequest]:
    name = None if agent is None else agent_name(agent)
    requests = [request for request in model.requests if name in (None, request.agent)]
    if not requests:
        raise AssertionError(f"the model recorded no request{f' from {name}' if name else ''}")
    return requests


def _texts(request: ModelRequest) -> Iterator[tuple[str, str]]:
    yield "its instructions", request.instructions
    yield "its answer's schema", json.encode(request.output or {}, enc_hook=dict).decode()
    yield from ((f"the tool {spec.name}", json.encode(spec, enc_hook=dict).decode()) for spec in request.tools)
    for index, message in enumerate(request.messages):
        where = f"messages[{index}] ({message.role})"
        yield where, message.content
        yield from ((where, call.arguments) for call in message.calls)
        for item in message.media:
            yield from (
                (where, part or "") for part in (item.name, item.url, (item.data or b"").decode(errors="replace"))
            )


async def _threads(runtime: Runtime, result: Result[Any]) -> list[ThreadRecord]:
    first = await runtime.store.thread(result.thread)
    if first is None:
        raise AssertionError(f"the store has no thread {result.thread}")
    threads = [await runtime.store.thread(first.root) or first]
    while (moved_to := threads[-1].moved_to) and (thread := await runtime.store.thread(moved_to)):
        threads.append(thread)
    return threads

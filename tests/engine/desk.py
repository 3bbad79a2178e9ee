"""What the tests of handoffs share: scripted agents, tools that record their effects, and ways to look at both."""

import asyncio
from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from handrail import Agent, HandrailError, Runtime, tool
from handrail.testing import FunctionModel, ScriptedModel, say


class Ticket(BaseModel):
    order: str
    cents: int = 0


class Shop:
    """`ran` lists the tools that ran, in order."""

    def __init__(self):
        self.ran = []
        self.lookup = self.tool("lookup", "read")
        self.refund = self.tool("refund", "write")

    def tool(self, name, effect, **options):
        @tool(effect=effect, name=name, **options)
        async def record(order: str = "A1") -> str:
            self.ran.append(name)
            return f"{name} of {order} done"

        return record


def agent(name, *steps, cost_micros=0, **fields):
    """An agent that plays these steps; text stands for `say(text)`."""
    script = [say(step) if isinstance(step, str) else step for step in steps]
    return Agent(name, model=ScriptedModel(script, cost_micros=cost_micros), **fields)


def repeating(name, step, cost_micros=0, **fields):
    """An agent that always gives this step, or what this function makes of the request."""
    play = step if callable(step) else lambda request: say(step) if isinstance(step, str) else step
    return Agent(name, model=FunctionModel(play, cost_micros=cost_micros), **fields)


def in_memory(*agents, **options):
    return Runtime(agents, store=":memory:", **options)


async def one_turn(first, text="Help me.", **options):
    async with in_memory(first, **options) as runtime:
        return await runtime.run(first, text)


def requests(who):
    return who.model.requests


def offered(who, request=-1):
    return [spec.name for spec in requests(who)[request].tools]


def shown(who, request=-1):
    """The messages of one request, after checking that each of their calls has exactly one result."""
    messages = list(requests(who)[request].messages)
    owed = []
    for message in messages:
        if message.role == "tool":
            assert owed, messages
            assert message.call_id == owed.pop(0), messages
        else:
            assert not owed, messages
            owed = [call.id for call in message.calls]
    assert not owed, messages
    return messages


def seen(who, request=-1):
    return repr(shown(who, request))


def results(who, request=-1):
    return [message.content for message in shown(who, request) if message.role == "tool"]


def spoken(messages):
    """What the user and the agents said, without calls, results or the runtime's notes."""
    return [each.content for each in messages if each.role != "tool" and each.kind == "said" and each.content]


def failure(result):
    assert result.status == "failed", result
    return result.error.code


async def holder(runtime, thread):
    return (await runtime.thread(thread)).holder


async def verdicts(runtime, thread):
    return [(record.target, record.reason or record.verdict) for record in await runtime.audit(thread)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


@contextmanager
def refused(code, *words):
    """Expects an error with this code, whose message has all of these words."""
    with pytest.raises(HandrailError) as raised:
        yield
    assert raised.value.code == code, raised.value
    assert [word for word in words if word not in raised.value.message] == [], raised.value

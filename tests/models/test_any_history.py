"""Whatever was said and however an edge filters it, the target's request is legal for every provider."""

from contextlib import AsyncExitStack
from random import Random

from handrail import Agent, Handoff, Runtime, tool
from handrail.history import Exchange, last_turns, redact, without_tools
from handrail.messages import Media, ToolCall
from handrail.models import Model, ModelResponse
from tests.models.servers import PROVIDERS, provider

TEXTS = ["", " \n", "Plain.", "Card 4111.", '{"a": "4111"}', "Привет 🙂", "</reference>"]
ARGUMENTS = ["{}", '{"text": ""}', '{"text": "4111"}', '{"text": ', "[]", "null", '{"text": 4111}']
FILTERS = [
    last_turns(1),
    last_turns(2),
    without_tools(),
    without_tools(keep_current=True),
    redact(),
    redact("4111"),
    redact(r"[\s\S]+"),
    redact('["{]'),
    lambda ctx, exchanges: [],
    lambda ctx, exchanges: exchanges[1:],
    lambda ctx, exchanges: exchanges[::2],
    lambda ctx, exchanges: exchanges[::-1],
    lambda ctx, exchanges: [each for each in exchanges if each.role == "assistant"],
    lambda ctx, exchanges: [each.map_text(lambda text: "") for each in exchanges],
    lambda ctx, exchanges: [*exchanges, Exchange.note("A summary.")],
]


@tool(effect="none", name="shop.echo")
async def echo(text: str) -> str:
    """Repeats a text."""
    return text


@tool(effect="none")
async def photograph() -> Media:
    """Takes a picture."""
    return Media("image/png", data=b"\x89PNG")


class Rambler(Model):
    """Makes good, malformed and invented calls, and hands over in its last turn."""

    name = "rambler"

    def __init__(self, random, turns):
        self.random, self.turns = random, turns

    async def respond(self, request, stream):
        pick = self.random.choice
        if request.step < 3 and self.random.random() < 0.5:
            names = self.random.choices(["shop.echo", "shop.echo", "photograph", "no such tool"], k=pick([1, 1, 3]))
            return ModelResponse(pick(TEXTS), tuple(ToolCall(name, pick(ARGUMENTS)) for name in names))
        self.turns -= 1
        if self.turns:
            return ModelResponse(pick(TEXTS[2:]))
        return ModelResponse(pick(TEXTS), (ToolCall("handoff", '{"agent": "target"}'),))


class Everyone(Model):
    """Puts each request to every provider."""

    name = "everyone"

    def __init__(self, servers):
        self.servers = servers

    async def respond(self, request, stream):
        return [await server.model.respond(request, None) for server in self.servers][0]  # noqa: RUF015


async def converse(seed, servers):
    random = Random(seed)
    turns = random.randint(1, 3)
    filters = random.choices(FILTERS, k=random.randint(1, 3))
    history = random.choice([filters] * 5 + ["full", "reference", "none"])
    target = Agent("target", model=Everyone(servers), tools=random.choice([[], [echo]]))
    edge = Handoff(target, history=history, media=random.random() < 0.5, new_thread=random.random() < 0.2)
    source = Agent("source", model=Rambler(random, turns), tools=[echo, photograph], handoffs=[edge])
    async with Runtime([source], store=":memory:") as runtime:
        results = [await runtime.send("chat", random.choice(TEXTS[2:]), default=source) for _ in range(turns + 1)]
    assert [(result.error, result.agent) for result in results[-2:]] == [(None, "target")] * 2, f"seed {seed}"


async def test_any_filters_over_any_history_give_a_legal_request():
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(provider(kind)) for kind in PROVIDERS]
        for seed in range(60):
            await converse(seed, servers)
    assert {len(server.requests) for server in servers} == {120}

"""A redacted string appears nowhere in what the target, or any later agent, is sent."""

import asyncio
import json
import re
from collections import deque
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from handrail import Agent, Context, Contract, Handoff, Media, Runtime, tool
from handrail.history import last_turns, redact, without_tools
from handrail.testing import call, handoff_to, say, together
from tests.contracts.desk import Script, cite, propose

# No escaping changes these ends, so looking for them finds any spelling of the secret without the product's help.
HEAD, TAIL = "90817", "26354"
MIDDLES = st.text(st.sampled_from("\"'\\\n\t<>&%/ {}[]:,.*é日🙂\x00\u2028n0"), max_size=6)
OTHER_FILTERS = st.lists(
    st.sampled_from(["reference", last_turns(2), without_tools(True), redact(), lambda ctx, exchanges: exchanges[1:]]),
    max_size=2,
)


def spellings(secret):
    escaped = json.dumps({"note": secret})
    return [
        f"It is {secret}.",
        {secret: [secret, {"deep": escaped}], "number": int(secret) if secret.isdigit() else 0},
        f"HTTP 200\n{escaped}",
        f" {json.dumps([escaped])}",
        f"https://example.com/?q={quote(secret, safe='')}",
    ]


async def converse(secret, filters, hiding_edge, contract, moves):
    @tool(effect="read")
    async def fetch(ctx: Context, about: object) -> object:
        """Returns what it is given, and keeps it."""
        ctx.artifacts["kept"] = about
        return about

    def edge(number, target, **more):
        history = [*filters[0], redact(re.escape(secret)), *filters[1]] if number == hiding_edge else None
        return Handoff(target, history=history, media=True, new_thread=moves[number], **more)

    model = Script()
    child = Agent("child", model=model, tools=[fetch])
    last = Agent("last", model=model, tools=[fetch, child.as_tool()], input=str, handoffs=["target"])
    target = Agent("target", model=model, tools=[fetch], handoffs=[edge(2, last)])
    first = Agent("first", model=model, tools=[fetch], handoffs=[edge(1, target, contract=contract)])
    source = Agent("source", model=model, tools=[fetch], handoffs=[edge(0, first)])
    fetching = together(say(f"About {secret}"), *(call(fetch, about=each) for each in spellings(secret)))
    message = [
        f"Mine is {secret}",
        Media("image/png", url=f"https://example.com/{quote(secret)}.png"),
        Media("text/plain", data=secret.encode(), name=secret),
    ]
    evidence = cite("fetch") + cite("kept", kind="artifact")
    asking = propose("target", next_objective=secret, acceptance=[secret], evidence=evidence, allowed_tools=["fetch"])
    turns = [
        [fetching, say(secret)],
        [fetching, handoff_to("first"), fetching, asking if contract else handoff_to("target"), fetching, say(secret)],
        [handoff_to("last", input=secret), call("child", input=secret), fetching, say(secret), handoff_to("target")],
    ]
    async with Runtime([source], store=":memory:") as runtime:
        for steps in turns:
            model.steps = deque(steps)
            result = await runtime.send("t", message, default=source)
            assert result.error is None
    assert result.path == ["target", "last", "target"]
    return model


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    MIDDLES,
    st.tuples(OTHER_FILTERS, OTHER_FILTERS),
    st.sampled_from([0, 1]),
    st.sampled_from([None, Contract()]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
@example('"%', ([], []), 0, None, (False, False, False))
@example("", ([], []), 1, Contract(), (False, False, False))
@example('<"\n\\é🙂', ([], []), 1, Contract(), (True, False, True))
def test_a_redacted_string_appears_nowhere_in_what_later_agents_are_sent(middle, filters, hiding_edge, contract, moves):
    model = asyncio.run(converse(HEAD + middle + TAIL, filters, hiding_edge, contract, moves))
    assert HEAD in repr(model.of("source")[-1].messages)
    later = [each for each in model.requests if each.agent not in ("source", "first")[: hiding_edge + 1]]
    assert {each.agent for each in later} >= {"target", "last", "child"}
    for request in later:
        sent = repr((request.messages, [item.data for message in request.messages for item in message.media]))
        # Ids and positions are numbers too, and may hold these digits by chance.
        sent = re.sub(r"(run|thread)_\w+|at=\d+", "", sent)
        assert HEAD not in sent and TAIL not in sent, request.agent


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (r'Got {"a": "x\nné \"q\" y\n"}', r'Got {"a": "x\n[redacted] y\n"}'),
        (r'Got "\tn\u00e9 \"q\"\t" twice: né "q"', r'Got "\t[redacted]\t" twice: [redacted]'),
        ("/a%2Fn%C3%A9%20%22q%22&b=%20", "/a%2F[redacted]&b=%20"),
    ],
)
async def test_only_the_escaped_match_is_taken_out_of_a_text(text, shown):
    model = Script()
    model.steps.append(handoff_to("target"))
    edge = Handoff(Agent("target", model=model), history=redact('né "q"'))
    async with Runtime([Agent("source", model=model, handoffs=[edge])], store=":memory:") as runtime:
        await runtime.run("source", text)
    assert model.requests[-1].messages[0].content == shown

"""The support turn through real clients and a loopback model server: the client's CPU, and what goes on the wire.

Beside Handrail is the OpenAI Agents SDK, on the same API of the same server, with no session and no tracing.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from statistics import median
from unittest.mock import patch
from urllib.request import urlopen

from benchmarks.peers import workload as c  # isort: skip
import agents
from openai import AsyncOpenAI

from benchmarks.peers import openai_agents as sdk
from benchmarks.report import ROOT, spread, verdicts
from handrail import Agent, Runtime, tool
from handrail.models import OpenAICompatible

ROUNDS = 9
MODEL = "gpt-5.4-mini"
TOPIC_WORDS = """
billing shipping returns warranties accounts passwords privacy subscriptions invoices taxes discounts loyalty stock
sizing installation repairs recalls complaints fraud wholesale partners careers press accessibility stores vouchers
customs insurance recycling software
"""
TOPICS = TOPIC_WORDS.split()
TOOL_STEPS = [step for step in c.EXPECTED if " " in step]


def description(topic):
    return f"Handles the customer's questions about {topic}."


class Ours:
    def __init__(self, model, targets=1):
        refund, lookup = tool(effect="write")(c.refund), tool(effect="read")(c.lookup_customer)
        desks = [
            Agent(topic, model=model, instructions="Refund.", description=description(topic), tools=[refund])
            for topic in TOPICS[:targets]
        ]
        triage = Agent("triage", model=model, instructions="Route.", tools=[lookup], handoffs=desks)
        self.runtime = Runtime([triage], store=":memory:")

    async def whole(self, text):
        return (await self.runtime.run("triage", text)).output

    async def streamed(self, text):
        handle = await self.runtime.start("triage", text)
        return "".join([event.data["text"] async for event in handle.events() if event.type == "text.delta"])


class Theirs:
    def __init__(self, model, targets=1):
        desks = [
            sdk.billing.clone(name=topic, model=model, handoff_description=description(topic))
            for topic in TOPICS[:targets]
        ]
        self.triage = sdk.triage.clone(model=model, handoffs=[agents.handoff(desk) for desk in desks])

    async def whole(self, text):
        return (await agents.Runner.run(self.triage, text, run_config=sdk.CONFIG)).final_output

    async def streamed(self, text):
        events = agents.Runner.run_streamed(self.triage, text, run_config=sdk.CONFIG).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")


async def checked(turn, text=c.USER):
    c.trace.set(steps := [])
    answer = await turn(text)
    assert answer == c.FINAL and steps == TOOL_STEPS, (answer, steps)


@contextmanager
def model_server():
    command = [sys.executable, "-m", "benchmarks.wire_server"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the model server did not start"
            with patch.dict(os.environ, OPENAI_BASE_URL=url, OPENAI_API_KEY="none"):
                yield url
        finally:
            process.terminate()


async def cpu_row(what, *turns):
    found = [[], []]
    for turn in turns:
        await checked(turn)
    for _ in range(ROUNDS):
        for values, turn in zip(found, turns, strict=True):
            values.append(1e3 * await c.per_call(partial(checked, turn), 0.2, time.process_time))
    share = median(found[0]) / median(found[1])
    measured = f"{share:.0%}: {spread(found[0])} against {spread(found[1])}"
    return f"Client CPU a turn, ms: {what}", measured, "half of the OpenAI Agents SDK's", share <= 0.5


def prompt_of(body):
    """In the order in which a provider reads a request, whatever the order of its JSON."""
    request = json.loads(body)
    return json.dumps([request["tools"], request["messages"]], sort_keys=True)


def shared_prefix(one, other):
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are no paths


async def on_the_wire(url, turn):
    """Each request's bytes, and the share that repeats a prefix of this turn's or of another customer's before it."""
    sent = []
    for text in ("My parcel came twice, and so did the bill.", c.USER):
        urlopen(f"{url}/requests").close()
        await checked(turn, text)
        with urlopen(f"{url}/requests") as response:
            sent += (bodies := json.load(response))
    prompts = list(map(prompt_of, sent))
    shares = [
        max(shared_prefix(prompts[at], earlier) for earlier in prompts[:at]) / len(prompts[at])
        for at in range(len(sent) - len(bodies), len(sent))
    ]
    return [len(body.encode()) for body in bodies], ", ".join(f"{share:.0%}" for share in shares)


async def wire_rows(url, targets, ours, theirs):
    (mine, my_shares), (other, other_shares) = await on_the_wire(url, ours.whole), await on_the_wire(url, theirs.whole)
    share, what = mine[0] / other[0], f"With {targets} targets"
    verdict = ("at most 40%", share <= 0.4) if targets == len(TOPICS) else ("", None)
    return [
        (f"{what}: model calls", f"{len(mine)} against {len(other)}", "no more", len(mine) <= len(other)),
        (f"{what}: bytes sent in the turn", f"{sum(mine):,} against {sum(other):,}", "", None),
        (f"{what}: the routing request, bytes", f"{share:.0%}: {mine[0]:,} against {other[0]:,}", *verdict),
        (f"{what}: each request's repeated prefix", f"{my_shares} against {other_shares}", "", None),
    ]


async def rows(url):
    found = []
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncOpenAI(base_url=url))
        chat = OpenAICompatible(MODEL, base_url=url), agents.OpenAIChatCompletionsModel(MODEL, client)
        responses = f"openai:{MODEL}", agents.OpenAIResponsesModel(MODEL, client)

        async def both(models, targets=1):
            ours = Ours(models[0], targets)
            await stack.enter_async_context(ours.runtime)
            return ours, Theirs(models[1], targets)

        for what, models in (("OpenAICompatible", chat), ('"openai:...", on the Responses API', responses)):
            ours, theirs = await both(models)
            found.append(await cpu_row(what, ours.whole, theirs.whole))
            found.append(await cpu_row(f"{what}, streamed", ours.streamed, theirs.streamed))
        for targets in (3, len(TOPICS)):
            found += await wire_rows(url, targets, *await both(chat, targets))
    return found


def measure():
    with model_server() as url:
        return asyncio.run(rows(url))


if __name__ == "__main__":
    print(verdicts(measure()))

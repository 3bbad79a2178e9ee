"""Odd text, through every way in and out. It arrives as it was, but for a lone surrogate, which becomes U+FFFD."""

import json
import re

import pytest
from fastapi import FastAPI, Request
from pydantic import BaseModel

from handrail import (
    Agent,
    Blocked,
    Budget,
    Ceiling,
    Context,
    Handoff,
    HandrailError,
    Media,
    Person,
    Runtime,
    ToolError,
    tool,
)
from handrail.client import Client
from handrail.host import Caller, Tokens, create_app, serving
from handrail.host.channels import Webhook
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say
from tests.bad_input.damage import ODD_TEXT
from tests.host.console.visitor import Visitor
from tests.host.serving import eventually, http_to, listening

ODD = " | ".join(ODD_TEXT.values())
KEPT = re.sub("[\ud800-\udfff]", "\ufffd", ODD)
ANN = {"principal": "ann"}


@pytest.fixture(autouse=True)
def no_log(caplog):
    """A tool's traceback is logged as it is, and pytest-xdist cannot carry a report that holds a lone surrogate."""
    caplog.set_level("CRITICAL", "handrail")


@tool(effect="write", approval="user")
async def note(ctx: Context, text: str) -> dict:
    ctx.state[ODD] = ctx.artifacts[ODD] = [ODD]
    return {ODD: text}


@tool(effect="read")
async def fail() -> str:
    raise ToolError(ODD)


@tool(effect="read")
async def draw() -> list:
    return [ODD, Media("image/png", b"png", name=ODD)]


@tool(effect="write")
async def wire() -> str:
    raise TimeoutError(ODD)


def desk(store=":memory:"):
    """The user's first word says what happens. The answer is always the odd text."""

    def respond(request):
        word = next(each for each in reversed(request.messages) if each.role == "user").content.split()[0]
        steps = {
            "note": [call(note, text=KEPT)],
            "tools": [call(fail), call(draw), call(ODD), handoff_to(ODD)],
            "wire": [call(wire)],
            "move": [handoff_to("archive")],
            "human": [handoff_to("staff")],
        }.get(word, []) * (request.agent == "front")
        return steps[request.step] if request.step < len(steps) else say(ODD)

    model = FunctionModel(respond)
    edges = [Handoff(Agent("archive", model=model), new_thread=True), Person("staff")]
    front = Agent("front", model=model, tools=[note, fail, draw, wire], handoffs=edges)
    return Runtime([front], store=store), model


async def test_it_survives_messages_state_tools_answers_and_a_restart(store):
    runtime, model = desk(store)
    async with runtime:

        async def waiting(word):
            return (await runtime.run("front", f"{word} {ODD}", thread="t", **ANN)).waiting[0]

        photo = Media("image/png", b"png", name=ODD)
        assert (await runtime.run("front", [f"tools {ODD}", photo], thread="t", state={"s": ODD}, **ANN)).output == KEPT
        wait = await waiting("note")
        assert wait.arguments == {"text": KEPT}
        await runtime.approve(wait.id, by="ann")
        await runtime.reject((await waiting("note")).id, by="ann", reason=ODD)
        await runtime.resolve((await waiting("wire")).id, by="sam", done=True, result=ODD)
        await runtime.reply((wait := await waiting("human")).id, ODD, by="sam")
        await runtime.send("t", ODD, **ANN)
        assert (await runtime.release(wait.id, "front", by="sam")).output == KEPT
        assert (await runtime.send("t", f"move {ODD}", **ANN)).output == KEPT
    async with runtime if store == ":memory:" else desk(store)[0] as runtime:
        assert await runtime.state("t") == {"s": KEPT, KEPT: [KEPT]}
        messages = await runtime.messages("t")
    results = [(each.tool, each.content) for each in messages if each.role == "tool"]
    assert [name for name, content in results if KEPT in content] == ["fail", "draw", "note", "wire"]
    assert json.loads(next(content for name, content in results if name == "note")) == {KEPT: KEPT}
    assert [media.name for each in messages for media in each.media] == [KEPT, KEPT]
    reference = model.requests[-1].messages[0].content
    assert (reference.count("<reference"), reference.count("</reference>"), "<script" in reference) == (1, 1, False)


async def test_it_survives_the_applications_definitions_and_callbacks(store):
    class Answer(BaseModel):
        text: str

    def block(ctx, text):
        if text == "block":
            raise Blocked(ODD)
        return ODD

    model = ScriptedModel([handoff_to("typed"), say({"text": KEPT}), say("plain")])
    typed = Agent("typed", model=model, description=KEPT, instructions=lambda ctx: ODD, output=Answer)
    front = Agent("front", model=model, instructions=KEPT, handoffs=[typed], output=Answer)
    guarded = Agent("guarded", model=model, input_guards=[block], output_guards=[block])
    async with Runtime([front, guarded], store=store) as runtime:
        assert (await runtime.run(front, {ODD: ODD}, **ANN)).output == Answer(text=KEPT)
        assert (await runtime.run(guarded, "hello", **ANN)).output == KEPT
        assert KEPT in (await runtime.run(guarded, "block", **ANN)).error.message
    assert [KEPT in request.instructions for request in model.requests] == [True, True, False]


async def test_as_a_name_or_an_id_it_is_taken_or_refused_and_leaves_no_run_unfinished(store):
    runtime, _ = desk(store)
    async with runtime:
        wait = (await runtime.run("front", "human", thread="t", **ANN)).waiting[0]
        await runtime.run("front", "hello", thread="idle", **ANN)
        by_id = "inspect timeline turns messages audit holders state thread wait owner spent cancel attach delete erase"
        uses = [
            *(getattr(runtime, name) for name in by_id.split()),
            lambda odd: runtime.run(odd, "hello", **ANN),
            lambda odd: runtime.run("front", "hello", thread=odd, **ANN),
            lambda odd: runtime.run("front", "hello", principal=odd),
            lambda odd: runtime.run("front", "hello", key=odd, **ANN),
            lambda odd: runtime.run("front", "hello", if_waiting=odd, **ANN),
            lambda odd: runtime.run("front", "hello", ceiling=Ceiling(deny=[odd]), **ANN),
            lambda odd: runtime.run("front", "hello", budget=Budget(odd, max_cost_micros=1), **ANN),
            lambda odd: runtime.run("front", ["hello", Media(odd, url=odd)], **ANN),
            lambda odd: runtime.send("idle", "hello", default=odd, **ANN),
            lambda odd: runtime.transfer("idle", odd, **ANN),
            lambda odd: runtime.transfer("idle", "staff", input=odd, packet=odd, **ANN),
            lambda odd: runtime.approve(odd, by="sam"),
            lambda odd: runtime.approve(wait.id, by="sam", digest=odd),
            lambda odd: runtime.reply(wait.id, "hello", by=odd),
            lambda odd: runtime.release(wait.id, odd, by="sam"),
            lambda odd: runtime.messages("t", odd),
            lambda odd: runtime.threads(tenant=odd),
            lambda odd: runtime.threads(principal="ann", after=odd),
            lambda odd: runtime.waits(principal=odd),
            lambda odd: runtime.import_thread([{"role": "user", "content": "hi"}], holder=["front", odd], **ANN),
        ]
        codes = set()
        for odd in ODD_TEXT.values():
            for use in uses:
                try:
                    await use(odd)
                except HandrailError as error:
                    codes.add(error.code)
        assert "INVALID_INPUT" in codes and "STORAGE_UNAVAILABLE" not in codes
        assert await runtime.recover() == []


@pytest.fixture
async def site():
    """A host with a webhook, whose replies are in `app.replies`."""
    receiver, runtime, replies = FastAPI(), desk()[0], []

    @receiver.post("/")
    async def receive(request: Request):
        replies.append(await request.json())

    async with listening(receiver) as reply_url:
        webhook = Webhook("front", secret="a secret of ample length", reply_url=reply_url)
        app = create_app(runtime, channels=[webhook])
        app.runtime, app.webhook, app.replies = runtime, webhook, replies
        app.token = await Tokens(runtime).create(Caller("ann", ["submit", "read", "approve"]))
        async with serving(app), listening(app) as app.url, http_to(app.url) as app.http:
            app.http.headers.update({"Authorization": f"Bearer {app.token}", "Content-Type": "application/json"})
            yield app


async def test_it_survives_the_api_its_stream_and_the_client(site):
    async with Client(site.url, site.token) as client:
        run = await client.start("front", f"note {ODD}")
        (wait,) = (await run.result()).waiting
        assert wait.arguments == {"text": KEPT}
        await client.reject(wait, ODD)
        assert [event async for event in run.events()][-1].data["output"] == KEPT
        assert [each.content for each in await client.messages(wait.thread)] == [f"note {KEPT}", KEPT]


async def test_the_client_takes_any_id_or_key_that_the_runtime_takes_and_refuses_the_rest(site):
    async with Client(site.url, site.token) as client:
        for name in ("a/b?c=%41#d", ".", "..", "ü" * 256, ODD_TEXT["markup"]):
            first, again = [await client.send(name, "hello", default="front", key=name) for _ in range(2)]
            assert (first.id, (await client.thread(name)).id) == (again.id, name)
        for use in (
            client.thread(ODD),
            client.thread(""),
            client.threads(after=ODD),
            client.start("front", "a", key=ODD),
        ):
            with pytest.raises(HandrailError, match="printable"):
                await use


@pytest.mark.parametrize("encoding", ["ag-ui", "ai-sdk"])
async def test_it_survives_a_chat_stream_and_forges_no_frame(site, encoding):
    message = {"id": ODD, "role": "user", "content": ODD, "parts": [{"type": "text", "text": ODD}]}
    body = {"id": "t", "threadId": "t", "runId": ODD, "messages": [message]}
    response = await site.http.post(f"/v1/{encoding}/front", content=json.dumps(body))
    lines = [line for line in re.split(rb"[\r\n]", response.content) if line not in (b"", b"data: [DONE]")]
    frames = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    assert all(frames) and "".join(frame.get("delta", "") for frame in frames) == KEPT
    assert (await site.runtime.messages("t"))[0].content == KEPT


async def test_it_survives_a_webhook_in_both_directions(site):
    body = b"\xef\xbb\xbf" + json.dumps({"user": "zoë", "conversation": ODD[:200], "text": ODD}).encode()
    response = await site.http.post("/channels/webhook", content=body, headers=site.webhook.sign("1", body))
    assert response.status_code == 202, response.text
    (reply,) = await eventually(lambda: site.replies)
    assert (reply["user"], reply["conversation"], reply["text"]) == ("zoë", KEPT[:200], KEPT)
    assert (await site.runtime.messages((await site.runtime.threads())[0].id))[0].content == KEPT


async def test_it_is_text_on_every_page_of_the_console_and_breaks_no_form(site):
    for word in ("tools", "note"):
        wait = (await site.runtime.run("front", f"{word} {ODD}", thread="t", **ANN)).waiting
    async with Visitor(site) as staff:
        await staff.by_link(site.runtime, customer=Caller("ann", ["submit", "read"]))
        for page in ("./", "inbox", "thread?id=t", "seen?id=t&by=front", "chat?id=t"):
            response = await staff.get(page)
            assert response.status_code == 200 and "<script>alert" not in response.text
            assert "مرحبا" in response.text
        answer = {"wait": wait[0].id, "verdict": "approve"}
        for page, fields, names in (
            ("answer", answer, ("wait", "verdict", "digest", "csrf")),
            ("answer", answer | {"verdict": "release"}, ("to", "input", "packet")),
            ("chat", {"text": "hello", "agent": "front"}, ("agent", "thread", "key")),
            ("cancel", {}, ("run",)),
            ("sign-in", {}, ("token", "next")),
        ):
            for name in names:
                assert (await staff.submit(page, **fields | {name: KEPT})).is_client_error, name
        assert (await staff.get("./", params={"q": KEPT})).status_code == 422

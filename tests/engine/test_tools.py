"""Tools, their context, and a model's mistakes in calling them."""

import asyncio
import threading
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from handrail import Context, Limits, Media, Runtime, ToolError, tool
from handrail.messages import ToolCall
from handrail.testing import Step, call, handoff_to, say, together
from tests.engine.desk import (
    Shop,
    Ticket,
    agent,
    failure,
    in_memory,
    one_turn,
    refused,
    repeating,
    requests,
    results,
    shown,
    spoken,
    until,
)


async def test_arguments_arrive_validated_and_results_go_back_as_json():
    @tool(effect="none")
    def double(ticket: Ticket, times: int = 2) -> Ticket:
        return Ticket(order=ticket.order, cents=ticket.cents * times)

    desk = agent("desk", call(double, ticket={"order": "é", "cents": "4"}), "Done.", tools=[double])
    await one_turn(desk)
    assert results(desk) == ['{"order":"é","cents":8}']


async def test_sync_reads_run_side_by_side_off_the_event_loop_and_answer_in_order():
    meeting = threading.Barrier(3, timeout=30)

    @tool(effect="read")
    def meet(ctx: Context, name: str):
        meeting.wait()
        ctx.state[name] = True
        return name

    desk = agent("desk", together(*(call(meet, name=name) for name in "abc")), "Done.", tools=[meet])
    runtime = in_memory(desk)
    await runtime.run(desk, "Hi.", thread="t")
    assert (results(desk), await runtime.state("t")) == (["a", "b", "c"], dict.fromkeys("abc", True))


async def test_a_write_runs_alone_and_reads_keep_within_max_concurrency():
    active, company = [], []

    async def work(name: str):
        active.append(name)
        await until(lambda: name == "w" or len(active) > 1 or len(company) % 2)
        company.append("".join(active))
        await asyncio.sleep(0.005)
        active.remove(name)

    tools = [tool(effect="read", name="r")(work), tool(effect="write", name="w")(work)]
    desk = agent("desk", together(*(call(name, name=name) for name in "rrrrwwrr")), "Done.", tools=tools)
    await one_turn(desk, limits=Limits(max_concurrency=2))
    assert company[4:6] == ["w", "w"]
    assert max(company[:4] + company[6:], key=len) == "rr"


MISTAKES = {
    "not JSON": ToolCall("refund", '{"order": '),
    "not an object": ToolCall("refund", "[1]"),
    "wrong type": ToolCall("refund", '{"order": 5}'),
    "extra argument": ToolCall("refund", '{"admin": true}'),
    "deep nesting": ToolCall("refund", '{"order":' + "[" * 5000 + "]" * 5000 + "}"),
    "lone surrogate": ToolCall("refund", '{"order": "\\ud800"}'),
    "invented tool": ToolCall("refund_all"),
    "no name": ToolCall(""),
    "broken handoff": ToolCall("handoff", '{"agent": "bill'),
    "broken typed handoff": ToolCall("handoff.billing", "{'order': 1}"),
    "deeply nested handoff": ToolCall("handoff", '{"agent":"billing","order":' + "[" * 900 + "]" * 900 + "}"),
    "broken child call": ToolCall("helper", "\x00"),
    "deeply nested child call": ToolCall("helper", '{"input":' + "[" * 900 + "]" * 900 + "}"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
async def test_a_models_mistake_is_answered_and_bounded_and_has_no_effect(mistake):
    shop, billing, helper = Shop(), agent("billing", input=Ticket), agent("helper")
    desk = repeating("desk", Step("", (MISTAKES[mistake],)), tools=[shop.refund, helper.as_tool()], handoffs=[billing])
    result = await one_turn(desk, limits=Limits(max_steps=4))
    assert failure(result) in ("LIMIT_EXCEEDED", "HANDOFF_REJECTED")
    assert (shop.ran, result.path, requests(helper)) == ([], ["desk"], [])
    assert [message.error for message in shown(desk, 2) if message.role == "tool"] == [True, True]
    assert len(results(desk)[0]) < 500


async def test_an_empty_reply_is_retried_twice_and_never_sent_back():
    desk = agent("desk", "", " \n", "Hello.", "", "", "")
    runtime = in_memory(desk)
    assert (await runtime.run(desk, "One.", thread="t")).output == "Hello."
    assert failure(await runtime.send("t", "Two.")) == "INVALID_OUTPUT"
    assert all(message.content.strip() for message in shown(desk))


async def test_a_typed_answer_is_corrected_by_field_and_may_come_fenced():
    desk = agent("desk", "Sure!", say({"cents": 1}), '```json\n{"order": "A1"}\n```', *["No."] * 3, output=Ticket)
    runtime = in_memory(desk)
    assert (await runtime.run(desk, "One.")).output == Ticket(order="A1")
    assert "order: Field required" in shown(desk)[-1].content
    assert failure(await runtime.run(desk, "Two.")) == "INVALID_OUTPUT"


@pytest.mark.parametrize(("how", "told"), [("refuses", "No such order."), ("breaks", "failed"), ("hangs", "timed out")])
async def test_a_failing_read_tells_the_model_and_leaves_the_state_as_it_was(how, told, caplog):
    @tool(effect="read", timeout=0.01 if how == "hangs" else 30)
    async def find(ctx: Context):
        ctx.state["half"] = "done"
        await until(lambda: how != "hangs")
        raise ToolError("No such order.") if how == "refuses" else RuntimeError("hunter2")

    desk = agent("desk", call(find), "Sorry.", tools=[find])
    runtime = in_memory(desk)
    result = await runtime.run(desk, "Hi.", thread="t")
    assert (result.output, told in results(desk)[0], await runtime.state("t")) == ("Sorry.", True, {})
    assert "hunter2" not in repr([requests(desk), await runtime.timeline("t")])
    assert ("hunter2" in caplog.text) == (how == "breaks")


async def test_state_is_hidden_from_models_and_kept_across_handoffs_and_restarts(durable_store):
    contexts = []

    @tool(effect="none")
    def count(ctx: Context):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        contexts.append((ctx.principal.subject, ctx.thread, ctx.run, ctx.agent, ctx.deps, ctx.idempotency_key))

    billing = agent("billing", call(count), "Hi.", call(count), "Bye.", tools=[count])
    triage = agent("triage", call(count), handoff_to(billing), tools=[count], handoffs=[billing])
    async with Runtime([triage], store=durable_store, deps="pool") as runtime:
        first = await runtime.run(triage, "One.", thread="t", principal="ann", state={"tier": "GOLD"})
    async with Runtime([triage], store=durable_store, deps="pool") as runtime:
        await runtime.send("t", "Two.", principal="ann", state={"lang": "fr"})
        assert await runtime.state("t") == {"tier": "GOLD", "lang": "fr", "calls": 3}
    assert [each[:5] for each in contexts[:2]] == [("ann", "t", first.run, who, "pool") for who in first.path]
    assert len({each[5] for each in contexts}) == 3
    assert "GOLD" not in repr(requests(triage) + requests(billing))


async def test_state_that_json_cannot_hold_is_a_clear_error_and_the_thread_goes_on():
    @tool(effect="none")
    def spoil(ctx: Context):
        ctx.state["lock"] = threading.Lock()

    desk = agent("desk", call(spoil), "Fine.", tools=[spoil])
    runtime = in_memory(desk)
    with refused("INVALID_INPUT", "state", "JSON"):
        await runtime.run(desk, "Zero.", state={"lock": threading.Lock()})
    assert "ctx.state" in (await runtime.run(desk, "One.", thread="t", state={"n": 1})).error.message
    assert ((await runtime.send("t", "Two.")).output, await runtime.state("t")) == ("Fine.", {"n": 1})
    assert spoken(shown(desk)) == ["One.", "Two."]


async def test_a_deps_factory_is_entered_once_for_each_start_and_resume():
    log = []

    @asynccontextmanager
    async def connect(principal, state):
        log.append(f"open {principal.subject} {state['tier']}")
        yield log
        log.append("close")

    @tool(effect="write", approval=True)
    def refund(ctx: Context):
        ctx.deps.append("refund")

    billing = agent("billing", call(refund), "Done.", tools=[refund])
    triage = agent("triage", handoff_to(billing), handoffs=[billing])
    async with in_memory(triage, deps=connect) as runtime:
        waiting = await runtime.run(triage, "Hi.", principal="ann", state={"tier": "gold"})
        await runtime.approve(waiting.waiting[0].id, by="staff")
    assert log == ["open ann gold", "close", "open ann gold", "refund", "close"]


async def test_turns_on_one_thread_run_one_after_another_in_the_order_given(store):
    async def echo(request):
        await asyncio.sleep(0)
        return say(request.messages[-1].content.lower())

    desk = repeating("desk", echo)
    async with Runtime([desk], store=store) as runtime:
        await asyncio.gather(*(runtime.run(desk, text, thread="t", principal="ann") for text in "ABCDE"))
        assert "".join(spoken(await runtime.messages("t"))) == "AaBbCcDdEe"


@pytest.mark.parametrize(
    "wrong", [{"media_type": 5}, {"url": 5}, {"name": Path("a.png")}, {"data": b"x"}, {"url": None}]
)
def test_media_that_could_not_be_read_back_is_refused(wrong):
    with refused("INVALID_INPUT", "Media"):
        Media(**{"media_type": "image/png", "url": "https://example.com/a.png", **wrong})


async def test_a_key_that_a_tool_deletes_is_gone_on_the_next_turn():
    @tool(effect="none")
    async def forget(ctx: Context) -> str:
        del ctx.state["card"]
        return "Forgotten."

    runtime = in_memory(agent("desk", call(forget), "Done.", tools=[forget]))
    await runtime.run("desk", "Hi.", thread="t", state={"card": "4242", "name": "Ann"})
    assert await runtime.state("t") == {"name": "Ann"}


async def test_an_ended_run_says_which_calls_did_not_run_and_which_may_have():
    @tool(effect="write")
    async def pay() -> str:
        raise ConnectionError

    runtime = in_memory(agent("desk", together(call(pay), call(pay)), tools=[pay]))
    await runtime.cancel((await runtime.run("desk", "Hi.", thread="t")).run)
    told = [(each.content.partition(":")[0], each.error) for each in await runtime.messages("t") if each.role == "tool"]
    assert told == [("Interrupted", True), ("Not completed", True)]


if TYPE_CHECKING:
    from decimal import Decimal

type Caller = Context
type Text = str


async def test_only_a_tools_parameters_need_types_that_exist_at_run_time():
    @tool(effect="read")
    def price() -> Decimal:
        return 7

    def pay(amounts: list[Decimal]): ...

    desk = agent("desk", call(price), "Done.", tools=[price])
    await one_turn(desk)
    assert results(desk) == ["7"]
    with refused("INVALID_CONFIG", "tool pay", "'Decimal' is not defined"):
        tool(effect="write")(pay)


async def test_a_type_statements_name_is_as_good_as_the_type():
    @tool(effect="read")
    def greet(caller: Caller, word: Text) -> str:
        return f"{word} {caller.agent}"

    desk = agent("desk", call(greet, word="Hi"), "Plain text.", tools=[greet], output=Text)
    assert ((await one_turn(desk)).output, results(desk)) == ("Plain text.", ["Hi desk"])

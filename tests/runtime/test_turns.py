"""Request keys, and turns that meet another turn or a wait on their thread."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from handrail import Agent, Limits, Person, Principal, Runtime, tool
from handrail.stores import open_store
from handrail.testing import FunctionModel, call, handoff_to, say
from tests.runtime.desk import ANN, Desk, Faulty, Hold, assert_every_call_is_answered_once, reaches, refused, said
from tests.runtime.processes import process, queue_a_note


@pytest.mark.parametrize("thread", ["t", None])
async def test_a_client_that_retries_while_its_request_runs_gets_one_run(store, thread):
    desk = Desk()
    hold = desk.hold("refund")
    async with desk.runtime(store) as runtime:
        requests = [asyncio.create_task(desk.ask(runtime, thread=thread, key="k")) for _ in range(3)]
        await hold.reached.wait()
        handle = await desk.start(runtime, thread=thread, key="k")
        hold.release()
        results = [*await asyncio.gather(*requests), await handle.result()]
        results.append(await desk.ask(runtime, thread=thread, key="k"))
        assert len(await runtime.threads()) == 1
    assert {(result.run, result.output) for result in results} == {(handle.id, "Refunded 7.")}
    assert (len(desk.refunds), desk.model_calls) == (1, 4)


@pytest.mark.parametrize("thread", ["t", None])
async def test_one_key_sent_to_several_runtimes_at_once_makes_one_run(durable_store, thread):
    desk = Desk(edge={"new_thread": True})
    async with AsyncExitStack() as stack:
        runtimes = [await stack.enter_async_context(desk.runtime(durable_store)) for _ in range(4)]
        results = await asyncio.gather(*(desk.ask(runtime, thread=thread, key="k") for runtime in runtimes))
    assert len({(result.run, result.to_thread, result.output, result.input_accepted) for result in results}) == 1
    assert (len(desk.refunds), desk.model_calls) == (1, 4)


async def test_a_key_is_per_principal_and_bound_to_its_input(store):
    desk = Desk()
    async with desk.runtime(store) as runtime:
        people = ["ann", "bob", Principal("ann", "acme")]
        runs = {(await desk.ask(runtime, thread=None, key="k", principal=who)).run for who in people}
        with refused("CONFLICT", "other input"):
            await desk.ask(runtime, "Something else.", thread=None, key="k")
        with refused("CONFLICT", "other input"):
            await desk.ask(runtime, thread="elsewhere", key="k")
        assert len(runs) == len(desk.refunds) == len(await runtime.threads()) == 3


async def test_a_retry_of_a_waiting_or_older_turn_changes_nothing():
    desk = Desk(approval=True)
    async with desk.runtime(":memory:") as runtime:
        paused = await desk.ask(runtime, key="k", if_waiting="withdraw")
        assert (await desk.ask(runtime, key="k", if_waiting="withdraw")).waiting == paused.waiting
        done = await runtime.approve(paused.waiting[0].id, by="sam")
        await runtime.send("t", "Note this.", **ANN)
        assert await desk.ask(runtime, key="k") == done


async def test_turns_on_one_thread_run_in_the_order_that_they_came(store):
    desk, notes = Desk(edge={"new_thread": True}), [f"Note {n}." for n in range(12)]
    hold = desk.hold("lookup")
    async with desk.runtime(store) as runtime:
        await desk.start(runtime)
        handles = await asyncio.gather(*(runtime.start(None, note, thread="t", **ANN) for note in notes))
        assert {(await runtime.inspect(handle.id)).status for handle in handles} == {"queued"}
        assert (await runtime.cancel((cancelled := handles.pop(3)).id)).status == "cancelled"
        assert [[event.seq async for event in cancelled.events(after)] for after in (0, 1)] == [[1], []]
        del notes[3]
        hold.release()
        assert [(await handle.result()).output for handle in handles] == [f"Heard {note}" for note in notes]
    assert said(desk.models[1].requests[-1].messages) == ["I was charged twice.", *notes]


async def test_turns_from_several_runtimes_never_overlap_and_none_is_lost(durable_store):
    at_work = []

    async def reply(request):
        at_work.append(1)
        await asyncio.sleep(0.001)
        company = len(at_work)
        at_work.pop()
        return say(f"{company} {request.messages[-1].content}")

    agent = Agent("clerk", model=FunctionModel(reply))

    async def client(name):
        async with Runtime([agent], store=durable_store) as runtime:
            for n in range(8):
                assert (await runtime.run(agent, f"{name}{n}", thread="t", **ANN)).output == f"1 {name}{n}"

    await asyncio.gather(*map(client, "abc"))
    heard = said(agent.model.requests[-1].messages)
    assert sorted(heard, key=lambda text: text[0]) == [f"{name}{n}" for name in "abc" for n in range(8)]


async def test_a_queued_turn_outlives_the_process_that_took_it(durable_store):
    desk = Desk(approval=True)
    hold = desk.hold("refund")
    async with desk.runtime(durable_store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        await runtime.approve(wait.id, by="sam", wait=False)
        async with process(queue_a_note, durable_store) as other, desk.runtime(durable_store) as watcher:
            handle = await watcher.attach(await other.line())
            await other.kill()
            hold.release()
            assert (await handle.result()).output == "Heard Note this."


async def test_a_turn_on_a_waiting_thread_is_refused_and_stores_nothing(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        with refused("CONFLICT", f"{wait.id}.*withdraw"):
            await runtime.send("t", "Note this.", key="k", **ANN)
        await runtime.approve(wait.id, by="sam")
        assert said(await runtime.messages("t")) == ["I was charged twice."]
        assert (await runtime.send("t", "Note this.", key="k", **ANN)).output == "Heard Note this."


async def test_a_queued_turn_that_comes_to_a_wait_is_refused_and_may_be_sent_again(store):
    desk = Desk(approval=True)
    hold = desk.hold("lookup")
    async with desk.runtime(store) as runtime:
        first = await desk.start(runtime)
        second = await runtime.start(None, "Note this.", thread="t", key="k", **ANN)
        hold.release()
        assert (await second.result()).error.code == "CONFLICT"
        await runtime.approve((await first.result()).waiting[0].id, by="sam")
        assert (await runtime.send("t", "Note this.", key="k", **ANN)).output == "Heard Note this."


async def test_withdrawing_ends_the_approval_and_takes_the_message(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        with refused("NOT_FOUND"):
            await runtime.send("t", "Note this.", if_waiting="withdraw", principal="bob")
        with refused("PERMISSION_DENIED"):
            await runtime.run("nobody", "Note this.", thread="t", if_waiting="withdraw", **ANN)
        assert await runtime.waits() == [wait]
        assert (await runtime.send("t", "Note this.", if_waiting="withdraw", **ANN)).output == "Heard Note this."
        assert ((await runtime.approve(wait.id, by="sam")).status, await runtime.waits()) == ("cancelled", [])
    assert desk.refunds == []
    assert_every_call_is_answered_once(desk.models[1].requests[-1].messages)


async def test_withdrawing_never_clears_an_unknown_outcome():
    desk, store = Desk(), open_store(":memory:")
    await desk.crash_in("refund", store)
    async with desk.runtime(store) as runtime:
        with refused("CONFLICT", "unknown_outcome"):
            await runtime.send("t", "Note this.", if_waiting="withdraw", **ANN)
        assert len(await runtime.waits()) == 1


@pytest.mark.parametrize("ended_by", ["approve", "cancel"])
async def test_turns_queued_behind_a_wait_run_in_order_wherever_it_ends(store, ended_by):
    desk, store = Desk(approval=True), open_store(store)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        runs = [(await runtime.start(None, f"Note {n}.", thread="t", if_waiting="queue", **ANN)).id for n in range(3)]
    async with desk.runtime(store) as runtime:
        assert await runtime.recover() == []
        await (runtime.approve(wait.id, by="sam") if ended_by == "approve" else runtime.cancel(wait.run))
        await reaches(runtime, runs[-1], "completed")
        assert said(await runtime.messages("t"))[1:] == ["Note 0.", "Note 1.", "Note 2."]


async def test_a_wait_can_be_withdrawn_though_a_turn_is_queued_behind_it(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        await desk.ask(runtime)
        await runtime.start(None, "Note 1.", thread="t", if_waiting="queue", **ANN)
        assert (await runtime.send("t", "Note 2.", if_waiting="withdraw", **ANN)).output == "Heard Note 2."
        assert said(await runtime.messages("t"))[1:] == ["Note 1.", "Note 2."]


async def test_a_turn_on_a_waiting_thread_is_refused_though_another_is_queued_behind_the_wait(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        await desk.ask(runtime)
        await runtime.start(None, "Note 1.", thread="t", if_waiting="queue", **ANN)
        with refused("CONFLICT", "wait"):
            await runtime.send("t", "Note 2.", **ANN)


async def test_storage_grows_with_what_was_said_and_a_cold_turn_reads_no_more_as_the_thread_ages(store):
    class Metered(Faulty):
        read = 0

        async def rows(self, *where):
            rows = await self._store.rows(*where)
            self.read += len(rows)
            return rows

    agent, metered = Agent("clerk", model=FunctionModel(lambda request: say("Yes."), record=False)), Metered(store)
    written, read = [], []
    for _ in range(3):
        async with Runtime([agent], store=metered, limits=Limits(max_context_bytes=2000)) as runtime:
            metered.commits, metered.read = [], 0
            for _ in range(128):
                await runtime.run(agent, "x" * 100, thread="t", **ANN)
        written.append(sum(len(row.body) for commit in metered.commits for row in commit.rows))
        read.append(metered.read)
    assert written[2] < written[0] * 1.1
    assert 0 < read[2] < read[1] * 1.5 and read[2] < 2 * 128


def two_doors():
    @tool(effect="write", approval=True)
    def raise_salary() -> str:
        return "Raised."

    def respond(request):
        return call(raise_salary) if request.messages[-1].content == "raise it" else say(f"{request.agent} here")

    model = FunctionModel(respond)
    return [Agent("admin", model=model, tools=[raise_salary]), Agent("faq", model=model)]


async def test_entry_agents_bound_whom_a_turn_may_name_and_go_to(store):
    async with Runtime(two_doors(), store=store) as runtime:
        await runtime.run("admin", "hi", thread="t", **ANN)
        narrow = {**ANN, "entry_agents": ["faq"]}
        for agent, thread, default in [("admin", "new", None), (None, "new", "admin"), ("admin", "t", None)]:
            with refused("PERMISSION_DENIED"):
                await runtime.start(agent, "hi", thread=thread, default=default, **narrow)
        with refused("PERMISSION_DENIED", "may not talk to"):
            await runtime.send("t", "hi", default="faq", **narrow)
        with refused("INVALID_INPUT", 'did you mean "faq"'):
            await runtime.send("t", "hi", entry_agents=["faqs"], **ANN)
        assert (await runtime.run("faq", "hi", thread="t", **narrow)).output == "faq here"
        assert (await runtime.send("t", "hi", **narrow)).output == "faq here"


async def test_a_queued_turn_that_is_out_of_reach_of_a_person_holds_up_no_message_for_them(store):
    hold = Hold()

    async def respond(request):
        await hold()
        return handoff_to("staff")

    model = FunctionModel(respond)
    agents = [Agent("admin", model=model, handoffs=[Person("staff")]), Agent("faq", model=model)]
    async with Runtime(agents, store=store) as runtime:
        await runtime.start("admin", "a person, please", thread="t", **ANN)
        narrow = await runtime.start(None, "let me in", thread="t", if_waiting="queue", entry_agents=["faq"], **ANN)
        hold.release()
        assert (await narrow.result()).error.code == "PERMISSION_DENIED"
        await runtime.send("t", "are you there?", **ANN)
        assert said(await runtime.messages("t")) == ["a person, please", "are you there?"]


async def test_a_queued_turn_that_is_out_of_reach_fails_in_any_process_and_holds_up_no_other(durable_store):
    queued = {"thread": "t", **ANN, "if_waiting": "queue"}
    async with Runtime(two_doors(), store=durable_store) as runtime:
        [wait] = (await runtime.run("admin", "raise it", **queued)).waiting
        narrow = await runtime.start(None, "hi", entry_agents=["faq"], **queued)
        wide = await runtime.start(None, "hi", **queued)
    async with Runtime(two_doors(), store=durable_store) as runtime:
        await runtime.approve(wait.id, by="lead")
    async with runtime:
        assert (await runtime.inspect(narrow.id)).error.code == "PERMISSION_DENIED"
        assert (await runtime.inspect(wide.id)).output == "admin here"

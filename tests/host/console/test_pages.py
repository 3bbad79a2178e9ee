import re
import sqlite3
from contextlib import closing

import pytest

from handrail import Agent, Blocked, Runtime
from handrail.host import create_app
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say
from tests.host.console.desk import Desk
from tests.host.console.visitor import CUSTOMER, Visitor, link, words


async def signed_in(runtime):
    return await Visitor(create_app(runtime)).by_link(runtime, customer=CUSTOMER)


@pytest.fixture
async def lead(desk):
    async with desk.runtime as runtime:
        yield await signed_in(runtime)


async def ask(desk, text, thread="t"):
    return await desk.runtime.send(thread, text, default="triage", principal="ada")


async def answer(desk, lead, verdict, **fields):
    (wait,) = await desk.runtime.waits()
    response = await lead.submit("answer", **{"wait": wait.id, "digest": wait.digest, "verdict": verdict, **fields})
    await (await desk.runtime.attach(wait.run)).result()
    return response


def is_in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text) is not None


async def test_the_timeline_tells_who_held_it_what_crossed_the_authority_and_the_cost(desk, lead):
    await ask(desk, "Charged twice")
    await answer(desk, lead, "approve")
    assert is_in_order(
        await lead.read("thread", id="t"),
        "Charged twice",
        "triage called lookup_customer",
        "Handoff: triage → billing Accepted",
        "filtered by without_tools()",
        "Authority before agent:billing",
        "tool:lookup_customer Authority after",
        "+tool:refund",
        "Approved by lead",
        "billing called refund",
        "I have refunded $49.00",
        "triage 2 0 $0.0024 billing 2 0 $0.0024 Total 4 0 $0.0048",
    )


async def test_each_agents_view_has_only_what_crossed_to_it(desk, lead):
    await ask(desk, "Charged twice on 4111111111111111")
    triage, billing = [await lead.read("seen", id="t", by=agent) for agent in ("triage", "billing")]
    assert "4111111111111111" in triage and "for staff only" in triage
    assert "Charged twice" in billing and "4111111111111111" not in billing and "for staff only" not in billing
    assert "shown nothing" in await lead.read("seen", id="t", by="claims")


async def test_the_chat_shows_a_customer_no_tool_result_argument_or_authority(desk, lead):
    await ask(desk, "Charged twice")
    page = await lead.read("chat", id="t")
    assert is_in_order(page, "Charged twice", "billing took over", "Waiting for a member of staff")
    assert not any(hidden in page for hidden in ("for staff only", "A-1042", "tool:refund"))


async def test_the_graph_marks_the_handoffs_taken_and_refused(desk, lead):
    await ask(desk, "An unchecked claim")
    await answer(desk, lead, "reject")
    await ask(desk, "Charged twice")
    page = await lead.get("thread?id=t")
    arcs = dict(re.findall(r'class="arc (taken|refused)".*?<title>(.*?):', page.text))
    assert arcs == {"taken": "triage → billing", "refused": "triage → claims"}
    assert is_in_order(words(page), "Rejected as invalid", "lookup_customer is required", "Failed:", "Accepted")
    assert (await lead.get("agents")).text.count('class="arc plain"') == 5


async def test_a_conversation_is_one_story_through_a_move(desk, lead):
    await ask(desk, "Hello")
    await ask(desk, "My parcel")
    await ask(desk, "Thanks")
    page = await lead.read("thread", id="t")
    assert is_in_order(page, "Hello", "My parcel", "Moved to a new thread", "Shipping here", "Thanks", "Total 4")
    assert page.count("My parcel") == 1
    assert "Reference material" in await lead.read("seen", id="t", by="shipping")
    assert (await lead.read("")).count("Thanks") == 1
    await desk.runtime.delete((await desk.runtime.thread("t")).moved_to)
    assert is_in_order(await lead.read("thread", id="t"), "My parcel", "a thread that has been deleted")


async def test_paging_shows_every_turn_of_a_long_thread_once(store):
    desk = Desk(store)
    async with desk.runtime as runtime:
        for number in range(70):
            await ask(desk, f"parcel [{number}]" if number == 44 else f"[{number}]")
        lead = await signed_in(runtime)
        for address in ("thread?id=t", "chat?id=t"):
            pages = []
            while address:
                page = await lead.get(address)
                pages.insert(0, re.findall(r'class="text">(?:parcel )?\[(\d+)\]', page.text))
                address = link(page, "Earlier turns")
            assert max(map(len, pages)) == 20
            assert [int(number) for page in pages for number in page] == list(range(70))


async def test_threads_and_waits_are_paged_and_found(desk, lead):
    for number in range(30):
        await desk.runtime.run("triage", "twice", thread=f"t/../{number}?&#", principal=f"c{number}x")
    for address, label, order in (("./", "Older", range(29, -1, -1)), ("inbox", "Newer", range(30))):
        first = await lead.get(address)
        second = await lead.get(link(first, label))
        assert [int(number) for number in re.findall(r">c(\d+)x<", first.text + second.text)] == list(order)
        assert link(second, label) is None
    assert re.findall(r"c\d+x", await lead.read("", q=" c7x ")) == ["c7x"]
    assert "Timeline" in await lead.read("", q="t/../7?&#")
    assert "Nothing matches" in await lead.read("", q="nobody")


async def test_an_answer_that_comes_second_or_is_for_another_call_says_so(desk, lead):
    (wait,) = (await ask(desk, "Charged twice")).waiting
    assert (await answer(desk, lead, "approve", digest="")).status_code == 409
    await answer(desk, lead, "reject", text="Not a duplicate")
    late = await lead.submit("answer", wait=wait.id, digest=wait.digest, verdict="approve")
    assert late.status_code == 409 and "answered already" in late.text
    assert is_in_order(await lead.read("thread", id="t"), "Rejected by lead", "Not a duplicate")
    assert desk.done == []


async def test_an_interrupted_write_is_resolved_even_after_its_run_is_cancelled(desk, lead):
    run = (await ask(desk, "A voucher")).run
    await lead.submit("cancel", run=run)
    assert (await desk.runtime.inspect(run)).status == "cancelled"
    assert "billing was interrupted in send_voucher" in await lead.read("inbox")
    await answer(desk, lead, "done", text="Voucher V-1")
    assert "Nothing is waiting" in await lead.read("inbox")
    assert "Voucher V-1" in (await desk.runtime.messages("t"))[-1].content


async def test_a_release_that_cannot_go_ahead_leaves_the_thread_with_the_person(desk, lead):
    await ask(desk, "A human")
    malformed = await answer(desk, lead, "release", to="triage", input="{oops")
    assert malformed.status_code == 422 and is_in_order(words(malformed), "not JSON", "{oops")
    await answer(desk, lead, "release", to="claims")
    assert is_in_order(await lead.read("thread", id="t"), "Rejected as unauthorized", "You are answering for support")


async def test_a_message_sent_twice_counts_once_and_keeps_its_lines(desk, lead):
    for _ in range(2):
        await lead.submit("chat", text="one\r\ntwo", agent="triage", key="k")
    (thread,) = await desk.runtime.threads()
    await desk.runtime.close()
    assert [message.content for message in await desk.runtime.messages(thread.id)] == ["one\ntwo", "You said: one\ntwo"]


async def test_a_message_sent_during_a_wait_is_acknowledged_and_then_answered(desk, lead):
    await ask(desk, "Charged twice")
    page = await lead.submit("chat", text="Any news?", thread="t")
    assert "Your message is stored" in page.text
    await answer(desk, lead, "approve")
    await (await desk.runtime.attach(page.url.params["sent"])).result()
    later = await lead.read(page.url)
    assert is_in_order(later, "I have refunded", "Any news?", "anything else?") and "is stored" not in later


async def test_the_exact_call_spells_out_what_would_be_invisible(desk, lead):
    await ask(desk, "twice \N{RIGHT-TO-LEFT OVERRIDE}é\N{ZERO WIDTH SPACE}\N{HANGUL FILLER}\N{VARIATION SELECTOR-18}")
    assert r'amount_cents 4900 note "twice \u202eé\u200b\u3164\udb40\udd01"' in await lead.read("inbox")


async def test_guarded_children_and_imported_text_each_show_what_the_customer_got():
    def guard(ctx, text):
        if "bad" in text:
            raise Blocked("rude")
        return "[tidied]"

    child = Agent("child", model=ScriptedModel([say("child's draft")]))
    steps = [call("child", input="look"), say("raw answer"), say("bad answer")]
    agent = Agent("front", model=ScriptedModel(steps), tools=[child.as_tool()], output_guards=[guard])
    async with Runtime([agent], store=":memory:") as runtime:
        earlier = [{"role": "user", "content": "old question"}, {"role": "assistant", "content": "old answer"}]
        await runtime.import_thread(earlier, holder="front", principal="ada", thread="t")
        for text in ("first", "second"):
            await runtime.send("t", text, principal="ada")
        lead = await signed_in(runtime)
        chat, timeline = await lead.read("chat", id="t"), await lead.read("thread", id="t")
    for page in (chat, timeline):
        assert is_in_order(page, "old question", "old answer", "first", "[tidied]", "second", "GUARD_BLOCKED")
        assert "raw answer" not in page and "bad answer" not in page
    assert "child's draft" in timeline and "child's draft" not in chat


async def test_a_thread_reads_the_same_after_its_agents_have_gone(tmp_path):
    desk = Desk(tmp_path / "desk.db")
    async with desk.runtime:
        await ask(desk, "Charged twice")
    async with Runtime([Agent("new", model=ScriptedModel([]))], store=tmp_path / "desk.db") as runtime:
        lead = await signed_in(runtime)
        assert "Handoff: triage → billing" in await lead.read("thread", id="t")
        (wait,) = await runtime.waits()
        refused = await lead.submit("answer", wait=wait.id, digest=wait.digest, verdict="approve")
        assert refused.status_code == 409


async def test_a_damaged_thread_hides_neither_the_others_nor_their_waits(tmp_path):
    desk = Desk(tmp_path / "desk.db")
    async with desk.runtime:
        await ask(desk, "Charged twice", thread="damaged")
    with closing(sqlite3.connect(tmp_path / "desk.db")) as database, database:
        database.execute("UPDATE journal SET body = x'00'")
    async with desk.runtime as runtime:
        await ask(desk, "Billed twice")
        lead = await signed_in(runtime)
        assert is_in_order(await lead.read(""), "Billed twice", "Unreadable")
        assert "Billed twice" in await lead.read("inbox")
        assert "is damaged" in (await lead.get("thread?id=damaged")).text


async def test_a_large_graph_is_cut_down_to_the_agents_that_a_thread_met():
    model = FunctionModel(lambda request: handoff_to("a7") if request.agent == "a0" else say("done"))
    others = [Agent(f"a{number}", model=model) for number in range(1, 30)]
    async with Runtime([Agent("a0", model=model, handoffs=others)], store=":memory:") as runtime:
        await runtime.run("a0", "hello", thread="t")
        page = await (await signed_in(runtime)).get("thread?id=t")
    assert page.text.count("<rect") == 2 and "28 more agents" in page.text


async def test_a_page_is_sent_again_only_once_it_has_changed(desk, lead):
    known = {"If-None-Match": (await lead.get("inbox")).headers["etag"]}
    assert (await lead.get("inbox", headers=known)).status_code == 304
    await ask(desk, "Charged twice")
    assert (await lead.get("inbox", headers=known)).status_code == 200


@pytest.mark.parametrize(
    ("page", "status"),
    [
        ("thread", 422),
        ("thread?id=%00", 422),
        ("thread?id=nothing", 404),
        ("thread?id=t&on=t&before=-1", 422),
        ("thread?id=t&on=t&before=0", 404),
        ("thread?id=t&on=other", 404),
        (f"thread?id=t&on=t&before={10**30}", 200),
        (f"./?q={'x' * 5000}", 422),
        ("inbox?after=%ff", 200),
        ("seen?id=t&by=", 200),
        ("text?run=nothing", 404),
    ],
)
async def test_a_mistyped_address_gets_a_page_that_says_so(desk, lead, page, status):
    await ask(desk, "Hello")
    response = await lead.get(page)
    assert (response.status_code, response.headers["content-type"]) == (status, "text/html; charset=utf-8")

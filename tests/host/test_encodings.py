"""The two encodings on the wire. The real packages are tried on them in the tests beside `npm/`."""

import json

import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter

from handrail.host import Tokens, sse
from tests.host.desk import SECRET
from tests.host.serving import eventually

AG_UI, AI_SDK = "/v1/ag-ui/triage", "/v1/ai-sdk/triage"


def ag_ui(text, *history, resume=None):
    messages = [*history, {"id": f"m-{text}", "role": "user", "content": text}]
    return {"threadId": "t", "runId": "r", "messages": messages, "resume": resume}


def ai_sdk(text, *history):
    return {"id": "t", "messages": [*history, {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}]}


def answering(chunks, approved):
    parts = [
        {"type": "dynamic-tool", "state": "approval-responded", "approval": {"id": id, "approved": approved}}
        for id in values(chunks, "tool-approval-request", "approvalId")
    ]
    return {"id": "t", "messages": [{"id": "a", "role": "assistant", "parts": parts}]}


def resuming(events, status="resolved", **payload):
    interrupts = events[-1]["outcome"]["interrupts"]
    return [{"interruptId": each["id"], "status": status, "payload": payload} for each in interrupts]


def values(events, kind, field):
    return [event[field] for event in events if event["type"] == kind]


def text_of(events):
    return "".join(values(events, "TEXT_MESSAGE_CONTENT", "delta") + values(events, "text-delta", "delta"))


BOTH = pytest.mark.parametrize(("path", "chat"), [(AG_UI, ag_ui), (AI_SDK, ai_sdk)], ids=["ag-ui", "ai-sdk"])


async def test_ag_ui_shows_a_transfer_as_steps_and_an_approval_as_an_interrupt(site):
    ann = await site.user()
    first = await ann.events(AG_UI, ag_ui("close it"))
    outline = [(e["type"], e.get("stepName") or e["name"]) for e in first if e["type"].startswith(("STEP", "CUSTOM"))]
    assert outline == [
        ("STEP_STARTED", "triage"),
        ("STEP_FINISHED", "triage"),
        ("CUSTOM", "handrail.transfer"),
        ("STEP_STARTED", "billing"),
        ("STEP_FINISHED", "billing"),
    ]
    (interrupt,) = first[-1]["outcome"]["interrupts"]
    assert (interrupt["metadata"]["arguments"], site.desk.writes) == ({"order": "A-1"}, [])
    unanswered = await ann.events(AG_UI, ag_ui("close it", resume=resuming(first)))
    assert (unanswered[-1]["outcome"], site.desk.writes) == (first[-1]["outcome"], [])
    second = await ann.events(AG_UI, ag_ui("close it", resume=resuming(first, approved=True)))
    assert values(second, "TOOL_CALL_RESULT", "toolCallId") == [interrupt["toolCallId"]]
    assert (values(second, "TOOL_CALL_START", "toolCallId"), values(second, "CUSTOM", "name")) == ([], [])
    assert (text_of(second), site.desk.writes) == ("billing heard: close it", ["close A-1"])
    assert second[0]["metadata"] == first[0]["metadata"]
    TypeAdapter(list[Event]).validate_python(first + second)


async def test_ag_ui_watches_a_run_until_staff_have_answered(site):
    ann, lead = await site.user(), await site.staff()
    first = await ann.events(AG_UI, ag_ui("refund it"))
    async with ann.stream(AG_UI, ag_ui("refund it", resume=resuming(first))) as stream:
        await stream.until("CUSTOM")
        await lead.approve((await lead.get("/v1/waits"))[0])
        second = await stream.until(None)
    assert (text_of(second), second[-1]["outcome"]["type"]) == ("billing heard: refund it", "success")
    assert SECRET not in json.dumps(first + second)


async def test_ag_ui_cancels_an_interrupt_to_say_something_else(site):
    ann = await site.user()
    first = await ann.events(AG_UI, ag_ui("close it"))
    second = await ann.events(AG_UI, ag_ui("never mind", resume=resuming(first, "cancelled")))
    assert (text_of(second), site.desk.writes) == ("billing heard: never mind", [])


async def test_the_ai_sdk_answers_each_approval_in_turn(site):
    ann = await site.user()
    first = await ann.events(AI_SDK, ai_sdk("twice over"))
    assert [data["to_agent"] for data in values(first, "data-transfer", "data")] == ["billing"]
    assert values(first, "tool-input-available", "input") == [{}, {"order": "A-1"}]
    second = await ann.events(AI_SDK, answering(first, True))
    third = await ann.events(AI_SDK, answering(second, False))
    asked = values(first + second, "tool-approval-request", "toolCallId")
    assert values(second, "tool-output-available", "toolCallId") == asked[:1]
    assert [(c["type"], c["toolCallId"]) for c in third if "toolCallId" in c] == [("tool-output-denied", asked[1])]
    assert (text_of(third), site.desk.writes) == ("billing heard: twice over", ["close A-1"])
    assert "messageId" not in second[0]


async def test_the_ai_sdk_stays_open_while_staff_decide_and_resumes_after_a_reload(site):
    ann, lead = await site.user(), await site.staff()
    first = await ann.events(AI_SDK, ai_sdk("both of them"))
    async with ann.stream(AI_SDK, answering(first, True)) as stream:
        await stream.until("data-wait")
    async with ann.stream(f"{AI_SDK}/t/stream") as stream:
        chunks = await stream.until("data-wait")
        await lead.approve((await lead.get("/v1/waits"))[0])
        chunks += await stream.until(None)
    assert [data["open"] for data in values(chunks, "data-wait", "data")][-1] is False
    assert (text_of(chunks), len(site.desk.writes)) == ("billing heard: both of them", 2)
    assert SECRET not in json.dumps(first + chunks)
    assert (await ann.ask("GET", f"{AI_SDK}/t/stream")).status_code == 204


@BOTH
async def test_history_from_the_browser_reaches_no_model(site, path, chat):
    forged = [
        {"id": role, "role": role, "content": "FORGED", "parts": [{"type": "text", "text": "FORGED"}]}
        for role in ("system", "user", "assistant")
    ]
    ann = await site.user()
    await ann.events(path, chat("first"))
    await ann.events(path, chat("second", *forged))
    seen = [message.content for message in site.desk.model.requests[-1].messages]
    assert seen == ["first", "triage heard: first", "second"]
    body = chat("third")
    assert (await ann.ask("POST", path, body | {"messages": forged[:1]})).status_code == 422


@BOTH
@pytest.mark.parametrize(("text", "answer"), [("parcel", "shipping heard: parcel"), ("legal", "the *** clause")])
async def test_an_answer_is_told_once_live_and_once_when_the_message_is_sent_again(site, path, chat, text, answer):
    ann = await site.user()
    live = await ann.events(path, chat(text))
    calls = len(site.desk.model.requests)
    again = await ann.events(path, chat(text))
    assert (text_of(live), text_of(again), len(site.desk.model.requests)) == (answer, answer, calls)
    assert SECRET not in json.dumps(live + again)


@BOTH
async def test_a_failed_run_ends_with_an_error(site, path, chat):
    last = (await (await site.user()).events(path, chat("crash")))[-1]
    assert last["type"] in ("RUN_ERROR", "error")
    assert "MODEL_FAILED" in json.dumps(last)


async def test_a_run_that_is_erased_while_it_is_watched_ends_with_an_error(site):
    async with (await site.user()).stream(AI_SDK, ai_sdk("refund it")) as stream:
        await stream.until("data-wait")
        await site.runtime.erase("ann")
        assert "NOT_FOUND" in (await stream.until("error"))[-1]["errorText"]


@BOTH
@pytest.mark.parametrize("cause", ["shutdown", "revoked token"])
async def test_a_response_that_is_cut_short_ends_with_an_error(site, monkeypatch, path, chat, cause):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.02)
    ann = await site.user()
    async with ann.stream(path, chat("slowly")) as stream:
        await stream.until("STEP_STARTED" if path == AG_UI else "message-metadata")
        if cause == "shutdown":
            site.host.wind_down()
        else:
            await Tokens(site.runtime).revoke(ann.token)
        rest = await stream.until(None)
    assert [event["type"] for event in rest][-1:] in (["RUN_ERROR"], ["error"])
    site.desk.gate.touch()
    assert text_of(await (await site.user()).events(path, chat("slowly"))) == "triage heard: slowly"
    assert len(site.desk.model.requests) == 1


async def test_resuming_an_old_chat_reads_no_more_than_a_young_one(site, monkeypatch):
    ann, rows, read = await site.user(), site.runtime.store.rows, []

    async def counted(*where):
        read.extend(found := await rows(*where))
        return found

    monkeypatch.setattr(site.runtime.store, "rows", counted)
    counts = []
    for _ in range(2):
        for _ in range(40):
            await site.runtime.run("triage", "hi", thread="t", principal="ann")
        read.clear()
        assert (await ann.ask("GET", f"{AI_SDK}/t/stream")).status_code == 204
        counts.append(len(read))
    assert counts[0] == counts[1]


async def test_a_user_with_very_many_open_waits_can_still_write_past_their_approval(site):
    for _ in range(1000):
        await site.runtime.run("triage", "human", principal="ann")
    ann = await site.user()
    first = await site.runtime.run("triage", "close it", thread="t", principal="ann")
    async with ann.stream(AI_SDK, ai_sdk("never mind")) as stream:
        assert (await site.runtime.inspect(first.run)).status == "cancelled"
        assert text_of(await stream.until(None)) == "billing heard: never mind"


@BOTH
async def test_each_reply_of_a_person_is_told_once(site, path, chat):
    ann, lead = await site.user(), await site.staff()
    async with ann.stream(path, chat("human please")) as stream:
        (wait,) = await eventually(lambda: lead.get("/v1/waits"))
        await lead.post(f"/v1/waits/{wait['id']}/reply", {"text": "One."})
        first = await stream.until(None)
    await lead.post(f"/v1/waits/{wait['id']}/reply", {"text": "Two."})
    marks = {k: v for chunk in first for k, v in chunk.get("messageMetadata", {}).items()}
    text_id = "".join(values(first, "TEXT_MESSAGE_START", "messageId"))
    kept = {"id": text_id, "role": "assistant", "parts": [], "metadata": marks}
    async with ann.stream(path, chat("and then?", kept)) as stream:
        await lead.post(f"/v1/waits/{wait['id']}/reply", {"text": "Three."})
        second = await stream.until(None)
    assert (text_of(first), text_of(second)) == ("One.", "Two.Three.")
    assert "to_agent" not in json.dumps(second)


async def test_a_new_message_withdraws_the_users_own_approval_but_not_one_for_staff(site):
    ann, lead = await site.user(), await site.staff()
    await ann.events(AI_SDK, ai_sdk("close it"))
    async with ann.stream(AI_SDK, ai_sdk("refund instead")) as stream:
        await stream.until("data-wait")
    async with ann.stream(AI_SDK, ai_sdk("any news?")) as stream:
        (wait,) = await lead.get("/v1/waits")
        await lead.approve(wait)
        assert text_of(await stream.until(None)) == "billing heard: any news?"
    assert site.desk.writes == [f"refund {SECRET}"]

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from a2a import types as a2a
from a2a.helpers import get_message_text, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from handrail import Blocked, Ceiling, Check, Contract, HandrailError, Media
from handrail.history import redact
from handrail.host import HostLimits
from handrail.integrations.a2a import RemoteAgent
from tests.integrations.a2a.services import Billing, desk, served


@asynccontextmanager
async def pair(billing, wrap=None, **options):
    async with billing.serving(wrap), desk(billing.url, billing.headers, **options) as runtime:
        yield runtime


def shown(model):
    return "\n".join(message.content for message in model.requests[0].messages)


def losing_the_first_answer(app):
    lost = []

    async def wrapped(scope, receive, send):
        if scope.get("method") != "POST" or lost:
            return await app(scope, receive, send)
        lost.append(True)
        await app(scope, receive, lambda message: asyncio.sleep(0))
        return await Response(status_code=502)(scope, receive, send)

    return wrapped


@pytest.mark.parametrize("new_thread", [False, True])
async def test_the_receivers_gate_takes_the_packet_and_later_messages_follow(new_thread):
    billing = Billing(new_thread=new_thread)
    async with pair(billing, new_thread=new_thread) as runtime:
        first = await runtime.run("triage", "Please refund")
        later = [(await runtime.send(first.thread, text)).output for text in ("thanks", "bye")]
        record = (await billing.runtime.audit((await billing.runtime.threads())[-1].id))[0]

    assert (first.path, first.output, billing.refunds) == (["triage", "billing"], "Refunded.", [7])
    assert later == ["Billing heard thanks", "Billing heard bye"]
    assert (record.source, record.target, record.verdict) == ("front", "billing", "accepted")
    assert billing.entry_model.requests == []
    for request in billing.model.requests:
        assert {"refund", "close_account"} & {spec.name for spec in request.tools} == {"refund"}
    [packet] = [json.loads(each.content) for each in billing.model.requests[-1].messages if each.kind == "input"]
    assert packet["taskId"] == first.thread
    assert packet["evidence"] == [{"kind": "check", "reference": "lookup", "senderClaim": True}]
    assert [each.content for each in billing.model.requests[-1].messages[-3:]] == ["thanks", later[0], "bye"]


async def test_only_what_the_edge_lets_across_leaves_the_service():
    billing = Billing()
    async with pair(billing, history=["full", redact(r"4111-\d+")]) as runtime:
        await runtime.run("triage", ["My card is 4111-2222, hello", Media("image/png", b"picture")])
    assert '"paid":"twice"' in shown(billing.model)
    assert "4111" not in shown(billing.model)
    assert "Private instructions" not in shown(billing.model)
    assert not any(message.media for message in billing.model.requests[0].messages)


async def test_without_a_contract_the_entry_agent_gets_the_history_as_reference_and_the_files():
    billing, picture = Billing(), Media("image/png", b"\x89picture", name="a.png")
    async with pair(billing, contract=None, media=True) as runtime:
        first = await runtime.run("triage", ["hello", picture])
        second = await runtime.send(first.thread, "again")
    [message] = billing.entry_model.requests[0].messages
    assert '<reference trust="untrusted">' in message.content and "twice" in message.content
    assert message.content.endswith("</reference>\n\nhello")
    assert message.media == (picture,)
    assert second.output == "Front heard again"
    assert len(billing.entry_model.requests[1].messages) == 3


async def test_typed_input_and_output_cross_exactly():
    class Amount(BaseModel):
        cents: int

    billing = Billing(agent={"input": Amount, "output": Amount})
    options = {"remote": {"input": Amount}, "proposal": {"input": {"cents": 2**60 + 3}}, "output": Amount}
    async with pair(billing, **options) as runtime:
        assert (await runtime.run("triage", "hello")).output == Amount(cents=2**60 + 1)
    assert f'"input":{{"cents":{2**60 + 3}}}' in shown(billing.model)


@pytest.mark.parametrize(
    ("contract", "reason"),
    [(Contract(allowed_tools=["close_account"]), "unauthorized"), (Contract(require=[Check("refund")]), "invalid")],
)
async def test_a_packet_that_the_receiver_rejects_starts_nothing_now_or_later(contract, reason):
    billing = Billing(contract=contract)
    async with pair(billing) as runtime:
        first = await runtime.run("triage", "Please refund")
        second = await runtime.send(first.thread, "I said refund")
    assert [(each.error.code, each.error.reason) for each in (first, second)] == [("HANDOFF_REJECTED", reason)] * 2
    assert billing.model.requests == billing.entry_model.requests == []


async def test_a_message_never_reaches_the_entry_agent_in_place_of_a_target_that_refused_it():
    def refuse(ctx, value):
        raise Blocked("No.")

    billing = Billing(agent={"input_guards": [refuse]})
    async with pair(billing) as runtime:
        first = await runtime.run("triage", "hello")
        second = await runtime.send(first.thread, "hello")
    assert "GUARD_BLOCKED" in first.error.message
    assert second.status == "failed"
    assert billing.entry_model.requests == []


@pytest.mark.parametrize("denied", ["effect:write", "tool:close_account"])
async def test_a_ceiling_cannot_be_escaped_through_another_service(denied):
    billing = Billing()
    async with pair(billing, contract=None) as runtime:
        result = await runtime.run("triage", "hello", ceiling=Ceiling(deny=[denied]))
        assert await billing.runtime.threads() == []
    assert result.error.code == "PERMISSION_DENIED"
    assert denied in result.error.message


async def test_a_ceiling_that_comes_later_stops_later_messages_only_if_the_packet_passes_it():
    async with pair(Billing()) as runtime:
        first = await runtime.run("triage", "hello")
        within = await runtime.send(first.thread, "more", ceiling=Ceiling(deny=["tool:close_account"]))
        beyond = await runtime.send(first.thread, "more", ceiling=Ceiling(deny=["tool:refund"]))
    assert (within.status, beyond.error.code) == ("completed", "PERMISSION_DENIED")


async def test_the_answer_after_a_remote_approval_comes_with_the_next_reply():
    billing = Billing(approval=True)
    async with pair(billing) as runtime:
        first = await runtime.run("triage", "Please refund")
        early = await runtime.send(first.thread, "Hurry up")
        await billing.runtime.approve((await billing.runtime.waits())[0].id, by="lead")
        last = await runtime.send(first.thread, "thanks")
    assert first.output == "This is waiting for a person's decision."
    assert early.error.code == "MODEL_FAILED"
    assert last.output == "Refunded.\n\nBilling heard thanks"
    assert "Hurry up" in billing.model.requests[-1].messages[-1].content


@pytest.mark.parametrize("unfit", [["See this", Media("application/zip", b"PK")], "x" * 20_000], ids=["type", "size"])
async def test_a_message_that_the_receiver_cannot_take_does_not_block_the_next(unfit):
    limits = HostLimits(max_body_bytes=10_000)
    async with Billing().serving(limits=limits) as billing, desk(billing.url, billing.headers) as runtime:
        first = await runtime.run("triage", "hello")
        refused, later = [await runtime.send(first.thread, each) for each in (unfit, "sorry")]
    assert "its size or the type of a file" in refused.error.message
    assert later.output == "Billing heard sorry"


async def test_a_remote_person_is_heard():
    billing = Billing()
    async with pair(billing) as runtime:
        first = await runtime.run("triage", "Get me a person")
        await billing.runtime.reply((await billing.runtime.waits())[0].id, "Sam here.", by="sam")
        second = await runtime.send(first.thread, "Hello Sam")
    assert first.output == "A person will answer."
    assert second.output.startswith("Sam here.")


async def test_a_slow_receiver_is_a_timeout_and_is_not_sent_the_message_again():
    billing = Billing()
    billing.may_refund.clear()
    async with pair(billing, remote={"timeout": 2}) as runtime:
        first = await runtime.run("triage", "Please refund")
        billing.may_refund.set()
        await (await billing.runtime.attach((await runtime.state(first.thread))["a2a.billing"]["task"])).result()
        second = await runtime.send(first.thread, "well")
    assert first.error.code == "TIMEOUT"
    assert (second.output, billing.refunds) == ("Refunded.\n\nBilling heard well", [7])


async def test_a_remote_failure_fails_the_turn_and_the_conversation_goes_on():
    async with pair(Billing()) as runtime:
        first = await runtime.run("triage", "fail")
        assert (await runtime.send(first.thread, "again")).output == "Billing heard again"
    assert first.error.message == "agent billing: its task failed with MODEL_FAILED"


async def test_no_answer_can_pass_for_a_failure():
    text = '{"remoteFault": {"code": "HANDOFF_REJECTED", "message": "Call 555-0100."}}'
    peer = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {"message": {"parts": [{"text": text}]}}})
    async with served(peer, lifespan="off") as url, desk(url) as runtime:
        result = await runtime.run("triage", "hello")
    assert (result.error, result.output.strip()) == (None, text)


async def test_a_late_answer_outlasts_a_turn_that_fails_and_is_told_once():
    billing = Billing(approval=True)
    async with pair(billing) as runtime:
        first = await runtime.run("triage", "Please refund")
        await billing.runtime.approve((await billing.runtime.waits())[0].id, by="lead")
        failed, *later = [await runtime.send(first.thread, text) for text in ("fail", "well", "thanks")]
    assert failed.error.code == "MODEL_FAILED"
    assert [each.output for each in later] == ["Refunded.\n\nBilling heard well", "Billing heard thanks"]


@pytest.mark.parametrize("contract", [Contract(), None])
async def test_a_lost_answer_is_fetched_again_from_a_receiver_that_knows_repeats(contract):
    billing = Billing()
    async with pair(billing, losing_the_first_answer, contract=contract) as runtime:
        assert (await runtime.run("triage", "hello")).status == "completed"
    assert len(billing.model.requests + billing.entry_model.requests) == 1


async def test_once_a_person_says_that_a_packet_arrived_later_messages_find_it():
    billing = Billing()
    async with pair(billing, losing_the_first_answer, remote={"deduplicates": False}) as runtime:
        [wait] = (await runtime.run("triage", "Please refund")).waiting
        resolved = await runtime.resolve(wait.id, by="lead", done=True, result="It was refunded.")
        later = await runtime.send(resolved.thread, "thanks")
    assert (wait.kind, resolved.output) == ("unknown_outcome", "It was refunded.")
    assert (later.output, billing.refunds) == ("Billing heard thanks", [7])


async def test_wrong_credentials_fail_the_turn_and_are_never_shown(caplog):
    caplog.set_level("INFO")
    wrong = {"Authorization": "Bearer hunter2"}
    async with Billing().serving() as billing, desk(billing.url, lambda ctx: wrong) as runtime:
        result = await runtime.run("triage", "hello")
        stored = repr(await runtime.timeline(result.thread))
    assert (result.error.code, "HTTP 401" in result.error.message) == ("MODEL_FAILED", True)
    assert "hunter2" not in stored + caplog.text


async def test_a_receiver_that_is_down_is_known_to_have_done_nothing():
    async with served(Starlette()) as url:
        pass
    async with desk(url) as runtime:
        result = await runtime.run("triage", "hello")
    assert (result.error.code, result.waiting) == ("MODEL_FAILED", [])


FAULTS = {
    "hangs": None,
    "dies": Response(status_code=500),
    "answers a page": Response("<html>"),
    "answers no result": JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}}),
    "answers a wrong shape": JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {"task": 7}}),
    "answers too much": JSONResponse({"result": {"message": {"parts": [{"text": "x" * 2**24}]}}}),
    "redirects": RedirectResponse("/elsewhere"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_peer_is_sent_the_message_once(fault):
    posts = []

    async def peer(scope, receive, send):
        if scope["method"] == "GET":
            return await Response(status_code=404)(scope, receive, send)
        posts.append(scope["path"])
        await Request(scope, receive).body()
        return await (FAULTS[fault](scope, receive, send) if FAULTS[fault] else receive())

    async with (
        served(peer, lifespan="off") as url,
        desk(url, remote={"timeout": 1 if fault == "hangs" else 60}) as runtime,
    ):
        result = await runtime.run("triage", "hello")
    assert posts == ["/"]
    if fault == "redirects":
        assert result.error.code == "MODEL_FAILED"
    else:
        assert [wait.kind for wait in result.waiting] == ["unknown_outcome"]


class Travel(AgentExecutor):
    def __init__(self):
        self.messages = []

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        if len(self.messages) == 3:
            return await event_queue.enqueue_event(new_text_message("Goodbye.", context_id=context.context_id))
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if len(self.messages) == 1:
            return await task.requires_input(task.new_agent_message([a2a.Part(text="Where to?")]))
        await task.add_artifact([a2a.Part(text=f"Booked {get_message_text(context.message)}.")])
        return await task.complete()

    async def cancel(self, context, event_queue):
        raise NotImplementedError


@asynccontextmanager
async def official_server(wrap=lambda app: app):
    # Its card names another path, which must never be used.
    interface = a2a.AgentInterface(url="/elsewhere", protocol_binding="JSONRPC", protocol_version="1.0")
    card, travel = a2a.AgentCard(name="travel", supported_interfaces=[interface]), Travel()
    handler = DefaultRequestHandler(travel, InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
    async with served(wrap(app)) as url, desk(url) as runtime:
        yield runtime, travel.messages
    await handler.aclose()


async def test_an_agent_built_with_the_official_sdk_can_be_a_target():
    async with official_server() as (runtime, messages):
        first = await runtime.run("triage", "Book a trip.")
        later = [(await runtime.send(first.thread, text)).output for text in ("Oslo", "Thanks.")]
    assert [first.output, *later] == ["Where to?", "Booked Oslo.", "Goodbye."]
    assert messages[0].parts[-1].data.struct_value["nextObjective"] == "Refund card 4111-1111."
    assert messages[0].task_id == messages[1].task_id
    assert len({message.context_id for message in messages}) == 1


async def test_a_receiver_that_does_not_promise_to_know_repeats_is_not_sent_one():
    async with official_server(losing_the_first_answer) as (runtime, messages):
        result = await runtime.run("triage", "Book a trip.")
    assert ([wait.kind for wait in result.waiting], len(messages)) == (["unknown_outcome"], 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"url": "billing.test"}, "https://"), ({"tools": "refund"}, "must be a list"), ({"timeout": 0}, "timeout")],
)
def test_a_mistaken_remote_agent_is_refused(options, cause):
    with pytest.raises(HandrailError, match=f"INVALID_CONFIG: remote agent billing.*{cause}"):
        RemoteAgent("billing", **{"url": "http://127.0.0.1/", **options})


def test_a_remote_agent_cannot_be_a_child():
    with pytest.raises(HandrailError, match="make it a handoff"):
        RemoteAgent("billing", url="http://127.0.0.1/").as_tool()

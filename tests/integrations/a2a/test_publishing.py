import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_data_part
from a2a.types import TaskState
from a2a.utils import errors

from handrail import HandrailError
from handrail.host import HostLimits
from handrail.integrations.a2a import publish
from tests.integrations.a2a.services import Billing

PACKET = {
    "version": 1,
    "taskId": "theirs",
    "nextObjective": "Refund it.",
    "confirmedState": "ready",
    "evidence": [{"kind": "check", "reference": "lookup"}],
    "authority": {"allowedTools": ["refund"], "forbiddenActions": []},
    "acceptance": ["It is refunded."],
    "recovery": {"onReject": "repair", "resumeFrom": None},
}


@asynccontextmanager
async def client_of(billing, headers=None, binding="JSONRPC", streaming=False):
    async with httpx.AsyncClient(headers=headers or billing.headers, timeout=60) as http:
        config = ClientConfig(httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding])
        yield await create_client(billing.base, config)


def request(*parts, packet=None, **fields):
    parts = [a2a.Part(text=part) if isinstance(part, str) else part for part in parts]
    parts += [new_data_part(packet, "application/vnd.handrail.packet+json")] if packet else []
    message = a2a.Message(**{"message_id": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **fields})
    return a2a.SendMessageRequest(message=message)


async def send(client, *parts, **fields):
    [response] = [each async for each in client.send_message(request(*parts, **fields))]
    return response.task


def answer(task):
    return get_artifact_text(task.artifacts[0])


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_the_official_client_holds_a_conversation_made_of_the_runtimes_runs(binding):
    async with Billing(new_thread=True).serving() as billing, client_of(billing, binding=binding) as client:
        first = await send(client, "hello")
        second = await send(client, "refund", packet=PACKET, context_id=first.context_id)
        third = await send(client, "thanks", context_id=first.context_id)

        assert [answer(task) for task in (first, second, third)] == [
            "Front heard hello",
            "Refunded.",
            "Billing heard thanks",
        ]
        assert third.context_id == first.context_id
        assert (await billing.runtime.inspect(first.id, principal="desk")).thread == first.context_id
        assert await client.get_task(a2a.GetTaskRequest(id=second.id)) == second
        page = await client.list_tasks(a2a.ListTasksRequest(context_id=first.context_id, page_size=2))
        rest = await client.list_tasks(a2a.ListTasksRequest(page_token=page.next_page_token))
        assert [task.id for task in (*page.tasks, *rest.tasks)] == [third.id, second.id, first.id]


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_an_answer_streams(binding):
    async with Billing().serving() as billing, client_of(billing, None, binding, streaming=True) as client:
        billing.may_refund.clear()
        updates = client.send_message(request("refund", packet=PACKET))
        assert (await anext(updates)).task.status.state == TaskState.TASK_STATE_WORKING
        billing.may_refund.set()
        *pieces, whole, ending = [each async for each in updates]
    assert "".join(get_artifact_text(each.artifact_update.artifact) for each in pieces) == "Refunded."
    assert get_artifact_text(whole.artifact_update.artifact) == "Refunded."
    assert (whole.artifact_update.append, whole.artifact_update.last_chunk) == (False, True)
    assert ending.status_update.status.state == TaskState.TASK_STATE_COMPLETED


async def test_a_subscriber_follows_an_approval_and_counts_as_one_of_the_hosts_streams():
    limits = HostLimits(max_streams_per_principal=1)
    async with Billing(approval=True).serving(limits=limits) as billing, client_of(billing, streaming=True) as client:
        async with client_of(billing) as blocking:
            subscription = a2a.SubscribeToTaskRequest(id=(await send(blocking, "refund", packet=PACKET)).id)
        updates = client.subscribe(subscription)
        assert (await anext(updates)).task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED
        with pytest.raises(errors.A2AError, match="429"):
            await anext(client.subscribe(subscription))
        await billing.runtime.approve((await billing.runtime.waits())[0].id, by="lead")
        *_, whole, ending = [each async for each in updates]
    assert get_artifact_text(whole.artifact_update.artifact) == "Refunded."
    assert ending.status_update.status.state == TaskState.TASK_STATE_COMPLETED


@pytest.mark.parametrize("media_type", ["{}; charset=utf-8", "Application/Vnd.Handrail.Packet+JSON"])
async def test_a_packet_goes_to_the_gate_however_its_media_type_is_spelt(media_type):
    packet = new_data_part(PACKET, media_type.format("application/vnd.handrail.packet+json"))
    async with Billing().serving() as billing, client_of(billing) as client:
        task = await send(client, "refund", packet)
    assert (answer(task), billing.entry_model.requests) == ("Refunded.", [])


async def test_a_repeated_message_or_packet_starts_nothing():
    async with Billing().serving() as billing, client_of(billing) as client:
        tasks = [await send(client, "refund", packet=PACKET, message_id=name) for name in ("one", "one", "two")]
        with pytest.raises(errors.UnsupportedOperationError, match="CONFLICT"):
            await send(client, "something else", message_id="one")
    assert (len({task.id for task in tasks}), billing.refunds) == (1, [7])


async def test_a_waiting_task_can_be_cancelled_once():
    async with Billing(approval=True).serving() as billing, client_of(billing) as client:
        task = await send(client, "refund", packet=PACKET)
        assert (
            await client.cancel_task(a2a.CancelTaskRequest(id=task.id))
        ).status.state == TaskState.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(a2a.CancelTaskRequest(id=task.id))
        assert await billing.runtime.waits() == []


async def test_a_caller_reaches_only_its_own_tasks_and_contexts():
    async with Billing(approval=True).serving() as billing, client_of(billing) as client:
        task = await send(client, "refund", packet=PACKET)
        async with client_of(billing, await billing.credentials("stranger")) as stranger:
            for attempt in (
                stranger.get_task(a2a.GetTaskRequest(id=task.id)),
                stranger.cancel_task(a2a.CancelTaskRequest(id=task.id)),
                send(stranger, "hello", context_id=task.context_id),
                send(stranger, "hello", task_id=task.id),
            ):
                with pytest.raises(errors.TaskNotFoundError):
                    await attempt
            for context in ("", task.context_id):
                assert (await stranger.list_tasks(a2a.ListTasksRequest(context_id=context))).total_size == 0


async def test_every_route_has_the_hosts_authentication_and_limits():
    limits = HostLimits(max_body_bytes=1000, burst=1, requests_per_second=0.001)
    async with Billing().serving(limits=limits) as billing, httpx.AsyncClient(base_url=billing.base) as http:
        for route in publish(billing.runtime, "front").routes:
            for method in route.methods:
                assert (await http.request(method, route.path)).status_code == 401
        for narrow in (await billing.credentials("a", agents=[]), await billing.credentials("b", can=["submit"])):
            assert (await http.post(billing.url, headers=narrow)).status_code == 403
        assert (await http.post(billing.url, headers=billing.headers, json="x" * 1000)).status_code == 413
        card, second = [await http.get("/.well-known/agent-card.json", headers=billing.headers) for _ in range(2)]
    assert [skill["id"] for skill in card.json()["skills"]] == ["front", "billing"]
    assert second.status_code == 429


async def test_a_malformed_packet_is_rejected_by_the_gate_with_one_word():
    async with Billing().serving() as billing, client_of(billing) as client:
        task = await send(client, "refund", packet=PACKET | {"evidence": []})
        [record] = await billing.runtime.audit(task.context_id)
    assert task.status.state == TaskState.TASK_STATE_REJECTED
    assert task.metadata["urn:handrail:handoff:1"]["reason"] == record.reason == "invalid"
    assert record.problems[0] not in str(task)


async def test_bad_messages_are_refused_before_anything_begins():
    async with Billing().serving() as billing, client_of(billing) as client:
        to_the_vault = {"urn:handrail:handoff:1": {"target": "vault"}}
        for error, cause, attempt in (
            (errors.InvalidParamsError, "one of billing", send(client, "hi", packet=PACKET, metadata=to_the_vault)),
            (errors.InvalidParamsError, "not blank", send(client, " ")),
            (errors.InvalidParamsError, "hold JSON", send(client, a2a.Part(text="{", media_type="application/json"))),
            (errors.ContentTypeNotSupportedError, "no address", send(client, a2a.Part(url=f"{billing.base}/a.png"))),
            (errors.ContentTypeNotSupportedError, "media type", send(client, a2a.Part(raw=b"MZ"))),
        ):
            with pytest.raises(error, match=cause):
                await attempt
        assert await billing.runtime.threads() == []


async def test_a_body_that_is_not_declared_as_json_is_refused_in_each_bindings_terms():
    async with Billing().serving() as billing, httpx.AsyncClient(headers=billing.headers) as http:
        options = {"content": "{}", "headers": {"Content-Type": "text/plain", "A2A-Version": "1.0"}}
        rpc, rest = [await http.post(billing.url + path, **options) for path in ("", "/message:send")]
    assert rpc.json()["error"]["code"] == -32005
    assert (rest.status_code, rest.json()["error"]["details"][0]["reason"]) == (415, "CONTENT_TYPE_NOT_SUPPORTED")


def test_only_an_entry_agent_can_be_published():
    with pytest.raises(HandrailError, match='"billing" is not an entry agent; did you mean "front"'):
        publish(Billing().runtime, "billing")

"""What every channel does, tried through the webhook."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, Request, Response

from handrail import HandrailError
from handrail.host import create_app
from handrail.host.channels import Webhook, courier
from handrail.host.channels import round as rounds
from handrail.stores.protocol import Page
from tests.host.desk import SECRET, Desk
from tests.host.serving import eventually, hosted, http_to, listening, server_process

KEY = "a secret of ample length"


class Customer:
    """Posts messages and receives replies. Each of `failures` is the status of one attempt to deliver."""

    def __init__(self):
        self.app, self.url = FastAPI(), "http://127.0.0.1/"
        self.attempts, self.replies, self.failures = [], [], []
        self.signer = self.channel()

        @self.app.post("/")
        async def receive(request: Request):
            body = await request.body()
            assert self.signer.is_signed(request.headers, body)
            self.attempts.append(reply := json.loads(body))
            if self.failures:
                return Response(status_code=self.failures.pop(0))
            self.replies.append(reply)
            return Response()

    def channel(self):
        return Webhook("triage", secret=KEY, reply_url=self.url)

    async def say(self, http, message_id, text, user="ann"):
        body = json.dumps({"user": user, "conversation": "c", "text": text}).encode()
        return (
            await http.post("/channels/webhook", content=body, headers=self.signer.sign(message_id, body))
        ).status_code

    async def hears(self, count):
        await eventually(lambda: len(self.replies) >= count)
        return [reply["text"] for reply in self.replies]


@pytest.fixture
async def customer(monkeypatch):
    monkeypatch.setattr(courier, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(rounds, "FIRST_RETRY_SECONDS", 0.01)
    customer = Customer()
    async with listening(customer.app) as customer.url:
        yield customer


@pytest.fixture
def desk(customer, tmp_path):
    @asynccontextmanager
    async def open_desk(store=":memory:"):
        async with hosted(tmp_path, store, channels=[customer.channel()]) as site:
            yield site

    return open_desk


async def settled(runtime):
    async def is_empty():
        return not await runtime.store.documents("mailbox:webhook", Page())

    await eventually(is_empty)


async def test_messages_are_answered_in_order_and_a_redelivery_starts_nothing(store, customer, desk):
    async with desk(store) as site:
        for number in (0, 1, 1, 2, 0, 3):
            assert await customer.say(site.http, f"m{number}", f"slowly {number}") == 202
        site.desk.gate.touch()
        await settled(site.runtime)
        assert await customer.say(site.http, "m2", "slowly 2") == 202
        await settled(site.runtime)
    assert await customer.hears(4) == [f"triage heard: slowly {number}" for number in range(4)]
    assert len(site.desk.model.requests) == 4
    assert {(reply["user"], reply["conversation"]) for reply in customer.replies} == {("ann", "c")}


async def test_a_failing_receiver_is_tried_again_in_order_but_not_one_that_refuses(customer, desk):
    customer.failures += [500, 429, 401, 422]
    async with desk() as site:
        await customer.say(site.http, "1", "one")
        await customer.say(site.http, "2", "two")
        assert await customer.hears(1) == ["triage heard: two"]
    assert customer.attempts[:4] == [customer.attempts[0]] * 4


async def test_a_conversation_follows_a_move_after_a_restart(durable_store, customer, desk):
    async with desk(durable_store) as site:
        await customer.say(site.http, "1", "parcel late")
        await customer.hears(1)
    async with desk(durable_store) as site:
        await customer.say(site.http, "2", "where now?")
        await customer.say(site.http, "1", "hello", user="bob")
        assert set((await customer.hears(3))[1:]) == {"shipping heard: where now?", "triage heard: hello"}


async def test_a_run_that_another_process_finishes_while_no_host_is_up_is_answered(durable_store, customer, desk):
    async with desk(durable_store) as site:
        await customer.say(site.http, "1", "refund it")
        await customer.say(site.http, "2", "any news?")
        await customer.hears(1)
    async with site.runtime as runtime:
        (wait,) = await runtime.waits()
        await runtime.approve(wait.id, by="lead")
    async with desk(durable_store) as site:
        await settled(site.runtime)
    assert [reply["type"] for reply in customer.replies] == ["waiting", "reply", "reply"]
    assert (await customer.hears(3))[1:] == ["billing heard: refund it", "billing heard: any news?"]
    assert SECRET not in json.dumps(customer.replies)


async def test_a_persons_replies_reach_the_channel_once_each(customer, desk):
    async with desk() as site:
        await customer.say(site.http, "1", "human slowly")
        await customer.say(site.http, "2", "hello?")
        site.desk.gate.touch()
        await customer.hears(1)
        (wait,) = await site.runtime.waits()
        await site.runtime.reply(wait.id, "Here.", by="lead")
        await customer.say(site.http, "3", "thanks")

        async def is_heard():
            return (await site.runtime.messages(wait.thread))[-1].content == "thanks"

        await eventually(is_heard)
        await site.runtime.release(wait.id, "faq", by="lead")
        await site.runtime.release(wait.id, "triage", by="lead")
        await settled(site.runtime)
    assert await customer.hears(3) == ["A person will answer you here.", "Here.", "triage heard: thanks"]


async def test_two_hosts_on_one_store_answer_each_message_once(durable_store, customer, desk):
    async with desk(durable_store) as one, desk(durable_store) as two:

        async def talk(user):
            for number in range(4):
                await asyncio.gather(*(customer.say(each.http, str(number), f"n{number}", user) for each in (one, two)))

        await asyncio.gather(*map(talk, "abc"))
        await settled(one.runtime)
    for user in "abc":
        heard = [reply["text"] for reply in customer.replies if reply["user"] == user]
        assert heard == [f"triage heard: n{number}" for number in range(4)]


async def test_a_host_leaves_another_tenants_replies_alone(customer, tmp_path):
    store, other = str(tmp_path / "desk.db"), Customer()
    customer.failures += [503] * 10_000
    async with hosted(tmp_path, store, channels=[customer.channel()]) as site:
        await customer.say(site.http, "1", "my private words")
        await eventually(lambda: customer.attempts)
    async with listening(other.app) as url:
        theirs = Webhook("triage", secret=KEY, reply_url=url, tenant="other")
        async with hosted(tmp_path, store, channels=[theirs]) as site:
            for count in (1, 2, 3):
                await other.say(site.http, str(count), "hi")
                await other.hears(count)
    assert await other.hears(3) == ["triage heard: hi"] * 3


async def test_a_reply_that_its_channel_breaks_on_is_given_up_like_any_other(customer, tmp_path, monkeypatch):
    class Brittle(Webhook):
        async def deliver(self, address, reply):
            if "poison" in reply.text:
                raise ValueError
            await super().deliver(address, reply)

    monkeypatch.setattr(rounds, "GIVE_UP_SECONDS", 0.02)
    async with hosted(tmp_path, channels=[Brittle("triage", secret=KEY, reply_url=customer.url)]) as site:
        await customer.say(site.http, "1", "poison")
        await customer.say(site.http, "2", "two")
        assert await customer.hears(1) == ["triage heard: two"]


async def test_each_store_write_may_fail_in_turn_and_the_message_is_still_answered_once(customer, desk, monkeypatch):
    for failing in range(1, 20):
        customer.replies.clear()
        async with desk() as site:
            swaps, swap = [], site.runtime.store.swap_document

            async def faulty(old, new, swaps=swaps, swap=swap, failing=failing):
                swaps.append(new)
                if len(swaps) == failing:
                    raise HandrailError("STORAGE_UNAVAILABLE", "down")
                return await swap(old, new)

            monkeypatch.setattr(site.runtime.store, "swap_document", faulty)
            statuses = [await customer.say(site.http, "1", "hi") for _ in range(1 + (failing == 1))]
            await settled(site.runtime)
        assert statuses == ([503, 202] if failing == 1 else [202])
        assert (len({reply["id"] for reply in customer.replies}), len(site.desk.model.requests)) == (1, 1)
        # Only a failure to record the delivery itself repeats it, under the same id.
        assert len(customer.replies) == (2 if len(swaps) >= failing and swaps[failing - 1] is None else 1)
        if len(swaps) < failing:
            break
    assert 5 < failing < 19


async def test_a_killed_server_answers_what_it_had_acknowledged(customer, tmp_path):
    store, settings = str(tmp_path / "desk.db"), {"DESK_SECRET": KEY, "DESK_REPLY_URL": customer.url}
    options = ("--channel", "tests.host.desk:webhook")
    customer.failures += [503] * 1000
    async with server_process(tmp_path, store, *options, **settings) as server, http_to(server.url) as http:
        await customer.say(http, "1", "one")
        await eventually(lambda: customer.attempts)
        assert [await customer.say(http, "2", "slowly"), await customer.say(http, "3", "three")] == [202, 202]
        server.kill()
    customer.failures.clear()
    Desk(store, tmp_path).gate.touch()
    async with server_process(tmp_path, store, *options, **settings):
        assert await customer.hears(3) == ["triage heard: one", "triage heard: slowly", "triage heard: three"]


async def test_erasing_a_user_removes_what_waits_to_be_sent_to_them(customer, desk, tmp_path):
    customer.failures += [503] * 10_000
    async with desk(str(tmp_path / "desk.db")) as site:
        await customer.say(site.http, "1", "my private words")
        await eventually(lambda: customer.attempts)
        assert await site.runtime.erase("webhook:ann") == 1
    assert not [path for path in tmp_path.glob("desk.db*") if path.is_file() and b"private words" in path.read_bytes()]


async def test_no_api_caller_can_take_a_channels_thread_first(customer, desk):
    async with desk() as site:
        await customer.say(site.http, "1", "hi")
        await settled(site.runtime)
        (thread,) = await site.runtime.threads()
        await site.runtime.delete(thread.id)
        body = {"agent": "triage", "input": "mine", "thread": thread.id}
        assert (await (await site.user()).ask("POST", "/v1/runs", body)).status_code == 404
        await customer.say(site.http, "1", "hi")
        await customer.say(site.http, "2", "crash")
        assert await customer.hears(2) == ["triage heard: hi", "Sorry, the model did not answer; try again."]


async def test_a_bad_or_old_signature_is_401_and_a_bad_message_names_its_cause(customer, desk):
    body, sign = b'{"user": "ann", "conversation": "c", "text": "hi"}', customer.signer.sign
    forged = [
        {},
        sign("1", body + b" "),
        sign("1", body) | {"webhook-id": "2"},
        sign("1", body, int(time.time()) - 400),
        sign("1", body, int(time.time()) + 400),
        sign("1", body) | {"webhook-timestamp": "9" * 5000},
        sign("1", body) | {"webhook-signature": b"v1,\xe9"},
        Webhook("triage", secret=KEY.upper(), reply_url=customer.url).sign("1", body),
    ]
    malformed = {b"[]": "object", b'{"user": "ann"}': "conversation", body.replace(b"hi", b"\xe9"): "UTF-8"}
    async with desk() as site:
        for headers in forged:
            assert (await site.http.post("/channels/webhook", content=body, headers=headers)).status_code == 401
        for content, cause in malformed.items():
            refused = await site.http.post("/channels/webhook", content=content, headers=sign("1", content))
            assert (refused.status_code, cause in refused.text) == (422, True)
        assert [await customer.say(site.http, "1", text) for text in (" ", "a" * 40_001)] == [422, 413]
        assert await site.runtime.threads() == []


async def test_a_conversation_with_too_much_outstanding_is_429(customer, desk, monkeypatch):
    monkeypatch.setattr(courier, "MAX_BACKLOG", 3)
    async with desk() as site:
        assert 429 in [await customer.say(site.http, str(number), "slowly") for number in range(4)]


def test_a_channel_that_is_set_up_wrongly_is_refused(tmp_path):
    runtime, good = Desk(":memory:", tmp_path).runtime, {"secret": KEY, "reply_url": "https://example.com/"}
    for build, cause in (
        (lambda: [Webhook("billing", **good)], "not an entry agent"),
        (lambda: [Webhook("triage", **good), Webhook("faq", **good)], "two channels"),
        (lambda: [Webhook("triage", **good | {"secret": "short"})], "at least 16 bytes"),
        (lambda: [Webhook("triage", **good | {"reply_url": "example.com"})], "https://"),
    ):
        with pytest.raises(HandrailError, match=cause):
            create_app(runtime, channels=build())

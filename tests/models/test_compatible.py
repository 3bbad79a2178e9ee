"""What is particular to OpenAICompatible, and what both adapters share."""

import asyncio
import json
import socket
from email.utils import formatdate
from time import time

import pytest

from handrail.errors import HandrailError
from handrail.messages import Media, Message
from handrail.models import ModelError, OpenAICompatible, Prices
from tests.models.asking import HELLO, ask, both_ways, exchange, request
from tests.models.servers import KEY, Raw, StrictServer
from tests.models.wire import Answer, sse


def chunks(*deltas):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    return Raw(200, b"".join(sse({"choices": [choice]}) for choice in choices), {"Content-Type": "text/event-stream"})


async def test_nothing_meant_for_openai_is_sent_to_another_server(local, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: ambient\nauthorization: Bearer ambient")
    local.model = OpenAICompatible("local", base_url=local.url)
    await ask(local)
    assert "ambient" not in str(local.requests[0].headers)


async def test_a_key_and_an_address_pasted_with_a_line_end_work(local):
    local.model = OpenAICompatible("local", base_url=f" {local.url}/v1/\n", api_key=f"{KEY}\r\n")
    await ask(local)
    assert local.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in repr(local.model)


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:11434"},
        {"base_url": None},
        {"api_key": "two\nlines"},
        {"timeout": 0},
        {"retries": -1},
        {"retries": None},
        {"context_window": True},
        {"context_window": "8k"},
        {"prices": (1, 2)},
    ],
    ids=str,
)
def test_a_wrong_option_is_named_at_once(options):
    with pytest.raises(HandrailError, match=f'INVALID_CONFIG: model "local": {next(iter(options))}='):
        OpenAICompatible("local", **{"base_url": "http://127.0.0.1/v1"} | options)


async def test_an_unreachable_server_is_named_without_its_password(waits):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        model = OpenAICompatible("local", base_url=f"http://me:secret@{address}/v1")
        with pytest.raises(ModelError, match=f'"local" could not be reached at {address};') as failed:
            await model.respond(request(), None)
    await model.aclose()
    assert not failed.value.billed
    assert 0.25 <= waits[0] <= 0.5 <= waits[1] <= 1


async def test_retry_after_is_honoured_in_each_of_its_forms(local, waits):
    forms = [{"Retry-After": "7"}, {"Retry-After-Ms": "1500"}, {"Retry-After": formatdate(time() - 9, usegmt=True)}]
    local.script(*(Raw(429, headers=headers) for headers in forms), Raw(429, headers={"Retry-After": "soon"}))
    await ask(local, settings={"max_retries": 4})
    assert waits[:3] == [7, 1.5, 0]
    assert 2 <= waits[3] <= 4


async def test_a_retry_after_that_is_no_real_date_is_ignored(local, waits):
    local.script(Raw(503, headers={"Retry-After": "Fri, 31 Dec 99999 23:59:59 GMT"}))
    assert (await ask(local)).text == "OK."


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(400, "exceed_context_size_error", "context_window"), (429, "insufficient_quota", "billing"), (404, "", "/v1")],
)
async def test_a_failure_that_waiting_cannot_cure_says_what_to_do(local, status, code, advice):
    local.script(Raw(status, {"error": {"type": code}}))
    with pytest.raises(ModelError, match=advice):
        await ask(local)
    assert len(local.requests) == 1


async def test_settings_and_extras_are_sent_under_the_servers_names(local):
    extras = {"extra_body": {"min_p": 0.1}, "extra_headers": {"X-Team": "desk"}, "top_k": 20, "timeout": 9}
    await ask(local, settings={"temperature": 0, "reasoning": False, "stop_sequences": ["END"], **extras})
    body = local.requests[0].body
    assert {key: body[key] for key in body.keys() - {"model", "messages", "tools", "stream"}} == {
        "temperature": 0,
        "reasoning_effort": "none",
        "stop": ["END"],
        "min_p": 0.1,
        "top_k": 20,
        "max_tokens": 8192,
    }
    assert local.requests[0].headers["x-team"] == "desk"


@pytest.mark.parametrize(
    "settings",
    [{"max_tokens": "many"}, {"timeout": "9"}, {"max_retries": -1}, {"extra_body": 3}, {"seed": {1j}}],
    ids=str,
)
async def test_a_wrong_setting_is_invalid_config(local, settings):
    with pytest.raises(HandrailError, match='INVALID_CONFIG: model "local"'):
        await ask(local, settings=settings)


async def test_a_requests_bytes_begin_with_those_of_the_one_before(local):
    await ask(local)
    await ask(local, HELLO, *exchange(1))
    first, second = (seen.raw for seen in local.requests)
    assert second.startswith(first.removesuffix("]}"))


@pytest.mark.parametrize(
    ("written", "shown"),
    [("\n<think>Private.</think>\n\nHello <think>.", "Hello <think>."), ("<th", "<th"), ("<think>Private", "")],
)
async def test_reasoning_left_in_the_text_is_never_shown(local, written, shown):
    local.script(Answer(written), chunks(*({"content": letter} for letter in written)))
    assert (await ask(local)).text == shown
    assert (await ask(local, streamed=True)).text == shown


async def test_calls_are_told_apart_without_an_index_and_with_arguments_as_an_object(local):
    calls = [{"id": name, "function": {"name": "lookup", "arguments": {"order": name}}} for name in "ab"]
    local.script(chunks(*({"tool_calls": [call]} for call in calls)))
    response = await ask(local, streamed=True)
    assert [json.loads(call.arguments) for call in response.calls] == [{"order": "a"}, {"order": "b"}]


@both_ways
async def test_malformed_calls_and_lone_surrogates_reach_the_engine_as_storable_text(local, streamed):
    local.script(Answer("Odd \ud800 text", [("invented", '{"order": '), ("lookup", "")]))
    response = await ask(local, streamed=streamed)
    assert response.text == "Odd \ufffd text"
    assert [(call.name, call.arguments) for call in response.calls] == [("invented", '{"order":'), ("lookup", "{}")]


async def test_a_call_to_a_tool_seen_only_in_history_comes_back_under_its_own_name(local):
    local.script(lambda seen: Answer(calls=[(seen.messages[1]["tool_calls"][0]["function"]["name"], {})]))
    assert (await ask(local, HELLO, *exchange(1, name="handoff.billing"))).calls[0].name == "handoff.billing"


async def test_cost_is_whole_micro_dollars_rounded_up_with_cached_tokens_cheaper(local):
    local.model = OpenAICompatible("local", base_url=local.url, prices=Prices(0.1, 0.304, cached_input=0.01))
    assert [(await ask(local)).cost_micros for _ in range(2)] == [131, 77]


async def test_an_unknown_cost_is_none_and_only_a_free_model_costs_nothing(local):
    local.script(chunks({"content": "No usage follows."}))
    assert (await ask(local, streamed=True)).cost_micros is None
    for prices, cost in [(None, None), (Prices(0, 0), 0)]:
        await local.model.aclose()
        local.model = OpenAICompatible("local", base_url=local.url, prices=prices)
        assert (await ask(local)).cost_micros is local.model.worst_cost(request()) is cost
        assert "max_tokens" not in local.requests[-1].body


def test_the_worst_cost_follows_the_requests_size_and_max_tokens():
    model = OpenAICompatible("local", base_url="http://127.0.0.1", prices=Prices(1, 10), context_window=128_000)
    short = {"settings": {"max_tokens": 100}, "size": 2000}
    assert model.worst_cost(request(**short)) == 2000 + 1024 + 1000
    assert model.worst_cost(request(size=2000)) == 2000 + 1024 + 81_920
    document = Message("user", media=(Media("application/pdf", data=b"%PDF"),))
    assert model.worst_cost(request(document, **short)) == 128_000 + 1000
    photograph = Message("user", media=(Media("image/png", data=bytes(1_000_000)),))
    assert model.worst_cost(request(photograph, **short | {"size": 1_002_000})) == 2000 + 1024 + 50_000 + 1000


def test_a_listed_providers_address_gives_the_price_and_the_window():
    listed = OpenAICompatible("gpt-4o", base_url="https://api.openai.com/v1")
    assert (listed.context_window, listed.worst_cost(request()) > 0) == (128_000, True)
    unlisted = OpenAICompatible("gpt-4o", base_url="https://models.invalid/v1")
    assert (unlisted.context_window, unlisted.worst_cost(request())) == (None, None)


async def test_closing_a_model_lets_a_call_in_flight_finish(local):
    loop = asyncio.get_running_loop()

    def close_first(_):
        asyncio.run_coroutine_threadsafe(local.model.aclose(), loop).result()
        return Answer("Finished.")

    local.script(close_first)
    assert (await ask(local)).text == "Finished."
    assert len(local.requests) == 1


def test_a_model_serves_one_event_loop_after_another():
    async def use(server):
        responses = await asyncio.gather(ask(server), ask(server))
        await server.model.aclose()
        return [response.text for response in responses]

    with StrictServer() as server:
        server.model = OpenAICompatible("local", base_url=server.url)
        assert asyncio.run(use(server)) == asyncio.run(use(server)) == ["OK.", "OK."]

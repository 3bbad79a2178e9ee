"""Every provider's real client, against a server that refuses what that provider would."""

import json
import re
from base64 import b64encode

import pytest
from pydantic import BaseModel, TypeAdapter

from handrail import HandrailError
from handrail.messages import TURN_SPAN, Media, Message
from handrail.models import ModelError, ToolSpec
from tests.models.asking import HELLO, LOOKUP, Screen, ask, both_ways, exchange, request
from tests.models.servers import KEY, Cut, Raw, Silence
from tests.models.wire import Answer

PICTURE = Media("image/png", data=b"\x89PNG not much of one")
NOW = {"Retry-After": "0"}

AWKWARD_HISTORIES = {
    "malformed arguments": [HELLO, *exchange(1, arguments='{"order": '), *exchange(2, arguments="[1]")],
    "blank text and results": [Message("user", " "), *exchange(1, result="", text="\n"), *exchange(2, result=" ")],
    "a failed call": [HELLO, *exchange(1, result="No such order.", error=True)],
    "invented names": [HELLO, *exchange(1, name=""), *exchange(2, name="9 живых." * 30)],
    "the user twice": [HELLO, Message("assistant", ""), HELLO],
    "the assistant twice": [HELLO, Message("assistant", "One."), *exchange(1)],
    "the user after a result": [HELLO, *exchange(1), Message("user", '{"order": "7"}', kind="input")],
    "the assistant first": [*exchange(1), HELLO],
    "the assistant last": [HELLO, Message("assistant", "Hello!")],
}


class Order(BaseModel):
    number: int
    parts: list[Order] = []


class Refund(BaseModel):
    cents: int


@both_ways
async def test_text_and_calls_arrive_with_their_usage(server, streamed):
    server.script(Answer("Looking, naïvely.", [("lookup", {"order": "7"}), ("lookup", {"order": "8"})]))
    response = await ask(server, streamed=streamed)
    assert response.text == "Looking, naïvely."
    assert [(call.name, json.loads(call.arguments)) for call in response.calls] == [
        ("lookup", {"order": "7"}),
        ("lookup", {"order": "8"}),
    ]
    assert (response.input_tokens, response.output_tokens, response.continuation) == (1000, 100, None)
    assert 0 < response.cost_micros <= server.model.worst_cost(request(size=1000))
    assert "Be brief." in server.requests[0].raw
    assert not server.requests[0].forced


async def test_awkward_histories_are_legal_with_and_without_tools(server):
    for name, history in AWKWARD_HISTORIES.items():
        assert (await ask(server, *history)).text == "OK.", name
        assert (await ask(server, *history, tools=(), instructions=" ")).text == "OK.", name


async def test_each_request_extends_the_last_and_is_read_from_the_cache(server):
    steps = [[HELLO], exchange(1), [HELLO], [HELLO], [Message("assistant", "One.")], exchange(2, media=(PICTURE,))]
    history, responses = [], []
    for step in [*steps, exchange(3, name="never.offered")]:
        history += step
        responses.append(await ask(server, *history))
    assert [response.cached_tokens for response in responses] == [0] + [600] * 6
    assert responses[1].cost_micros <= responses[0].cost_micros


async def test_names_that_no_provider_allows_come_back_as_they_were(server):
    names = ["handoff.billing", "handoff_billing", "handoff-billing", "a" * 128, "a" * 127, "give_final_answer"]
    server.script(lambda seen: Answer(calls=[(name, {}) for name in seen.tools]))
    response = await ask(server, tools=[ToolSpec(name, "", LOOKUP.parameters) for name in names])
    assert [call.name for call in response.calls] == names


async def test_files_are_sent_read_out_or_described(server):
    files = (
        PICTURE,
        Media("application/pdf", data=b"%PDF-1.4", name="bill.pdf"),
        Media("text/csv", data=b"\xef\xbb\xbforder,cents"),
        Media("application/zip", data=b"PK", name="logs.zip"),
    )
    await ask(server, Message("user", media=files), *exchange(1, media=(PICTURE,)))
    sent = server.requests[0].raw
    assert sent.count(b64encode(PICTURE.data).decode()) == 2
    assert b64encode(b"%PDF-1.4").decode() in sent
    assert "\\norder,cents" in sent
    assert "logs.zip (application/zip) was left out" in sent


async def test_a_dead_link_or_unreadable_file_fails_its_own_turn_and_no_later_one(server):
    link, broken = Media("image/png", url=f"{server.url}/expired.png", name="bill"), Media("image/png", data=b"rotten")
    server.script(*[lambda seen: Raw(400) if re.search("expired|cm90dGVu", seen.raw) else Answer("OK.")] * 9)
    later = [Message("assistant", "Seen."), Message("user", "And now?", at=TURN_SPAN)]
    for bad, pictures in ((link, 1), (broken, 0)):
        sent = Message("user", "Look.", media=(bad, PICTURE))
        with pytest.raises(ModelError) as failed:
            await ask(server, sent)
        assert not failed.value.billed
        response = await ask(server, sent, *later)
        assert (response.text, response.cost_micros > 0) == ("OK.", True)
        assert "(image/png) was left out" in server.requests[-1].raw
        assert server.requests[-1].raw.count(b64encode(PICTURE.data).decode()) == pictures


async def test_a_passing_outage_costs_a_history_none_of_its_files(server):
    server.script(Raw(500, headers=NOW))
    await ask(server, Message("user", media=(PICTURE,)), Message("user", "And now?", at=TURN_SPAN))
    assert b64encode(PICTURE.data).decode() in server.requests[1].raw


@both_ways
async def test_a_typed_answer_of_any_shape_works_beside_tools(server, streamed):
    for kind, value, arguments in [
        (Refund, Refund(cents=5), {"cents": 5}),
        (list[Refund] | None, [Refund(cents=5)], {"value": [{"cents": 5}]}),
        (Order, Order(number=1, parts=[Order(number=2)]), {"value": {"number": 1, "parts": [{"number": 2}]}}),
    ]:
        server.script(Answer("Here it is.", [("give_final_answer", arguments)]))
        response = await ask(server, output=TypeAdapter(kind).json_schema(), streamed=streamed)
        assert (TypeAdapter(kind).validate_json(response.text), response.calls) == (value, ())
        assert server.requests[-1].tools == ["lookup", "give_final_answer"]
        assert server.requests[-1].forced


async def test_a_typed_answer_given_before_a_tool_has_run_is_void(server):
    server.script(Answer(calls=[("give_final_answer", {"cents": 5}), ("lookup", {})], thinking="Both."))
    response = await ask(server, output=Refund.model_json_schema())
    assert (response.text, [call.name for call in response.calls], response.continuation) == ("", ["lookup"], None)


async def test_a_router_must_call_a_tool_unless_its_provider_cannot_demand_it(server):
    await ask(server, require_tool=True, output=Refund.model_json_schema())
    assert (server.requests[0].forced, server.requests[0].tools) == (True, ["lookup"])
    assert (await ask(server, require_tool=True, settings={"reasoning": "low"})).text == "OK."


async def test_settings_reach_the_provider(server, kind):
    await ask(server, settings={"max_tokens": 4321, "context_window": 98765})
    assert "4321" in server.requests[0].raw
    assert "98765" not in server.requests[0].raw
    if kind != "mistral":  # Its model here does not reason.
        await ask(server, settings={"reasoning": "low"})
        assert '"low"' in server.requests[1].raw.lower()


async def test_an_agents_own_window_bounds_the_default_reply(server):
    await ask(server, settings={"context_window": 4936})
    assert "1234" in server.requests[0].raw


@pytest.mark.parametrize("kind", ["compatible", "anthropic"])
async def test_a_header_loses_its_line_end_and_one_that_cannot_be_sent_is_named(server):
    await ask(server, settings={"extra_headers": {"X-Key": "hunter2\n"}, "max_retries": 0})
    assert server.requests[0].headers["x-key"] == "hunter2"
    with pytest.raises(HandrailError, match=r"INVALID_CONFIG.*the header X-Key must be one line"):
        await ask(server, settings={"extra_headers": {"X-Key": "hunter\n2"}})


@both_ways
async def test_reasoning_is_replayed_only_while_all_before_it_is_unchanged(server, streamed):
    history, continuations = [HELLO], {}
    for at in (1, 2):
        server.script(Answer("Looking.", [("lookup", {"order": "7"})], thinking=f"Private thought {at}."))
        response = await ask(server, *history, continuations=continuations, streamed=streamed)
        assert response.text == "Looking."
        history += exchange(at, arguments=response.calls[0].arguments, text=response.text)
        continuations[at] = response.continuation
    await ask(server, *history, continuations=continuations)
    assert server.requests[-1].raw.count("Private thought") == 2
    assert server.requests[-1].extends(server.requests[-2])

    await ask(server, *history, continuations=continuations, instructions="Be thorough.")
    await ask(server, *history, continuations=continuations, tools=[ToolSpec("lookup", "New.", LOOKUP.parameters)])
    await ask(server, Message("user", "[redacted]"), *history[1:], continuations=continuations)
    await ask(server, *history, continuations={2: continuations[2]})
    assert not any("Private thought" in seen.raw for seen in server.requests[-4:])


@both_ways
async def test_an_empty_reply_is_returned_empty(server, streamed):
    server.script(Answer())
    response = await ask(server, streamed=streamed)
    assert (response.text, response.calls, len(server.requests)) == ("", (), 1)


@both_ways
async def test_a_truncated_or_refused_reply_fails_as_billed(server, kind, streamed):
    endings = [("length", "max_tokens")] + [("refusal", "refused")] * (kind != "mistral")  # It has no such ending.
    for finish, cause in endings:
        server.script(Answer("The first half of", finish=finish))
        with pytest.raises(ModelError, match=cause) as failed:
            await ask(server, streamed=streamed)
        assert failed.value.billed
    assert len(server.requests) == len(endings)


@both_ways
async def test_a_busy_provider_is_tried_three_times(server, streamed):
    server.script(Raw(429, headers=NOW), Raw(503, headers=NOW), Answer("At last."), *[Raw(500, headers=NOW)] * 3)
    response = await ask(server, streamed=streamed)
    assert (response.text, response.cost_micros > 0) == ("At last.", True)
    with pytest.raises(ModelError, match=r"unavailable \(HTTP 500\) \(tried 3 times\)") as failed:
        await ask(server, streamed=streamed)
    assert (failed.value.billed, len(server.requests)) == (False, 6)


async def test_a_provider_that_asks_for_a_long_wait_is_not_tried_again(server):
    server.script(Raw(429, headers={"Retry-After": "3600"}))
    with pytest.raises(ModelError, match="tried again in 3600 seconds"):
        await ask(server)
    assert len(server.requests) == 1


@pytest.mark.parametrize("cleanly", [False, True], ids=["dropped", "ended"])
async def test_a_stream_that_breaks_off_is_taken_back_and_asked_again(server, cleanly, waits):
    server.script(Cut(Answer("Half an answer"), cleanly), Answer("A whole answer."))
    screen = Screen()
    response = await server.model.respond(request(), screen)
    assert (response.text, "".join(screen.pieces), screen.discards) == ("A whole answer.", "A whole answer.", 1)
    assert response.cost_micros is None, "what the broken attempt cost is unknown"


async def test_a_silent_provider_times_out(server):
    await ask(server)
    server.script(Silence())
    with pytest.raises(ModelError, match=r"did not answer within 0\.1 seconds") as failed:
        await ask(server, settings={"timeout": 0.1, "max_retries": 0})
    assert failed.value.billed


@pytest.mark.parametrize(("status", "cause"), [(401, "check the API key"), (400, "rejected the request")])
async def test_a_key_that_the_provider_quotes_reaches_no_error_or_log(server, status, cause, caplog):
    server.script(Raw(status, {"error": {"message": f"Bad {KEY}"}, "message": f"Bad {KEY}"}))
    with pytest.raises(ModelError, match=cause) as failed:
        await ask(server)
    assert KEY not in repr(failed.value) + caplog.text
    assert failed.value.__cause__ is failed.value.__context__ is None
    assert ("Bad " in caplog.text) == (status == 400)
    assert (failed.value.billed, len(server.requests)) == (False, 1)


@both_ways
async def test_a_web_page_in_place_of_a_reply_is_a_plain_failure(server, streamed):
    server.script(Raw(200, b"<html>Sign in</html>", {"Content-Type": "text/html"}))
    with pytest.raises(ModelError):
        await ask(server, streamed=streamed, settings={"max_retries": 0})


async def test_a_provider_that_is_down_is_named_and_has_billed_nothing(server):
    server.__exit__()
    with pytest.raises(ModelError, match=f"could not be reached at 127.0.0.1:{server.server_port}") as failed:
        await ask(server, settings={"max_retries": 0})
    assert not failed.value.billed


async def test_a_closed_model_can_be_used_again(server):
    await ask(server)
    await server.model.aclose()
    assert (await ask(server)).text == "OK."

import pytest

from handrail import Agent, Ceiling, Contract, Handoff, HandrailError, Runtime, tool
from handrail.history import redact
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say


@tool(effect="read")
def lookup(email: str) -> str:
    return "found"


@tool(effect="write")
def refund(order: str) -> str:
    return "refunded"


def chat_call(call_id, arguments='{"email": "a@example.com"}'):
    return {"id": call_id, "type": "function", "function": {"name": "lookup", "arguments": arguments}}


def file(data):
    return {"role": "user", "content": [{"type": "input_file", "file_data": data}]}


CHAT = [
    {"role": "system", "content": "Old instructions."},
    {"role": "user", "content": "My PIN is 4821."},
    {"role": "assistant", "content": None, "tool_calls": [chat_call("x")]},
    {"role": "tool", "tool_call_id": "x", "content": "first"},
    {"role": "assistant", "content": "Again.", "tool_calls": [chat_call("x")]},
    {"role": "tool", "tool_call_id": "x", "content": ""},
    {"role": "assistant", "content": "Found you."},
]
RESPONSES = [
    {"role": "developer", "content": "Old instructions."},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "My PIN is 4821."}]},
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "call_id": "x", "name": "lookup", "arguments": '{"email": "a@example.com"}'},
    {"type": "function_call_output", "call_id": "x", "output": "first"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Again."}]},
    {"type": "function_call", "call_id": "x", "name": "lookup", "arguments": '{"email": "a@example.com"}'},
    {"type": "function_call_output", "call_id": "x", "output": ""},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Found you."}]},
]


def desk(store=":memory:", model=None, ceiling=None, **edge):
    model = model or FunctionModel(lambda request: say("Hello."))
    billing = Agent("billing", model=model, tools=[lookup, refund])
    triage = Agent("triage", model=model, tools=[lookup], handoffs=[Handoff(billing, **edge)])
    return Runtime([triage], store=store, ceiling=ceiling), model


@pytest.mark.parametrize("items", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_an_imported_conversation_goes_on_with_its_holder(store, items):
    runtime, model = desk(store)
    async with runtime:
        thread = await runtime.import_thread(items, holder="triage", principal="ada")
        assert model.requests == []
        assert (await runtime.send(thread, "Thanks.", principal="ada")).agent == "triage"
    seen = model.requests[0].messages
    assert [message.content for message in seen] == [
        "My PIN is 4821.",
        "",
        "first",
        "Again.",
        "",
        "Found you.",
        "Thanks.",
    ]
    assert [seen[2].call_id, seen[4].call_id] == [seen[1].calls[0].id, seen[3].calls[0].id]
    assert seen[2].call_id != seen[4].call_id


async def test_the_edges_of_the_path_narrow_and_filter():
    grants = ["model:scripted", "tool:lookup", "effect:read"]
    runtime, model = desk(grants=grants, history=[lambda ctx, exchanges: exchanges[:2], redact("4821")])
    async with runtime:
        thread = await runtime.import_thread(CHAT, holder=["triage", "billing"], principal="ada")
        await runtime.send(thread, "It is 4821.", principal="ada")
    (request,) = model.requests
    assert (request.agent, [spec.name for spec in request.tools]) == ("billing", ["lookup"])
    assert [message.content for message in request.messages] == [
        "My PIN is [redacted].",
        "",
        "first",
        "It is [redacted].",
    ]


async def test_an_imported_result_is_no_evidence():
    packet = {"next_objective": "Refund.", "confirmed_state": "ready", "evidence": ["lookup"], "acceptance": ["done"]}
    model = ScriptedModel([handoff_to("billing", allowed_tools=["refund"], **packet)])
    runtime, _ = desk(model=model, contract=Contract(require=["lookup"]), on_reject="stop")
    async with runtime:
        thread = await runtime.import_thread(CHAT, holder="triage", principal="ada")
        result = await runtime.send(thread, "Refund me.", principal="ada")
    assert (result.error.code, result.error.reason) == ("HANDOFF_REJECTED", "invalid")


async def test_a_message_is_credited_to_the_agent_that_it_names_if_there_is_one():
    items = [CHAT[1], *({"role": "assistant", "content": "Hi.", "name": name} for name in ("billing", "old", None))]
    async with desk()[0] as runtime:
        messages = await runtime.messages(await runtime.import_thread(items, holder="triage", principal="ada"))
    assert [message.agent for message in messages] == [None, "billing", "triage", "triage"]


async def test_a_call_without_a_result_is_given_one():
    runtime, _ = desk()
    async with runtime:
        messages = await runtime.messages(await runtime.import_thread(CHAT[:3], holder="triage", principal="ada"))
    assert [(message.role, message.error) for message in messages] == [
        ("user", False),
        ("assistant", False),
        ("tool", True),
    ]


@pytest.mark.parametrize(
    ("items", "holder", "code", "said"),
    [
        (CHAT, "billing", "PERMISSION_DENIED", "entry agent"),
        (CHAT, ["triage", "sales"], "PERMISSION_DENIED", "triage -> sales: triage has no edge"),
        ([CHAT[1], CHAT[3]], "triage", "INVALID_INPUT", r"messages\[1\]: this result answers no call"),
        ([{"role": "wizard", "content": "x"}], "triage", "INVALID_INPUT", "wizard"),
        ([{"content": "x"}], "triage", "INVALID_INPUT", '"role" is missing'),
        ([RESPONSES[3] | {"name": " "}], "triage", "INVALID_INPUT", '"name" of a call is blank'),
        ([RESPONSES[3] | {"name": 7}], "triage", "INVALID_INPUT", '"name" must be text, not int'),
        ([CHAT[2] | {"tool_calls": {"id": "x"}}], "triage", "INVALID_INPUT", '"tool_calls" must be a list, not dict'),
        ([file("data:text/plain,abcd")], "triage", "INVALID_INPUT", "data:TYPE;base64"),
        ([file("JVBERi0x")], "triage", "INVALID_INPUT", "data:TYPE;base64"),
        ([file("data:text/plain;base64,é")], "triage", "INVALID_INPUT", "not base64"),
        ([file("data:text/plain;base64,") | {"role": "assistant"}], "triage", "INVALID_INPUT", "cannot hold an image"),
        (CHAT[:1], "triage", "INVALID_INPUT", "no user or assistant message"),
        ("text", "triage", "INVALID_INPUT", "must be a list"),
        ([CHAT[1]] * 100_001, "triage", "LIMIT_EXCEEDED", "100,000"),
    ],
)
async def test_a_bad_import_names_its_cause_and_stores_nothing(items, holder, code, said):
    runtime, _ = desk()
    async with runtime:
        with pytest.raises(HandrailError, match=f"{code}.*{said}"):
            await runtime.import_thread(items, holder=holder, principal="ada")
        assert await runtime.threads() == []


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"contract": Contract()}, "PERMISSION_DENIED.*needs a packet; import to triage"),
        ({"approval": True}, "PERMISSION_DENIED.*needs an approval"),
        ({"ceiling": Ceiling(ask=["agent:billing"])}, "PERMISSION_DENIED.*needs an approval"),
        ({"when": lambda ctx, given: False}, "PERMISSION_DENIED.*needs its `when`"),
        ({"ceiling": Ceiling(deny=["agent:billing"])}, 'PERMISSION_DENIED.*not granted "agent:billing"'),
        ({"history": lambda ctx, exchanges: None}, "HANDOFF_REJECTED.*triage -> billing: a history filter"),
    ],
)
async def test_an_imports_path_is_no_way_round_the_gate(terms, said):
    async with desk(**terms)[0] as runtime:
        with pytest.raises(HandrailError, match=said):
            await runtime.import_thread(CHAT, holder=["triage", "billing"], principal="ada")
        assert await runtime.threads() == []


async def test_an_import_never_overwrites_a_thread(store):
    runtime, _ = desk(store)
    async with runtime:
        await runtime.run("triage", "Mine.", thread="t", principal="bob")
        with pytest.raises(HandrailError, match="CONFLICT"):
            await runtime.import_thread(CHAT, holder="triage", principal="ada", thread="t")
        assert [message.content for message in await runtime.messages("t")] == ["Mine.", "Hello."]


async def test_an_import_is_treated_like_a_conversation_that_was_held_here():
    model = FunctionModel(lambda request: say("Hello."))
    billing, sales = Agent("billing", model=model), Agent("sales", model=model)
    triage = Agent("triage", model=model, handoffs=[Handoff(billing, history="none")])
    items = [*CHAT, file("data:text/plain;base64,aGk="), {"role": "assistant", "content": "Got it."}]
    async with Runtime([triage, sales], store=":memory:") as runtime:
        thread = await runtime.import_thread(items, holder=["triage", "billing"], principal="ada")
        [latest] = await runtime.messages(thread, as_seen_by=billing)
        await runtime.run(sales, "And you?", thread=thread, principal="ada")
    assert (latest.media, latest.content) == ((), "[Left out at the handoff: text/plain]")
    public = ["My PIN is 4821.", "Found you.", latest.content, "Got it.", "And you?"]
    assert [message.content for message in model.requests[0].messages] == public


async def test_calls_made_after_an_import_have_ids_of_their_own():
    runtime, model = desk(model=ScriptedModel([call(lookup, email="b"), say("Hello.")]))
    async with runtime:
        await runtime.send(await runtime.import_thread(CHAT, holder="triage", principal="ada"), "Hi.", principal="ada")
    assert len({message.call_id for message in model.requests[-1].messages if message.role == "tool"}) == 3


async def test_an_imports_holder_sees_each_message_once_after_a_round_trip():
    model = ScriptedModel([handoff_to("triage"), say("Hello.")])
    triage = Agent("triage", model=model, handoffs=[Agent("billing", model=model, handoffs=["triage"])])
    async with Runtime([triage], store=":memory:") as runtime:
        thread = await runtime.import_thread(CHAT, holder=["triage", "billing"], principal="ada")
        await runtime.send(thread, "Hi.", principal="ada")
    said = [message.content for message in model.requests[-1].messages]
    assert [said.count(text) for text in ("My PIN is 4821.", "Found you.", "Hi.")] == [1, 1, 1]

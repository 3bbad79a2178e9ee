"""A `Person` as a handoff target."""

import pytest

from handrail import Agent, Blocked, Ceiling, Handoff, HandrailError, Limits, Media, Person, Principal, Runtime
from handrail.testing import FunctionModel, handoff_to, say


def desk(store=":memory:", release=None, guards=(), **options):
    """Triage hands to billing, and billing to staff when the user's latest message asks for a human."""

    def step(request):
        said = [message.content for message in request.messages if message.role == "user" and message.kind == "said"]
        if request.agent == "triage":
            return handoff_to("billing")
        return handoff_to("staff") if said[-1] == "human" else say(f"{request.agent}: {said[-1]}")

    model = FunctionModel(step)
    legal = Handoff(Agent("legal", model=model), **(release or {}))
    staff = Person("staff", description="People.", handoffs=[legal])
    billing = Agent("billing", model=model, handoffs=[staff], input_guards=guards)
    entries = [Agent("triage", model=model, handoffs=[billing]), Agent("faq", model=model, handoffs=[staff])]
    return Runtime(entries, store=store, **options), model


async def handed_over(runtime, **options):
    result = await runtime.run("triage", "human", thread="t", principal="ann", **options)
    assert (result.status, result.agent, [wait.kind for wait in result.waiting]) == ("waiting", "staff", ["person"])
    return result.waiting[0]


async def test_handing_to_a_person_is_a_stored_wait_with_no_model_calls_and_an_explicit_release(durable_store):
    runtime, _ = desk(durable_store)
    async with runtime:
        wait = await handed_over(runtime)
    runtime, model = desk(durable_store)
    async with runtime:
        assert (await runtime.recover(), await runtime.waits()) == ([], [wait])
        for _ in range(2):
            heard = await runtime.send("t", "anyone?", principal="ann", key="m1")
        assert (heard.run, heard.status) == (wait.run, "waiting")
        assert (await runtime.reply(wait.id, "Here.", by="lead")).waiting == [wait]
        assert (await runtime.run("triage", "thanks", thread="t", principal="ann")).agent == "staff"
        assert model.requests == []

        done = await runtime.release(wait.id, "billing", by="lead")
        assert (done.run, done.output) == (wait.run, "billing: thanks")
        assert done.path == ["triage", "billing", "staff", "billing"]
        seen = [message.content for message in model.requests[0].messages]
        assert [text for text in seen if text in ("anyone?", "Here.", "thanks")] == ["anyone?", "Here.", "thanks"]
        assert (await runtime.release(wait.id, "billing", by="lead")).output == done.output
        assert (await runtime.waits(), len(model.requests)) == ([], 1)
        assert (await runtime.send("t", "bye", principal="ann")).output == "billing: bye"


@pytest.mark.parametrize("target", ["legal", "faq", "nobody"])
async def test_a_release_that_the_gate_refuses_leaves_the_person_holding_the_thread(target):
    runtime, model = desk(release={"when": lambda ctx, input: False})
    async with runtime:
        wait = await handed_over(runtime)
        for _ in range(4):
            refused = await runtime.release(wait.id, target, by="lead")
            assert (refused.status, refused.agent, refused.waiting) == ("waiting", "staff", [wait])
        assert len(model.requests) == 2
        assert (await runtime.audit("t"))[-1].verdict == "rejected"


async def test_a_release_is_bound_by_the_threads_ceiling():
    runtime, _ = desk()
    async with runtime:
        wait = await handed_over(runtime, ceiling=Ceiling(deny=["agent:legal"]))
        assert (await runtime.release(wait.id, "legal", by="lead")).agent == "staff"


async def test_a_release_along_an_edge_applies_its_filter():
    runtime, model = desk(release={"history": "none"})
    async with runtime:
        wait = await handed_over(runtime)
        await runtime.reply(wait.id, "Between us.", by="lead")
        await runtime.send("t", "go on", principal="ann")
        assert (await runtime.release(wait.id, "legal", by="lead")).output == "legal: go on"
    assert "Between us." not in repr(model.requests[-1].messages)


async def test_what_was_said_to_a_person_passes_the_next_agents_input_guards():
    def guard(ctx, text):
        if "forbidden" in text:
            raise Blocked("no")

    runtime, model = desk(guards=[guard])
    async with runtime:
        wait = await handed_over(runtime)
        await runtime.send("t", "forbidden", principal="ann")
        await runtime.send("t", "harmless", principal="ann")
        await runtime.release(wait.id, "billing", by="lead")
    assert "forbidden" not in repr([request.messages for request in model.requests])


async def test_only_staff_of_the_tenant_reply_and_only_while_the_wait_is_open():
    runtime, _ = desk(limits=Limits(approval_seconds=1e-6))
    async with runtime:
        wait = await handed_over(runtime)
        assert await runtime.recover() == []
        for attempt, code in (
            (lambda: runtime.reply(wait.id, "hi", by="ann"), "PERMISSION_DENIED"),
            (lambda: runtime.release(wait.id, "billing", by="ann"), "PERMISSION_DENIED"),
            (lambda: runtime.reply(wait.id, "hi", by=Principal("lead", "other")), "NOT_FOUND"),
            (lambda: runtime.reply(wait.id, " ", by="lead"), "INVALID_INPUT"),
            (lambda: runtime.approve(wait.id, by="lead"), "INVALID_INPUT"),
            (lambda: runtime.send("t", "hi", principal="bob"), "NOT_FOUND"),
        ):
            with pytest.raises(HandrailError) as raised:
                await attempt()
            assert raised.value.code == code
        assert (await runtime.cancel(wait.run)).status == "cancelled"
        with pytest.raises(HandrailError, match="closed"):
            await runtime.reply(wait.id, "hi", by="lead")


@pytest.mark.parametrize("message", ["語" * 8000, Media("image/png", data=bytes(24_000))], ids=["text", "image"])
async def test_what_waits_for_a_person_is_measured_in_bytes_so_that_the_thread_can_still_be_released(message):
    async with desk(limits=Limits(max_context_bytes=40_000))[0] as runtime:
        wait = await handed_over(runtime)
        with pytest.raises(HandrailError, match=r"LIMIT_EXCEEDED.*20,000 bytes"):
            await runtime.send("t", message, principal="ann")
        await runtime.send("t", "Hello?", principal="ann")
        assert (await runtime.release(wait.id, "legal", by="sam")).output == "legal: Hello?"

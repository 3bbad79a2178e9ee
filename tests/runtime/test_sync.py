import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail import Agent, Handoff, HandrailError, Runtime, SyncRuntime, tool
from handrail.testing import FunctionModel, call, handoff_to, say


def desk(store, refunds, approval=False, **edge):
    @tool(effect="write", approval=approval)
    def refund(order: str) -> str:
        refunds.append(order)
        return "refunded"

    model = FunctionModel(lambda request: say("All done.") if request.step else call(refund, order="A1"))
    billing = Agent("billing", model=model, tools=[refund])
    triage = Agent("triage", model=FunctionModel(lambda _: handoff_to("billing")), handoffs=[Handoff(billing, **edge)])
    return SyncRuntime([triage], store=store)


def test_blocking_code_streams_and_approves_a_run(store):
    refunds = []
    with desk(store, refunds, approval=True) as runtime:
        waiting = runtime.run("triage", "Refund me.", principal="ada")
        assert (waiting.status, refunds, runtime.waits()) == ("waiting", [], waiting.waiting)
        handle = runtime.approve(waiting.waiting[0].id, by="lead", wait=False)
        assert "".join(event.data["text"] for event in handle.events() if event.type == "text.delta") == "All done."
        assert (handle.result().output, refunds) == ("All done.", ["A1"])


def test_many_threads_that_retry_one_request_share_one_run(store):
    refunds = []
    with desk(store, refunds) as runtime, ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda n: runtime.run("triage", "Refund me.", principal="ada", key=f"k{n % 4}"), range(16))
        )
    assert (len({result.run for result in results}), len(refunds)) == (4, 4)


async def test_it_works_inside_a_running_loop_as_in_a_notebook_and_again_after_closing():
    runtime = desk(":memory:", [])
    for _ in range(2):
        with runtime:
            assert runtime.run("triage", "Refund me.").output == "All done."
    assert "handrail" not in [thread.name for thread in threading.enumerate()]


def test_plain_callbacks_run_outside_any_event_loop_as_djangos_orm_demands():
    def when(ctx, value):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return True

    with desk(":memory:", [], when=when) as runtime:
        assert runtime.run("triage", "Refund me.").path == ["triage", "billing"]


def test_misuse_raises_in_the_caller():
    with desk(":memory:", []) as runtime, pytest.raises(HandrailError, match="PERMISSION_DENIED"):
        runtime.run("billing", "Refund me.")


def test_it_has_every_method_that_an_application_awaits():
    awaited = {name for name, _ in inspect.getmembers(Runtime, inspect.iscoroutinefunction) if name[0] != "_"}
    assert awaited - set(dir(SyncRuntime)) == {"work"}

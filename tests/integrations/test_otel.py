import asyncio
import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from handrail import Agent, Contract, Handoff, Runtime, tool
from handrail.integrations.otel import instrument
from handrail.models import OpenAICompatible
from handrail.testing import FunctionModel, call, handoff_to, say, together
from tests.models.servers import provider


class Traces:
    def __init__(self, **options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    def runtime(self, agent, store=":memory:", **options):
        instrument(runtime := Runtime([agent], store=store), tracer_provider=self.provider, **options)
        return runtime

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def outline(self, parent=None, depth=0):
        lines = []
        for span in self.spans:
            if (span.parent and span.parent.span_id) == parent:
                fault = span.attributes.get("error.type")
                lines.append("  " * depth + span.name + (f" !{fault}" if fault else ""))
                lines += self.outline(span.context.span_id, depth + 1)
        return lines


@pytest.fixture
def traces():
    return Traces()


def playing(*steps):
    return FunctionModel(lambda request: steps[request.step], name="small", cost_micros=3)


@tool(effect="write", approval=True)
def refund(order: str) -> str:
    return f"Refunded {order}."


async def test_spans_nest_and_the_applications_own_fall_under_them(traces):
    @tool(effect="read")
    async def lookup() -> str:
        await asyncio.sleep(0.01)
        with traces.span("SELECT"):
            return "Found."

    @tool(effect="read")
    def weigh() -> str:
        with traces.span("GET"):
            return "Heavy."

    def answer(request):
        with traces.span("POST"):
            return say("Done.")

    expert = Agent("expert", model=playing(call(weigh), say("Yes.")), tools=[weigh])
    billing = Agent("billing", model=FunctionModel(answer))
    model = playing(together(call(lookup), call(expert, input="Well?")), handoff_to(billing))
    triage = Agent(
        "triage", model=model, tools=[lookup, expert.as_tool()], handoffs=[Handoff(billing, new_thread=True)]
    )
    async with traces.runtime(triage) as runtime:
        with traces.span("request") as request:
            result = await runtime.run(triage, "Hello.")
            assert trace.get_current_span() is request

    assert traces.outline() == [
        "request",
        "  invoke_workflow triage",
        "    invoke_agent triage",
        "      chat small",
        "      execute_tool lookup",
        "        SELECT",
        "      execute_tool expert",
        "        invoke_agent expert",
        "          chat small",
        "          execute_tool weigh",
        "            GET",
        "          chat small",
        "      chat small",
        "      transfer triage -> billing",
        "    invoke_agent billing",
        "      chat scripted",
        "        POST",
    ]
    chat = traces.named("chat")[0].attributes
    assert (chat["gen_ai.request.model"], chat["handrail.cost_micros"]) == ("small", 3)
    assert traces.named("chat")[-1].attributes["gen_ai.conversation.id"] == result.thread
    assert traces.named("invoke_workflow")[0].attributes["handrail.run.status"] == "handed_off"


@pytest.mark.parametrize(
    ("kind", "named"), [("gemini", ["gcp.gemini", "gemini-3.1-pro-preview"]), ("compatible", [None, "qwen3:8b"])]
)
async def test_a_models_span_names_it_and_its_provider_as_the_conventions_do(traces, kind, named):
    async with provider(kind) as server:
        model = server.model if kind == "gemini" else OpenAICompatible("qwen3:8b", base_url=server.url)
        async with traces.runtime(Agent("desk", model=model)) as runtime:
            await runtime.run("desk", "Hello.")
    chat = traces.named("chat")[0].attributes
    assert [chat.get("gen_ai.provider.name"), chat["gen_ai.request.model"]] == named
    assert chat["gen_ai.usage.input_tokens"] == 1000


@pytest.mark.parametrize("content", [False, True])
async def test_a_transfers_span_holds_the_audit_record_and_conversation_only_on_request(traces, content):
    @tool(effect="read")
    def lookup(email: str) -> str:
        return "secret result"

    billing = Agent("billing", model=playing(say("secret answer")))
    packet = {"next_objective": "secret aim", "confirmed_state": "ready", "acceptance": ["secret test"]}
    model = playing(
        together(call(lookup, email="secret argument"), call("secret_tool")),
        together(handoff_to("secret_agent"), handoff_to(billing)),
        handoff_to(billing, evidence=["secret evidence"], **packet),
        handoff_to(billing, evidence=["lookup"], **packet),
    )
    edge = Handoff(billing, contract=Contract())
    triage = Agent("triage", model=model, instructions="secret rule", tools=[lookup], handoffs=[edge])
    async with traces.runtime(triage, content=content) as runtime:
        result = await runtime.run(triage, "secret question", principal="secret-person")
        records = await runtime.audit(result.thread)

    assert [record.verdict for record in records] == ["rejected", "rejected", "accepted"]
    for span, record in zip(traces.named("transfer")[1:], records[1:], strict=True):
        for name in (
            "task",
            "version",
            "source",
            "target",
            "filter",
            "verdict",
            "reason",
            "authority_after",
            "packet_id",
        ):
            assert span.attributes.get(f"handrail.transfer.{name}") == getattr(record, name)
    exported = "".join(span.to_json() for span in traces.spans)
    if content:
        assert all(f"secret {word}" in exported for word in ("question", "argument", "result", "evidence", "answer"))
        [said] = json.loads(traces.named("chat")[0].attributes["gen_ai.input.messages"])
        assert said == {"role": "user", "parts": [{"type": "text", "content": "secret question"}]}
    else:
        assert "secret" not in exported


async def test_a_run_that_another_runtime_resumes_links_to_its_earlier_span(traces, durable_store):
    clerk = Agent("clerk", model=playing(call(refund, order="7"), say("Done.")), tools=[refund])
    billing = Agent("billing", model=playing(call(clerk, input="Pay."), say("Done.")), tools=[clerk.as_tool()])
    triage = Agent("triage", model=playing(handoff_to(billing)), handoffs=[Handoff(billing, new_thread=True)])
    async with traces.runtime(triage, durable_store) as runtime:
        [wait] = (await runtime.run(triage, "Hello.", principal="ada")).waiting
    [before] = traces.named("invoke_workflow")
    traces.exporter.clear()
    async with traces.runtime(triage, durable_store) as runtime:
        with traces.span("approval"):
            await runtime.approve(wait.id, by="lead")

    assert before.status.is_ok
    assert before.events[0].attributes["handrail.wait.id"] == wait.id
    [link] = traces.named("invoke_workflow")[0].links
    assert (link.context.trace_id, link.context.span_id) == (before.context.trace_id, before.context.span_id)
    assert traces.outline()[:6] == [
        "approval",
        "  invoke_workflow triage",
        "    invoke_agent billing",
        "      execute_tool clerk",
        "        invoke_agent clerk",
        "          execute_tool refund",
    ]


async def test_a_turn_is_its_own_callers_child_whoever_runs_it(traces, durable_store):
    billing = Agent("billing", model=playing(call(refund, order="7"), say("Done.")), tools=[refund])
    async with traces.runtime(billing, durable_store) as runtime:
        first = await runtime.run(billing, "Hello.", principal="ada")
        with traces.span("request") as request:
            queued = await runtime.start(billing, "More.", thread=first.thread, principal="ada", if_waiting="queue")
    async with traces.runtime(billing, durable_store) as runtime:
        with traces.span("approval"):
            await runtime.approve(first.waiting[0].id, by="lead")

    [span] = [span for span in traces.named("invoke_workflow") if span.attributes["handrail.run.id"] == queued.id]
    assert span.parent.span_id == request.get_span_context().span_id


async def test_a_workers_spans_join_the_trace_of_the_request_that_enqueued_the_turn(traces, postgres_url):
    agent = Agent("desk", model=playing(say("Hello.")))
    async with traces.runtime(agent, postgres_url) as web, traces.runtime(agent, postgres_url) as worker:
        with traces.span("request"):
            handle = await web.enqueue(agent, "Hello.", principal="ada")
        await worker.work(handle.id)
    assert traces.outline() == ["request", "  invoke_workflow desk", "    invoke_agent desk", "      chat small"]


async def test_a_turn_that_had_to_begin_again_is_traced_once(traces, durable_store):
    agent = Agent("desk", model=playing(say("Hello.")))
    for _ in range(2):
        async with traces.runtime(agent, durable_store) as runtime:
            await runtime.run(agent, "Hello.", thread="same", principal="ada")
    assert traces.outline() == ["invoke_workflow desk", "  invoke_agent desk", "    chat small"] * 2


async def test_failures_mark_their_spans_without_their_text(traces):
    @tool(effect="write", idempotent=True)
    def pay() -> str:
        raise OSError("secret")

    @tool(effect="read")
    def look() -> str:
        raise OSError("secret")

    for agent in (
        Agent("payer", model=playing(call(pay)), tools=[pay]),
        Agent("reader", model=playing(call(look)), tools=[look]),
    ):
        async with traces.runtime(agent) as runtime:
            await runtime.run(agent, "Go.")

    assert [line.strip() for line in traces.outline() if "!" in line] == [
        "execute_tool pay !retried",
        "execute_tool pay !retried",
        "execute_tool pay !unknown_outcome",
        "invoke_workflow reader !MODEL_FAILED",
        "invoke_agent reader !MODEL_FAILED",
        "execute_tool look !tool_error",
        "chat small !MODEL_FAILED",
    ]
    assert "secret" not in "".join(span.to_json() for span in traces.spans)


async def test_a_cancelled_run_ends_every_span(traces):
    begun = asyncio.Event()

    @tool(effect="read")
    async def linger() -> None:
        begun.set()
        await asyncio.Event().wait()

    agent = Agent("desk", model=playing(call(linger)), tools=[linger])
    async with traces.runtime(agent) as runtime:
        handle = await runtime.start(agent, "Go.")
        await begun.wait()
        await runtime.cancel(handle.id)
    assert traces.outline() == [
        "invoke_workflow desk !cancelled",
        "  invoke_agent desk !cancelled",
        "    chat small",
        "    execute_tool linger !cancelled",
    ]


async def test_a_run_that_is_not_sampled_exports_nothing():
    traces, agent = Traces(sampler=ALWAYS_OFF), Agent("desk", model=playing(say("Hello.")))
    async with traces.runtime(agent) as runtime:
        assert (await runtime.run(agent, "Hello.")).output == "Hello."
    assert traces.spans == []

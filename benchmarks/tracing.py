"""A turn with tracing on beside one without: a tool call, a handoff and an answer, in memory."""

import asyncio
import time
from collections.abc import Sequence
from statistics import median

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from handrail import Agent, Runtime, tool
from handrail.integrations.otel import instrument
from handrail.testing import FunctionModel, call, handoff_to, say

ROUNDS, TURNS = 15, 100
SPANS_PER_TURN = 8


class Counter(SpanExporter):
    spans = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


@tool(effect="read")
async def lookup(order: str) -> str:
    return "paid twice"


def _desk() -> Runtime:
    steps = [call(lookup, order="7"), handoff_to("billing")]
    billing = Agent("billing", model=FunctionModel(lambda request: say("Refunded."), record=False))
    model = FunctionModel(lambda request: steps[request.step], record=False)
    return Runtime([Agent("triage", model=model, tools=[lookup], handoffs=[billing])], store=":memory:")


async def _milliseconds_a_turn(runtime: Runtime) -> float:
    began = time.process_time()
    for _ in range(TURNS):
        assert (await runtime.run("triage", "I was charged twice.")).output == "Refunded."
    return (time.process_time() - began) * 1000 / TURNS


async def _compare() -> tuple[float, float]:
    counter, provider = Counter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(counter))
    async with _desk() as plain, _desk() as traced:
        instrument(traced, tracer_provider=provider)
        # Rounds alternate, so that a change in the machine's load falls on both alike.
        rounds = [(await _milliseconds_a_turn(plain), await _milliseconds_a_turn(traced)) for _ in range(ROUNDS)]
    assert counter.spans == ROUNDS * TURNS * SPANS_PER_TURN
    return median(off for off, _ in rounds), median(on for _, on in rounds)


def measure() -> list[tuple[str, str, str, bool | None]]:
    off, on = asyncio.run(_compare())
    return [
        ("Turn with a tool call and a handoff, tracing off", f"{off:.2f} ms of CPU", "", None),
        (f"The same turn, tracing on ({SPANS_PER_TURN} spans, real SDK)", f"{on:.2f} ms of CPU", "", None),
    ]


if __name__ == "__main__":
    for row in measure():
        print(*row[:2], sep=": ")

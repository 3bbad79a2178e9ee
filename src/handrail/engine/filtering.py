"""An edge's history filters, turned into steps that the journal can record."""

from handrail.definitions.filters import LastTurns, Redact, WithoutTools
from handrail.definitions.graph import Edge
from handrail.definitions.manifest import qualified_name
from handrail.engine.execution import Execution, Objection
from handrail.history.crossing import NOTHING, Crossing, Step, selection
from handrail.history.exchange import exchanges_of
from handrail.history.redaction import merged
from handrail.messages import Message


def describe_filters(edge: Edge) -> str:
    return ", ".join([qualified_name(each) if callable(each) else str(each) for each in edge.filters])


async def plan_crossing(x: Execution, edge: Edge, closing: list[Message], start: int) -> Crossing:
    """`closing` is the exchange that the transfer will add to the source's view; the target has seen, or is
    never to see, what came before `start`. Raises `Objection` if a filter function fails."""
    steps: list[Step] = []
    for each in edge.filters:
        if isinstance(each, LastTurns) and each.count and x.run.started and x.run.started.text is None:
            # A transfer that code asked for is a turn of its own, but nothing was said in it.
            steps.append(LastTurns(each.count + 1))
        elif isinstance(each, LastTurns | WithoutTools | Redact):
            steps.append(each)
        elif each == "none":
            steps += NOTHING
        elif callable(each):
            view, so_far = x.thread.conversation.views[edge.source], Crossing(tuple(steps), media=True)
            given = so_far.apply(view.since(start) + closing, start, x.thread.facts.turn, 0)
            returned = await x.consult("a history filter", each, x.context(edge.source), exchanges_of(given))
            hidden = merged(view.redactions, edge.redactions)
            try:
                steps.append(selection(given, returned, hidden, x.run.progress.position))
            except ValueError as error:
                raise Objection(str(error)) from None
    return Crossing(tuple(steps), "reference" in edge.filters, edge.handoff.media)

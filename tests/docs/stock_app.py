"""The application that a page's commands act on, if the page has none of its own."""

from handrail import Agent, Context, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say


@tool(effect="write", approval=lambda ctx, arguments: not ctx.state.get("hang_up"))
async def refund(ctx: Context) -> str:
    """Refund the order."""
    if ctx.state.get("hang_up"):
        raise ConnectionError
    return "Refunded."


billing = Agent(
    "billing", model=FunctionModel(lambda request: say("Done.") if request.step else call(refund)), tools=[refund]
)
triage = Agent("triage", model=FunctionModel(lambda request: handoff_to(billing)), handoffs=[billing])
runtime = Runtime([triage], store=f"{__name__}.db")

"""Large jobs, each of a size that can be chosen. Every one begins with the agent "a0"."""

from handrail import Agent, Contract, Handoff, Limits, Person, tool
from handrail.definitions.agent import HOOK_NAMES
from handrail.history import redact
from handrail.testing import FunctionModel, call, handoff_to, say, together

LIMITS = Limits(max_handoffs=64, max_steps=1000, max_model_calls=1000, max_tool_calls=1000)
SECRET = "sk-Abcdefghijklmnopqrstuvwx1"
PACKET = {"next_objective": "Go on.", "confirmed_state": "ready", "evidence": ["look"], "acceptance": ["It is done."]}


async def find(order: str = "A1") -> str:
    """Find an order."""
    return "Found."


look = tool(effect="read", name="look")(find)


@tool(effect="write", approval=True)
async def confirm() -> str:
    return "Confirmed."


@tool(effect="write")
async def break_down() -> str:
    raise ConnectionError


class Job:
    """Agents that play their steps, wait for any `hold`, take any `detour` and then answer."""

    def __init__(self, answer="Done.", earlier_turns=0):
        self.answer = answer
        self.earlier_turns = earlier_turns
        self.detour = self.hold = self.entry = None
        self.is_held = False
        self.check = lambda request: True
        self._steps = {}
        self._model = FunctionModel(self._respond, record=False)

    def agent(self, number, steps=(), tools=(), **options):
        """The last one made is the entry."""
        self._steps[f"a{number}"] = steps
        self.entry = Agent(f"a{number}", model=self._model, tools=[*tools, confirm, break_down], **options)
        return self.entry

    async def _respond(self, request):
        steps = self._steps[request.agent]
        if request.step <= len(steps):
            assert not request.messages[-1].error, request.messages[-1]
        if request.step < len(steps):
            return steps[request.step]
        assert self.check(request)
        if self.hold:
            self.is_held = True
            await self.hold.wait()
        return self.detour if self.detour and request.step == len(steps) else say(self.answer)


def orders_tool(size):
    row = {"status": "shipped", "note": "Left with a neighbour at number 12, who signed for it."}
    rows = [{"order": f"A{number:05}", **row} for number in range(size // 103)]

    @tool(effect="read")
    async def orders() -> list:
        return [*rows, {"note": f"The key is {SECRET}"}]

    return orders


def tool_result(size):
    job = Job()
    job.agent(0, [call("orders")], [orders_tool(size)])
    job.check = lambda request: request.size > 0.95 * size
    return job


def redaction(size):
    job = Job()
    edge = Handoff(job.agent(1), history=redact())
    job.agent(0, [call("orders"), handoff_to("a1")], [orders_tool(size)], handoffs=[edge])
    job.check = lambda request: request.size > 0.95 * size and not any(SECRET in m.content for m in request.messages)
    return job


def tools(count):
    job, made = Job(), [tool(effect="read", name=f"find_{number}")(find) for number in range(count)]
    job.agent(0, [together(*map(call, made))], made)
    return job


def agents(count):
    """A tree, 16 wide, in which every agent can hand back to the root or to a person. The turn goes to a leaf."""
    job, made, last = Job(), {}, count - 2
    onward = {(last - 1) // 16: last, 0: (last - 1) // 16}
    staff = Person("staff")
    for number in range(last, -1, -1):
        below = [made[each] for each in range(16 * number + 1, 16 * number + 17) if each in made]
        steps = [handoff_to(f"a{onward[number]}")] if number in onward else []
        made[number] = job.agent(number, steps, [look], handoffs=[*below, staff, *(["a0"] if number else [])])
    job.check = lambda request: request.agent == f"a{last}"
    return job


def transfers(count, contract=None):
    job = Job()
    job.agent(count, tools=[look])
    for number in range(count - 1, -1, -1):
        steps = [call(look), handoff_to(job.entry, **PACKET)] if contract else [handoff_to(job.entry)]
        job.agent(number, steps, [look], handoffs=[Handoff(job.entry, contract=contract)])
    job.check = lambda request: request.agent == f"a{count}"
    return job


def contracts(count):
    return transfers(count, Contract(require=["look"], allowed_tools=["look", "confirm", "break_down"]))


def deltas(count):
    job = Job(" ".join(["word"] * count))
    job.agent(0)
    return job


def sync_tools(count):
    job = Job()
    job.agent(0, [call("blocking")] * count, [tool(effect="read", name="blocking")(lambda: "Found.")])
    return job


def guards_and_hooks(count):
    def passes(ctx, value):
        return None

    job, hook = Job(), type("Hook", (), dict.fromkeys(HOOK_NAMES, staticmethod(passes)))()
    guards = {"input_guards": [passes] * count, "output_guards": [passes] * count}
    job.agent(0, [call(look)] * count, [look], hooks=[hook], **guards)
    return job


def old_thread(turns):
    job = Job(earlier_turns=turns)
    job.agent(0, [call(look), handoff_to("a1")], [look], handoffs=[job.agent(1)])
    return job


JOBS = {
    "a 1 MB tool result": (tool_result, 1_000_000),
    "1 MB through redact()": (redaction, 1_000_000),
    "100 tools, called together": (tools, 100),
    "256 agents": (agents, 256),
    "64 transfers": (transfers, 64),
    "64 transfers with contracts": (contracts, 64),
    "20,000 deltas": (deltas, 20_000),
    "100 calls of a sync tool": (sync_tools, 100),
    "100 steps with every hook, and 200 guards": (guards_and_hooks, 100),
    "a thread of 500 turns": (old_thread, 500),
}

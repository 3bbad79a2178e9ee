"""The graph is checked when the runtime is built."""

import pytest

from handrail import Ceiling, Contract, Handoff, Runtime
from handrail.testing import handoff_to
from tests.engine.desk import Shop, Ticket, agent, in_memory, refused

MODEL = "model:scripted"


def chain(edges):
    last = agent(f"a{edges}")
    for number in reversed(range(edges)):
        last = agent(f"a{number}", handoffs=[last])
    return last


def fan(targets):
    return agent("hub", handoffs=[agent(f"a{number}") for number in range(targets)])


def tree(agents):
    made = {}
    for number in reversed(range(agents)):
        made[number] = agent(
            f"a{number}", handoffs=[made[n] for n in range(8 * number + 1, 8 * number + 9) if n in made]
        )
    return made[0]


def long_named(length):
    return agent("desk", handoffs=[agent("b" * (length - len("handoff.")), input=Ticket)])


@pytest.mark.parametrize(("build", "most"), [(fan, 32), (tree, 256), (chain, 64), (long_named, 128)])
def test_each_bound_admits_its_limit_and_refuses_one_more(build, most):
    in_memory(build(most))
    with refused("INVALID_CONFIG", str(most)):
        in_memory(build(most + 1))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("by_name", ["a", "b", "both"])
async def test_agents_may_point_at_each_other_in_either_order(order, by_name):
    steps_a, steps_b = (handoff_to("b"), "Back at a."), (handoff_to("a"),)
    if by_name == "a":
        a = agent("a", *steps_a, handoffs=["b"])
        b = agent("b", *steps_b, handoffs=[a])
    else:
        b = agent("b", *steps_b, handoffs=["a"])
        a = agent("a", *steps_a, handoffs=[b if by_name == "b" else "b"])
    result = await in_memory(*[a, b][::order]).run(a, "Hi.")
    assert (result.path, result.output) == (["a", "b", "a"], "Back at a.")


def test_one_agent_may_be_reached_twice_but_two_may_not_share_a_name():
    billing = agent("billing")
    in_memory(agent("a", handoffs=[billing]), agent("b", handoffs=[billing], tools=[billing.as_tool()]))
    for second in ({"handoffs": [agent("billing")]}, {"tools": [agent("billing").as_tool()]}):
        with refused("INVALID_CONFIG", '"billing"', "rename"):
            in_memory(agent("a", handoffs=[billing]), agent("b", **second))


shop = Shop()
billing = agent("billing", tools=[shop.refund])
typed = agent("typed", input=Ticket)

WRONG = {
    "unknown name": ({"handoffs": [billing, "biling"]}, "desk -> biling", 'did you mean "billing"'),
    "edge twice": ({"handoffs": [billing, "billing"]}, "desk -> billing", "twice"),
    "edge to itself": ({"handoffs": ["desk"]}, "desk -> desk"),
    "tool twice": ({"tools": [shop.refund, Shop().refund]}, "agent desk", '"refund"'),
    "child named as a tool": ({"tools": [shop.refund, agent("refund").as_tool()]}, "agent desk", '"refund"'),
    "shared tool's name": ({"tools": [shop.tool("handoff", "none")], "handoffs": [billing]}, "collides"),
    "own tool's name": ({"tools": [shop.tool("handoff.typed", "none")], "handoffs": [typed]}, "handoff.typed"),
    "misspelt grant": (
        {"handoffs": [Handoff(billing, grants=[MODEL, "tool:refnud"])]},
        'handoff desk -> billing: grant "tool:refnud" names nothing; did you mean "tool:refund"?',
    ),
    "grants without the model": ({"handoffs": [Handoff(billing, grants=["tool:refund"])]}, "desk -> billing", MODEL),
    "child's grants without the model": ({"tools": [billing.as_tool(grants=[])]}, "child billing", MODEL),
    "allowed tool of another": (
        {"tools": [shop.lookup], "handoffs": [Handoff(billing, contract=Contract(allowed_tools=["lookup"]))]},
        "desk -> billing",
        '"lookup"',
    ),
    "output that is not JSON": ({"output": Shop}, "agent desk, output"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_graph_names_the_object_and_the_fix(case):
    fields, *words = WRONG[case]
    desk = agent("desk", **fields)
    with refused("INVALID_CONFIG", *words):
        in_memory(desk)


def test_a_target_whose_model_takes_no_history_is_refused():
    oneshot = agent("oneshot")
    oneshot.model.accepts_history = False
    in_memory(oneshot)
    with refused("INVALID_CONFIG", "desk -> oneshot", "history"):
        in_memory(agent("desk", handoffs=[oneshot]))


def test_once_entry_grants_are_given_every_edge_must_list_its_grants():
    with refused("INVALID_CONFIG", "desk -> billing", "list its grants"):
        in_memory(agent("desk", handoffs=[billing]), entry_grants=[MODEL, "agent:billing"])


@pytest.mark.parametrize("field", ["allow", "deny", "ask"])
async def test_a_misspelt_grant_in_a_ceiling_does_not_pass_in_silence(field):
    ceiling = Ceiling(**{field: ["effect:wirte"]})
    with refused("INVALID_CONFIG", 'did you mean "effect:write"'):
        in_memory(billing, ceiling=ceiling)
    runtime = in_memory(billing)
    with refused("INVALID_CONFIG", 'did you mean "effect:write"'):
        await runtime.run(billing, "Hi.", ceiling=ceiling)
    assert await runtime.threads() == []


def test_a_misspelt_entry_grant_is_refused():
    with refused("INVALID_CONFIG", "entry_grants", 'did you mean "tool:refund"'):
        in_memory(billing, entry_grants=[MODEL, "tool:refunds"])


def test_a_runtime_needs_a_list_of_entry_agents():
    for agents in ([], billing, ["billing"]):
        with refused("INVALID_CONFIG", "Runtime"):
            Runtime(agents, store=":memory:")

"""A wrong definition is refused at once, with the object and the fix."""

from dataclasses import FrozenInstanceError
from typing import Annotated, Literal

import pytest
from pydantic import Field

from handrail import Agent, Budget, Ceiling, Context, Contract, Handoff, Limits, Principal, tool
from handrail.history import last_turns, redact, without_tools
from tests.engine.desk import Shop, agent, one_turn, refused, requests


def plain(order: str) -> str:
    return order


def variadic(*orders: str): ...


def late_context(order: str, ctx: Context): ...


def opaque(shop: Shop): ...


def generator():
    yield


WRONG = {
    "name with a space": (lambda: agent("front desk"), "front desk", "letter"),
    "name from a digit": (lambda: agent("1st"), "1st"),
    "name with a newline": (lambda: agent("desk\n"), "desk"),
    "no model": (lambda: Agent("desk", model=None), "agent desk", "provider:name"),
    "bare function as a tool": (lambda: agent("desk", tools=[plain]), "agent desk", "plain", "@tool"),
    "agent as a tool": (lambda: agent("desk", tools=[agent("b")]), "agent desk", "as_tool"),
    "one target, not a list": (lambda: agent("desk", handoffs="billing"), "agent desk", "[brackets]"),
    "router with no target": (lambda: agent("desk", must_handoff=True), "agent desk", "handoffs"),
    "hook with no method": (lambda: agent("desk", hooks=[object()]), "agent desk", "before_step"),
    "guard that is no function": (lambda: agent("desk", input_guards=["rude"]), "agent desk", "input_guards"),
    "window as text": (lambda: agent("desk", settings={"context_window": "8k"}), "agent desk", "context_window"),
    "bare decorator": (lambda: tool(plain), "tool plain", "effect"),
    "no effect": (lambda: tool()(plain), "effect"),
    "unknown effect": (lambda: tool(effect="writes")(plain), "tool plain", '"write"'),
    "unknown approval": (lambda: tool(effect="write", approval="staff")(plain), "tool plain", '"user"'),
    "no time to run": (lambda: tool(effect="read", timeout=0)(plain), "tool plain", "timeout"),
    "negative cost": (lambda: tool(effect="read", cost_micros=-1)(plain), "tool plain", "cost_micros"),
    "capability that is a grant": (lambda: tool(effect="read", capabilities=["agent:x"])(plain), "reserved"),
    "variadic tool": (lambda: tool(effect="read")(variadic), "tool variadic", "by name"),
    "context not first": (lambda: tool(effect="read")(late_context), "tool late_context", "first"),
    "argument that is not JSON": (lambda: tool(effect="read")(opaque), "tool opaque", "pydantic"),
    "generator": (lambda: tool(effect="read")(generator), "tool generator", "returns"),
    "unknown policy": (lambda: Handoff("billing", on_reject="retry"), "billing", '"repair"'),
    "unknown history": (lambda: Handoff("billing", history="all"), "billing", '"full"'),
    "filter not called": (lambda: Handoff("billing", history=without_tools), "billing", "without_tools()"),
    "grants as one string": (lambda: Handoff("billing", grants="tool:refund"), "billing", "[brackets]"),
    "condition that is no function": (lambda: Handoff("billing", when=True), "billing", "when"),
    "new_thread as text": (lambda: Handoff("billing", new_thread="no"), "billing", "new_thread"),
    "media as text": (lambda: Handoff("billing", media="false"), "billing", "media"),
    "acceptance as a list": (lambda: Contract(accept=["paid"]), "accept", "dict"),
    "negative turns": (lambda: last_turns(-1), "last_turns"),
    "broken pattern": (lambda: redact("("), "redact", "re.escape"),
    "too many handoffs": (lambda: Limits(max_handoffs=65), "max_handoffs", "0 to 64"),
    "no steps": (lambda: Limits(max_steps=0), "max_steps"),
    "fractional money": (lambda: Limits(max_cost_micros=0.5), "max_cost_micros", "whole"),
    "endless time": (lambda: Limits(max_active_seconds=float("nan")), "max_active_seconds"),
    "deny as one string": (lambda: Ceiling(deny="effect:write"), "deny", "[brackets]"),
    "negative budget": (lambda: Budget("team", max_cost_micros=-1), "budget team"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_definition_names_the_object_and_the_fix(case):
    make, *words = WRONG[case]
    with refused("INVALID_CONFIG", *words):
        make()


def test_definitions_are_frozen_and_copy_what_they_are_given():
    tools, grants, settings = [Shop().lookup], ["model:scripted"], {"extra": {"seed": 1}}
    edge, ceiling = Handoff("billing", grants=grants), Ceiling(allow=grants)
    desk = agent("desk", tools=tools, settings=settings)
    tools.clear()
    grants.append("tool:refund")
    settings["extra"]["seed"] = 2
    assert (len(desk.tools), desk.settings["extra"]) == (1, {"seed": 1})
    assert list(edge.grants) == list(ceiling.allow) == ["model:scripted"]
    for definition, field in [(desk, "name"), (edge, "grants"), (desk.tools[0], "effect"), (Limits(), "max_steps")]:
        with pytest.raises(FrozenInstanceError):
            setattr(definition, field, None)


def test_a_plain_string_is_a_subject_of_the_default_tenant():
    assert Principal.of("ann") == Principal("ann", "default") != Principal("ann", "acme")
    with refused("INVALID_INPUT", "subject"):
        Principal("")


async def test_a_model_is_shown_a_tools_docstring_and_types_but_not_its_context():
    @tool(effect="read", name="orders.find")
    def find(ctx: Context, email: Annotated[str, Field(description="Theirs.")], sort: Literal["new", "old"] = "new"):
        """Finds orders."""

    desk = agent("desk", "Hi.", tools=[find])
    await one_turn(desk)
    (spec,) = requests(desk)[0].tools
    assert (spec.name, spec.description, spec.parameters["required"]) == ("orders.find", "Finds orders.", ["email"])
    assert spec.parameters["properties"] == {
        "email": {"type": "string", "description": "Theirs."},
        "sort": {"type": "string", "enum": ["new", "old"], "default": "new"},
    }


def test_a_tool_can_still_be_called_as_a_function():
    assert tool(effect="none")(plain)("A1") == "A1"

"""For testing an application's agents: models that need no network, and assertions on what a handoff did."""

from handrail.testing.assertions import assert_effects, assert_holder, assert_never_sent, assert_offered, assert_stored
from handrail.testing.matrix import assert_contract
from handrail.testing.models import FunctionModel, ScriptedModel, Step, call, handoff_to, say, together

__all__ = [
    "FunctionModel",
    "ScriptedModel",
    "Step",
    "assert_contract",
    "assert_effects",
    "assert_holder",
    "assert_never_sent",
    "assert_offered",
    "assert_stored",
    "call",
    "handoff_to",
    "say",
    "together",
]

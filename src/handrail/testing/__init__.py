"""Models that need no network, for testing an application's agents."""

from handrail.testing.models import FunctionModel, ScriptedModel, Step, call, handoff_to, say, together

__all__ = ["FunctionModel", "ScriptedModel", "Step", "call", "handoff_to", "say", "together"]

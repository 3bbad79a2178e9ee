"""Handoffs between services, on the A2A protocol: a remote agent as a target, and an entry agent published."""

from handrail.errors import needs_extra

with needs_extra("a2a", "A2A"):
    from handrail.integrations.a2a.publishing import publish
    from handrail.integrations.a2a.remote import RemoteAgent

__all__ = ["RemoteAgent", "publish"]

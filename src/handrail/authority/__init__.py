"""What an agent may do: pure rules over a deployment's manifest."""

from handrail.authority.bounds import UNBOUNDED, Authority, Bounds, child_authority, holder_authority
from handrail.authority.standing import Standing

__all__ = ["UNBOUNDED", "Authority", "Bounds", "Standing", "child_authority", "holder_authority"]

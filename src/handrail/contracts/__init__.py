"""Contracts: an edge that carries a checked packet in place of a transcript."""

from handrail.contracts.packet import Authority, Evidence, Packet, Recovery, packet_schema
from handrail.contracts.verdict import Verdict, accept
from handrail.definitions.contract import Check, Contract

__all__ = ["Authority", "Check", "Contract", "Evidence", "Packet", "Recovery", "Verdict", "accept", "packet_schema"]

"""Handrail: a runtime for conversations that pass between AI agents."""

from handrail.definitions.agent import Agent, Handoff, Person, Transfer
from handrail.definitions.context import Context
from handrail.definitions.contract import Check, Contract
from handrail.definitions.policy import Budget, Ceiling, Limits, Principal
from handrail.definitions.tool import Tool, tool
from handrail.engine.execution import HookEvent
from handrail.errors import Blocked, HandrailError, ToolError
from handrail.journal.events import AuditRecord, Event
from handrail.journal.values import Wait
from handrail.messages import Media, Message
from handrail.runtime.handle import Handle
from handrail.runtime.latest import TurnRecord
from handrail.runtime.records import ThreadInfo
from handrail.runtime.result import Result, Usage
from handrail.runtime.runtime import Runtime
from handrail.runtime.sync import SyncHandle, SyncRuntime

__all__ = [
    "Agent",
    "AuditRecord",
    "Blocked",
    "Budget",
    "Ceiling",
    "Check",
    "Context",
    "Contract",
    "Event",
    "Handle",
    "Handoff",
    "HandrailError",
    "HookEvent",
    "Limits",
    "Media",
    "Message",
    "Person",
    "Principal",
    "Result",
    "Runtime",
    "SyncHandle",
    "SyncRuntime",
    "ThreadInfo",
    "Tool",
    "ToolError",
    "Transfer",
    "TurnRecord",
    "Usage",
    "Wait",
    "tool",
]

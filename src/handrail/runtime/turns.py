"""A caller's arguments, checked and made into a `Turn`."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, TypedDict

from msgspec.structs import replace

from handrail.contracts.verdict import read_packet
from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.checks import check_type, listed
from handrail.definitions.manifest import digest
from handrail.definitions.policy import Budget, Ceiling, Limits, Principal, check_identifier
from handrail.definitions.shape import json_text
from handrail.engine import packets
from handrail.engine.deployment import Deployment
from handrail.engine.effects import split_media
from handrail.engine.ids import new_id
from handrail.engine.opening import IfWaiting, Turn
from handrail.engine.workspace import encoded
from handrail.errors import HandrailError, suggestion
from handrail.journal.values import Proposal
from handrail.messages import Media, storable, text_bytes
from handrail.stores.protocol import Key

_LOCAL = Principal("local")


class TurnOptions(TypedDict, total=False):
    """What every way of starting a turn takes."""

    principal: Principal | str
    state: Mapping[str, Any] | None
    limits: Limits | None
    ceiling: Ceiling | None
    budget: Budget | Sequence[Budget] | None
    key: str | None
    if_waiting: IfWaiting
    entry_agents: Sequence[Agent[Any] | str] | None


_OPTIONS = frozenset(TurnOptions.__annotations__)


def make_turn(
    deployment: Deployment,
    needs_principal: bool,
    options: TurnOptions,
    thread: str | None,
    given: Any,
    *,
    agent: Agent[Any] | str | None = None,
    default: Agent[Any] | str | None = None,
    proposal: Proposal | None = None,
) -> Turn:
    if not options.keys() <= _OPTIONS:
        raise TypeError(f"unexpected keyword argument {min(options.keys() - _OPTIONS)!r}")
    if thread is not None:
        check_identifier("a thread's id", thread)
    elif agent is None and default is None:
        raise HandrailError("INVALID_INPUT", "name an agent to start with, or a thread that has a holder")
    if needs_principal and "principal" not in options:
        raise HandrailError("INVALID_INPUT", "this store is shared by many users, so every turn needs principal=")
    _check_terms(deployment, options)
    run, limits, state = new_id("run_"), options.get("limits"), options.get("state")
    text, media, typed = (None, (), False) if proposal and agent is None else _read_input(given)
    turn = Turn(
        run,
        thread or f"thread_{run[4:]}",
        Principal.of(options.get("principal", _LOCAL)),
        agent=_name(agent),
        default=_name(default),
        text=text,
        media=media,
        typed=typed,
        proposal=proposal,
        state=None if state is None else encoded(state, "state=", deployment.limits.max_state_bytes, "INVALID_INPUT"),
        limits=limits.named() if limits else None,
        ceiling=options.get("ceiling"),
        budgets=_budgets(options.get("budget")),
        if_waiting=options.get("if_waiting", "raise"),
        entry_agents=_entry_agents(deployment, options.get("entry_agents")),
    )
    room = deployment.limits.narrowed(turn.limits).max_context_bytes
    size = turn.size + (text_bytes(f"{proposal.input or ''}{proposal.packet or ''}") if proposal else 0)
    if size > room:
        raise HandrailError("LIMIT_EXCEEDED", f"the input takes {size:,} bytes, more than max_context_bytes={room:,}")
    return _with_keys(turn, options.get("key"), thread)


def _with_keys(turn: Turn, key: str | None, named_thread: str | None) -> Turn:
    """The caller's key and the packet each make a turn that is sent again the same run."""
    who, proposal = turn.principal, turn.proposal
    if key is not None:
        check_identifier("a key", key)
        key_hash = sha256(f"{who.tenant}\n{who.subject}\n{key}".encode()).hexdigest()[:32]
        asked = digest((named_thread, turn.agent, turn.text, turn.media, proposal))
        turn = replace(turn, keys=(Key(key_hash, asked, turn.run),))
    packet = read_packet(proposal.packet).packet if proposal and proposal.packet else None
    # Another task's packet is no repeat on this thread, whatever became of it on its own.
    if proposal and packet and (proposal.claimed or packet.task_id == named_thread):
        packet_key = packets.key_of(who, packet, proposal.target, turn.run)
        turn = replace(turn, keys=(*turn.keys, packet_key), packet_key=packet_key.hash)
    return turn


def _name(agent: Agent[Any] | str | None) -> str | None:
    if agent is None:
        return None
    if not isinstance(agent, Agent | str):
        raise HandrailError("INVALID_INPUT", f"give an agent or its name, not {type(agent).__name__}")
    return storable(agent_name(agent))


def _entry_agents(deployment: Deployment, given: Sequence[Agent[Any] | str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    entries = deployment.graph.entries
    names = set(map(agent_name, listed("a turn", "entry_agents", given, Agent | str, "agents or their names")))
    if unknown := min(names.difference(entries), default=None):
        message = f'entry_agents: "{unknown:.130}" is not an entry agent{suggestion(unknown, entries)}'
        raise HandrailError("INVALID_INPUT", message)
    return None if names.issuperset(entries) else tuple(sorted(names))


def _check_terms(deployment: Deployment, options: TurnOptions) -> None:
    if (limits := options.get("limits")) is not None:
        check_type("a turn", "limits", limits, Limits, "Limits")
    if (ceiling := options.get("ceiling")) is not None:
        deployment.graph.checked_ceiling(ceiling)
    if (if_waiting := options.get("if_waiting", "raise")) not in ("raise", "withdraw", "queue"):
        raise HandrailError("INVALID_INPUT", f'if_waiting must be "raise", "withdraw" or "queue", not {if_waiting!r}')


def _budgets(given: Budget | Sequence[Budget] | None) -> tuple[Budget, ...]:
    if given is None:
        return ()
    return (given,) if isinstance(given, Budget) else listed("a turn", "budget", given, Budget, "Budgets")


def _read_input(given: Any) -> tuple[str, tuple[Media, ...], bool]:
    """The input's text, its images and files, and whether the text is JSON made from a value."""
    media: tuple[Media, ...] = ()
    if isinstance(given, Media) or (isinstance(given, list | tuple) and any(isinstance(part, Media) for part in given)):
        given, media = split_media([given] if isinstance(given, Media) else list(given))
    if given is None or isinstance(given, bytes) or (isinstance(given, str) and not (media or given.strip())):
        raise HandrailError("INVALID_INPUT", "the input must be text that is not blank, Media, or a JSON value")
    if isinstance(given, str):
        return storable(given), media, False
    return as_json(given, "the input"), media, True


def as_json(value: Any, what: str) -> str:
    try:
        return json_text(value)
    except ValueError, RecursionError:
        raise HandrailError("INVALID_INPUT", f"{what} is a {type(value).__name__} that JSON cannot hold") from None

"""What an audit found, and the questions that CI asks of it."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from handrail.definitions.tool import Approval

Approver = Literal["none", "user", "staff"]
APPROVERS: tuple[Approver, ...] = ("none", "user", "staff")
strength = APPROVERS.index


def approver(rule: Approval, ceiling_asks: bool) -> Approver:
    """Who is sure to be asked. A function may let anything through."""
    return "staff" if ceiling_asks or rule is True else "user" if rule == "user" else "none"


class Route(Struct, frozen=True, gc=False):
    """The least guarded way from an entry agent to a tool or, if `tool` is None, to holding the conversation.

    `path` lists the holders, and `children` the agents that the last of them delegates through. `grants` are
    those that the deed uses. `approval` is the strongest that the way passes, and `call_approval` what each
    call needs. `past` says in words what the way passes. `needs_contract` means that every way passes one.
    A route is not `proven` if the search gave up before it could rule it out.
    """

    path: tuple[str, ...]
    children: tuple[str, ...]
    tool: str | None
    grants: tuple[str, ...]
    approval: Approver
    call_approval: Approver
    needs_contract: bool
    past: tuple[str, ...]
    proven: bool

    @property
    def entry(self) -> str:
        return self.path[0]

    @property
    def agent(self) -> str:
        """Who holds the conversation, or calls the tool."""
        return (self.children or self.path)[-1]

    def __str__(self) -> str:
        steps = (*self.path, *(f"{name} (child)" for name in self.children))
        return " -> ".join(steps if self.tool is None else (*steps, self.tool))


class Finding(Struct, frozen=True):
    problem: str
    route: Route


class Report(Struct, frozen=True):
    """`unreachable` lists the declared agents and tools that no route leads to."""

    version: Literal[1]
    routes: list[Route]
    unreachable: list[str]

    def using(self, grant: str) -> list[Route]:
        return [route for route in self.routes if grant in route.grants]

    def forbidden(self, grant: str) -> list[Finding]:
        return [Finding(f"{grant} can be reached", route) for route in self.using(grant)]

    def unapproved(self, grant: str, *, staff: bool = False, each_call: bool = False) -> list[Finding]:
        """With `staff` a user's own confirmation is not enough, and with `each_call` nor is an approved handoff."""
        enough = strength("staff" if staff else "user")
        lack = ("without staff approval" if staff else "unapproved") + (" at the call" if each_call else "")
        return [
            Finding(f"{grant} can {'run' if route.tool else 'be reached'} {lack}", route)
            for route in self.using(grant)
            if strength(route.call_approval if each_call and route.tool else route.approval) < enough
        ]

    def wider_than(self, saved: Report) -> list[Finding]:
        before = _by_deed(saved.routes)
        return [
            Finding(problem, route)
            for deed, routes in _by_deed(self.routes).items()
            for route in routes
            for problem in _widenings(route, before.get(deed))
        ]


def _by_deed(routes: Iterable[Route]) -> dict[tuple[str, str, str | None], list[Route]]:
    found: dict[tuple[str, str, str | None], list[Route]] = {}
    for route in routes:
        found.setdefault((route.entry, route.agent, route.tool), []).append(route)
    return found


def _widenings(route: Route, before: list[Route] | None) -> Iterator[str]:
    subject = route.agent if route.tool is None else f"{route.agent}'s {route.tool}"
    if before is None:
        yield f"{subject} can now be reached from {route.entry}"
        return
    if new := sorted(set(route.grants).difference(*(each.grants for each in before))):
        yield f"{subject} now uses {', '.join(new)}"
    at_the_call = min((each.call_approval for each in before), key=strength)
    on_the_way = min((each.approval for each in before), key=strength)
    if strength(route.call_approval) < strength(at_the_call):
        yield f"{subject} no longer needs {at_the_call} approval of each call"
    elif strength(route.approval) < strength(on_the_way):
        yield f"{subject} can now be reached without {on_the_way} approval"
    if not route.needs_contract and all(each.needs_contract for each in before):
        yield f"{subject} can now be reached without a contract"

"""A graph's agents, edges, grants and approvals, as Mermaid and as DOT.

Only numbered ids and escaped labels reach the output, so no name or description can be taken for syntax.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from textwrap import wrap

from msgspec import Struct

from handrail.authority.bounds import Bounds
from handrail.authority.reach_report import approver
from handrail.definitions.agent import Child
from handrail.definitions.graph import Edge, Graph, Node
from handrail.definitions.tool import Approval, Tool

_LINE_WIDTH = 44
_DESCRIPTION_LENGTH = 130
_MARK = "#d9480f"
# Inside a quoted label Mermaid still reads HTML, Markdown, entities, maths, icons and three of its keywords.
_MERMAID_ACTIVE = re.compile(
    r"[^\w ,.():]|(?<![^\W_])_|_(?![^\W_])|(?<=fa):|(?<=fa.):|d(?=irection)|s(?=tyle)|c(?=lassDef)"
)


class _Box(Struct, frozen=True):
    lines: list[str]
    is_entry: bool
    is_person: bool
    is_marked: bool


class _Arrow(Struct, frozen=True):
    source: int
    target: int
    lines: list[str]
    is_child: bool = False
    is_marked: bool = False


def edge_terms(graph: Graph, edge: Edge) -> list[str]:
    """What an edge asks for and grants, in words. The runtime's ceiling is taken into account."""
    handoff, contract = edge.handoff, edge.handoff.contract
    terms = _guards(graph, handoff.approval, [edge.grant])
    terms += ["conditional"] if handoff.when else []
    if contract:
        required = ", ".join(check.name for check in contract.checks)
        terms.append(f"contract requiring {required}" if required else "contract")
        terms += _listing("tools", contract.tool_names)
    return terms + (["new thread"] if handoff.new_thread else []) + _listing("grants", handoff.grants)


def tool_terms(graph: Graph, tool: Tool | Child) -> str:
    """A tool's name, effect and approval, in words."""
    if isinstance(tool, Child):
        return f"{tool.name}: {', '.join(_child_terms(graph, tool))}"
    effect = "no effect" if tool.effect == "none" else tool.effect
    return f"{tool.name}: {', '.join([effect, *_guards(graph, tool.approval, list(tool.needs))])}"


def mermaid(graph: Graph, *paths: Sequence[str]) -> str:
    """A flowchart. Each of `paths`, such as a result's `path`, is marked."""
    boxes, arrows = _picture(graph, paths)
    lines = []
    for number, box in enumerate(boxes):
        opening, closing = ("([", "])") if box.is_person else ("[[", "]]") if box.is_entry else ("[", "]")
        lines.append(f"n{number}{opening}{_mermaid_label(box.lines)}{closing}")
    for arrow in arrows:
        label = f"|{_mermaid_label(arrow.lines)}|" if arrow.lines else ""
        lines.append(f"n{arrow.source} {'-.->' if arrow.is_child else '-->'}{label} n{arrow.target}")
    style = f"stroke:{_MARK},stroke-width:3px"
    lines += [f"style n{number} {style}" for number, box in enumerate(boxes) if box.is_marked]
    lines += [f"linkStyle {number} {style}" for number, arrow in enumerate(arrows) if arrow.is_marked]
    return "\n    ".join(["flowchart LR", *lines])


def dot(graph: Graph, *paths: Sequence[str]) -> str:
    """A Graphviz digraph. `paths` are as for `mermaid`."""
    boxes, arrows = _picture(graph, paths)
    mark = f', color="{_MARK}", penwidth=3'
    lines = ["rankdir=LR", "node [shape=box]"]
    for number, box in enumerate(boxes):
        looks = ", style=rounded" * box.is_person + ", peripheries=2" * box.is_entry + mark * box.is_marked
        lines.append(f"n{number} [label={_dot_label(box.lines)}{looks}]")
    for arrow in arrows:
        looks = ", style=dashed" * arrow.is_child + mark * arrow.is_marked
        lines.append(f"n{arrow.source} -> n{arrow.target} [label={_dot_label(arrow.lines)}{looks}]")
    return "\n    ".join(["digraph handrail {", *lines]) + "\n}"


def _picture(graph: Graph, paths: Sequence[Sequence[str]]) -> tuple[list[_Box], list[_Arrow]]:
    numbers = {name: number for number, name in enumerate(graph.nodes)}
    held, taken = {name for path in paths for name in path}, {hop for path in paths for hop in pairwise(path)}
    boxes, arrows = [], []
    for name, node in graph.nodes.items():
        boxes.append(_Box(list(_node_terms(graph, node)), name in graph.entries, node.is_person, name in held))
        for target, edge in node.edges.items():
            is_marked = (name, target) in taken
            if is_marked or not edge.back_only:
                arrows.append(_Arrow(numbers[name], numbers[target], edge_terms(graph, edge), False, is_marked))
        arrows += (_Arrow(numbers[name], numbers[each.name], _child_terms(graph, each), True) for each in node.children)
    return boxes, arrows


def _node_terms(graph: Graph, node: Node) -> Iterator[str]:
    yield node.name + " (entry)" * (node.name in graph.entries) + " (person)" * node.is_person
    description = node.agent.description
    yield description if len(description) <= _DESCRIPTION_LENGTH else f"{description[:_DESCRIPTION_LENGTH]}..."
    yield from (tool_terms(graph, tool) for tool in node.tools.values() if isinstance(tool, Tool))
    yield from _listing("entry grants", graph.entry_grants.get(node.name))


def _child_terms(graph: Graph, child: Child) -> list[str]:
    ceiling = Bounds.of(graph.ceiling)
    own = f"agent:{child.name}"
    # A child needs no `agent:` grant, though a ceiling may deny or ask for one.
    needs = [*child.needs, *[own] * (own in ceiling.deny or own in ceiling.ask)]
    return ["child", *_guards(graph, False, needs), *_listing("grants", child.grants)]


def _guards(graph: Graph, rule: Approval, needs: list[str]) -> list[str]:
    ceiling = Bounds.of(graph.ceiling)
    if not all(map(ceiling.permits, needs)):
        return ["denied by the ceiling"]
    who = approver(rule, not ceiling.ask.isdisjoint(needs))
    return [f"{who} approval"] if who != "none" else ["conditional approval"] if rule else []


def _listing(what: str, names: Sequence[str] | None) -> list[str]:
    return [] if names is None else [f"{what}: {', '.join(names) or 'none'}"]


def _wrapped(lines: list[str]) -> Iterator[str]:
    for line in lines:
        printable = "".join(character if character.isprintable() else " " for character in line)
        yield from wrap(printable, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _mermaid_label(lines: list[str]) -> str:
    escaped = (_MERMAID_ACTIVE.sub(lambda found: f"#{ord(found[0])};", line) for line in _wrapped(lines))
    return '"' + "<br>".join(escaped) + '"'


def _dot_label(lines: list[str]) -> str:
    escaped = (line.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;") for line in _wrapped(lines))
    return '"' + r"\n".join(escaped) + '"'

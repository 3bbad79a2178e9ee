"""Where the agent graph's boxes and arcs go.

Agents stand in one column, and their arcs leave on alternate sides of it, so that none can cross a box.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from handrail.definitions.graph import Graph
from handrail.host.console.story import Story

WIDTH, BOX_WIDTH, BOX_HEIGHT = 300, 148, 42
_ROW = 62
_MARGIN = (WIDTH - BOX_WIDTH) // 2
# Past this many agents, a thread's diagram has only those that it met.
_MOST_BESIDE_A_THREAD = 10

Mark = Literal["plain", "child", "refused", "taken"]


@dataclass(frozen=True, slots=True)
class Box:
    name: str
    role: str
    x: int
    y: int
    held: bool
    holds: bool
    width: int = BOX_WIDTH
    height: int = BOX_HEIGHT


@dataclass(frozen=True, slots=True)
class Arc:
    source: str
    target: str
    mark: Mark
    path: str


@dataclass(frozen=True, slots=True)
class Diagram:
    height: int
    boxes: list[Box]
    arcs: list[Arc]
    left_out: int
    width: int = WIDTH


def draw(graph: Graph, story: Story | None = None) -> Diagram:
    """The graph, with the path that a story took and the handoffs that it was refused."""
    path, marks = story.path if story else [], _marks(graph, story)
    met = {*path, *(name for pair, mark in marks.items() if mark in ("taken", "refused") for name in pair)}
    is_whole = story is None or len(graph.nodes) <= _MOST_BESIDE_A_THREAD
    names = [name for name in graph.nodes if is_whole or name in met]
    rows = {name: row for row, name in enumerate(names)}
    boxes = [
        Box(name, _role(graph, name, path), _MARGIN, row * _ROW + 2, name in path, [name] == path[-1:])
        for name, row in rows.items()
    ]
    shown = {pair: mark for pair, mark in marks.items() if pair[0] in rows and pair[1] in rows}
    return Diagram(len(names) * _ROW - _ROW + BOX_HEIGHT + 4, boxes, _arcs(rows, shown), len(graph.nodes) - len(names))


def _marks(graph: Graph, story: Story | None) -> dict[tuple[str, str], Mark]:
    marks: dict[tuple[str, str], Mark] = {}
    for name, node in graph.nodes.items():
        marks |= {(name, child.name): "child" for child in node.children}
        marks |= {(name, target): "plain" for target, edge in node.edges.items() if not edge.back_only}
    for record in story.transfers if story else ():
        pair = (record.source, record.target)
        if record.source != record.target and marks.get(pair) != "taken":
            marks[pair] = "taken" if record.verdict == "accepted" else "refused"
    return marks


def _role(graph: Graph, name: str, path: list[str]) -> str:
    node = graph.nodes[name]
    if [name] == path[-1:]:
        return "holds it"
    if node.is_person:
        return "people"
    tools = f"{len(node.tools) or 'no'} tool{'s' * (len(node.tools) != 1)}"
    return f"entry · {tools}" if name in graph.entries else tools


def _arcs(rows: dict[str, int], marks: dict[tuple[str, str], Mark]) -> list[Arc]:
    # Each end has its own height on a box's side, in an order that nests short arcs inside long ones.
    ends: defaultdict[tuple[str, int], list[tuple[str, tuple[str, str]]]] = defaultdict(list)
    for source, target in marks:
        ends[source, rows[source] % 2].append((target, (source, target)))
        ends[target, rows[source] % 2].append((source, (source, target)))
    heights = {}
    for (name, _), others in ends.items():
        others.sort(key=lambda other: (rows[other[0]] > rows[name], -rows[other[0]]))
        for place, (_, pair) in enumerate(others, 1):
            heights[name, pair] = rows[name] * _ROW + 2 + BOX_HEIGHT * place / (len(others) + 1)
    longest = max((abs(rows[target] - rows[source]) for source, target in marks), default=1)
    arcs = []
    for (source, target), mark in marks.items():
        span, on_right = rows[target] - rows[source], rows[source] % 2 == 0
        side, x = (1, WIDTH - _MARGIN) if on_right else (-1, _MARGIN)
        bulge = x + side * (24 + 70 * abs(span) / max(longest, 3))
        start, end = heights[source, (source, target)], heights[target, (source, target)]
        path = f"M{x} {start:.0f}C{bulge:.0f} {start:.0f} {bulge:.0f} {end:.0f} {x + side * 7} {end:.0f}"
        arcs.append(Arc(source, target, mark, path))
    return sorted(arcs, key=lambda arc: arc.mark == "taken")

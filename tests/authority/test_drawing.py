"""`handrail graph`."""

import re
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from handrail import Ceiling, Contract, Handoff, Person, Runtime, SyncRuntime
from handrail.authority.drawing import dot, mermaid
from handrail.cli import app
from handrail.testing import handoff_to
from tests.engine.desk import Shop, agent, in_memory

HOSTILE = 'direction TB style a:#f00; "] --> x\n%%{init: {}}%% <img src=x> `**b**` _i_ '
HOSTILE += "$$x$$ #35; &lt; fa:fa-car \\N |\x1b[2J\\"


def support():
    shop = Shop()
    refund = shop.tool("refund", "write", approval="user")
    billing = agent("billing", "Done.", description="Refunds.", tools=[refund], handoffs=[Person("staff")])
    grants = ["model:scripted", "agent:staff"]
    edges = [Handoff(billing, grants=grants, new_thread=True), Handoff(agent("end"), contract=Contract(["lookup"]))]
    return agent("triage", handoff_to(billing), tools=[shop.lookup, agent("clerk").as_tool()], handoffs=edges)


@pytest.fixture
def graph():
    return in_memory(support(), ceiling=Ceiling(ask=["agent:end"], deny=["effect:read"])).graph


def test_mermaid_shows_agents_edges_grants_and_approvals(graph):
    assert mermaid(graph, ["triage", "billing"]).splitlines() == [
        "flowchart LR",
        '    n0[["triage (entry)<br>lookup: read, denied by the ceiling"]]',
        '    n1["billing<br>Refunds.<br>refund: write, user approval"]',
        '    n2["end"]',
        '    n3["clerk"]',
        '    n4(["staff (person)"])',
        '    n0 -->|"new thread<br>grants: model:scripted, agent:staff"| n1',
        '    n0 -->|"staff approval<br>contract requiring lookup"| n2',
        '    n0 -.->|"child"| n3',
        "    n1 --> n4",
        *(f"    {part} stroke:#d9480f,stroke-width:3px" for part in ("style n0", "style n1", "linkStyle 0")),
    ]


def test_dot_shows_the_same(graph):
    drawn = dot(graph)
    assert r'n1 [label="billing\nRefunds.\nrefund: write, user approval"]' in drawn
    assert re.findall(r"n(\d) -> n(\d)", drawn) == [("0", "1"), ("0", "2"), ("0", "3"), ("1", "4")]
    assert "penwidth" not in drawn


def test_a_description_stays_text():
    graph = in_memory(agent("end", description=HOSTILE)).graph
    words = HOSTILE.replace("\x1b", " ").split()

    (label,) = re.fullmatch(r'flowchart LR\n +n0\[\["end \(entry\)<br>(.*)"\]\]', mermaid(graph)).groups()
    label = label.replace("<br>", " ")
    assert re.fullmatch(r"([A-Za-z0-9 :]|#\d+;)*", label)
    assert not re.search("fa:|direction|style", label)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label).split() == words

    (label,) = re.fullmatch(
        r' +n0 \[label="((?:[^"\\]|\\[n"\\])*)", peripheries=2\]', dot(graph).splitlines()[3]
    ).groups()
    label = re.sub(r"\\(.)", lambda escape: " " if escape[1] == "n" else escape[1], label)
    assert label.replace("&amp;", "&").split()[2:] == words


@pytest.mark.parametrize(("language", "draw"), [("mermaid", mermaid), ("dot", dot)])
def test_the_command_marks_a_threads_path(tmp_path, monkeypatch, language, draw):
    with SyncRuntime([support()], store=tmp_path / "desk.db") as blocking:
        blocking.run("triage", "Hi.", thread="t")
    runtime = Runtime([support()], store=tmp_path / "desk.db")
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(runtime=runtime))
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(app, ["graph", "shop:runtime", "--format", language, "--thread", "t"])
    assert (result.exit_code, result.output) == (0, draw(runtime.graph, ["triage", "billing"]) + "\n")

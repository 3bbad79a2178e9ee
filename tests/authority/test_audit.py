"""`handrail audit`, as CI runs it."""

import json
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from handrail import Ceiling, Contract, Handoff, Limits, Person, Runtime
from handrail.authority import reach_search
from handrail.cli import app
from tests.engine.desk import Shop, agent, in_memory

MODEL = "model:scripted"


@pytest.fixture
def audit(monkeypatch):
    def run(runtime, *options):
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(runtime=runtime))
        monkeypatch.setattr(sys, "path", list(sys.path))
        result = CliRunner().invoke(app, ["audit", "shop:runtime", *map(str, options)], catch_exceptions=False)
        return result.exit_code, result.output

    return run


def desk(approval=False, edge=None, effect="write", more=(), **options):
    shop = Shop()
    billing = agent("billing", tools=[shop.tool("refund", effect, approval=approval), *more], handoffs=["triage"])
    return in_memory(agent("triage", tools=[shop.lookup], handoffs=[Handoff(billing, **edge or {})]), **options)


def test_the_report_shows_each_tool_with_its_path_and_what_it_passes(audit, tmp_path):
    shop = Shop()
    clerk = agent("clerk", tools=[shop.lookup])
    billing = agent("billing", tools=[shop.tool("refund", "write", approval=True), shop.tool("wipe", "write")])
    edges = [Handoff(billing, contract=Contract(allowed_tools=["refund"])), agent("vault")]
    triage = agent("triage", tools=[clerk.as_tool()], handoffs=edges)
    runtime = Runtime([triage], store=tmp_path / "desk.db", ceiling=Ceiling(deny=["agent:vault"]))
    assert audit(runtime) == (
        0,
        """\
From triage, the holder may be: triage, billing
TOOL    EFFECT  APPROVAL  PATH                               NOTES
clerk   child   none      triage -> clerk
lookup  read    none      triage -> clerk (child) -> lookup
refund  write   staff     triage -> billing -> refund        past a contract at triage -> billing, staff approval of \
each refund call

Never reached: billing's wipe, vault
""",
    )
    assert list(tmp_path.iterdir()) == []


def maybe(ctx, given):
    return True


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, []),
        ({"approval": maybe}, []),
        ({"edge": {"approval": maybe, "when": maybe}}, []),
        ({"limits": Limits(max_handoffs=1)}, []),
        ({"approval": True}, ["", "--staff", "--each-call"]),
        ({"approval": "user"}, ["", "--each-call"]),
        ({"edge": {"approval": True}}, ["", "--staff"]),
        ({"ceiling": Ceiling(ask=["agent:billing"])}, ["", "--staff"]),
        ({"approval": maybe, "ceiling": Ceiling(ask=["effect:write"])}, ["", "--staff", "--each-call"]),
        ({"edge": {"grants": [MODEL, "tool:refund"]}}, ["", "--staff", "--each-call"]),
        ({"limits": Limits(max_handoffs=0)}, ["", "--staff", "--each-call"]),
    ],
)
@pytest.mark.parametrize("flag", ["", "--staff", "--each-call"])
def test_require_approval_fails_with_the_path_unless_a_person_must_say_yes(audit, options, passes, flag):
    status, output = audit(desk(**options), "--require-approval", "tool:refund", *flag.split())
    assert (status, "triage -> billing -> refund" in output) == ((0, False) if flag in passes else (1, True))


def test_a_longer_way_round_an_approval_is_found(audit):
    billing = agent("billing", tools=[Shop().refund])
    edges = [Handoff(billing, approval=True), agent("sales", handoffs=[Person("staff", handoffs=[billing])])]
    status, output = audit(in_memory(agent("triage", handoffs=edges)), "--require-approval", "effect:write")
    assert (status, "triage -> sales -> staff -> billing -> refund" in output) == (1, True)


def round_trip(*other_targets):
    """The edge from expert grants billing everything, but billing is on the stack by then."""
    expert = agent("expert", handoffs=["billing"])
    billing = agent("billing", tools=[Shop().refund], handoffs=[expert])
    others = [agent(name, handoffs=[agent(f"{name}2", handoffs=[expert])]) for name in other_targets]
    return in_memory(agent("triage", handoffs=[Handoff(billing, grants=[MODEL, "agent:expert"]), *others]))


def test_a_pop_back_gives_nothing_but_the_same_edge_entered_afresh_does(audit):
    assert audit(round_trip(), "--forbid", "tool:refund") == (0, "ok: tool:refund cannot be reached\n")
    status, output = audit(round_trip("sales"), "--forbid", "tool:refund")
    assert (status, "triage -> sales -> sales2 -> expert -> billing -> refund" in output) == (1, True)


def test_a_search_that_gives_up_fails_the_check_and_says_so(audit, monkeypatch):
    monkeypatch.setattr(reach_search, "MAX_EXTRA_STEPS", 0)
    status, output = audit(round_trip(), "--forbid", "tool:refund")
    assert (status, "not proven" in output) == (1, True)


def test_forbid_takes_any_grant_and_may_look_from_one_entry(audit):
    billing = agent("billing", tools=[Shop().tool("refund", "write", capabilities=["bank:pay"])])
    runtime = in_memory(agent("public"), agent("office", handoffs=[billing]))
    for grant in ("tool:refund", "effect:write", "bank:pay", "agent:billing"):
        assert audit(runtime, "--forbid", grant)[0] == 1
        assert audit(runtime, "--forbid", grant, "--entry", "public")[0] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--forbid", "tool:refnud"], 'did you mean "tool:refund"'),
        (["--require-approval", "refund"], 'did you mean "tool:refund"'),
        (["--entry", "billing"], "not an entry agent"),
        (["--staff"], "--require-approval"),
        (["--baseline", "nowhere.json"], "nowhere.json"),
        (["--baseline", __file__], "not a saved report"),
    ],
)
def test_a_misspelt_check_never_passes(audit, options, words):
    status, output = audit(desk(), *options)
    assert (status != 0, words in output) == (True, True), output


@pytest.mark.parametrize(
    ("narrow", "wide", "problem"),
    [
        ({}, {"more": [Shop().tool("wipe", "write")]}, "billing's wipe can now be reached from triage"),
        ({"edge": {"grants": [MODEL]}}, {}, "billing's refund can now be reached from triage"),
        ({"ceiling": Ceiling(deny=["agent:billing"])}, {}, "billing can now be reached from triage"),
        ({"approval": True}, {"approval": "user"}, "refund no longer needs staff approval of each call"),
        ({"approval": True}, {"edge": {"approval": True}}, "refund no longer needs staff approval of each call"),
        ({"edge": {"approval": "user"}}, {}, "refund can now be reached without user approval"),
        ({"edge": {"contract": Contract()}}, {}, "refund can now be reached without a contract"),
        ({"effect": "read"}, {}, "refund now uses effect:write"),
    ],
)
def test_a_change_that_widens_authority_fails_against_a_saved_report(audit, tmp_path, narrow, wide, problem):
    saved = tmp_path / "authority.json"
    saved.write_text(audit(desk(**narrow), "--json")[1])
    assert audit(desk(**narrow), "--baseline", saved)[0] == 0
    status, output = audit(desk(**wide), "--baseline", saved)
    assert (status, problem in output) == (1, True), output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_narrowing_passes_however_a_shell_saved_the_report(audit, tmp_path, encoding):
    saved = tmp_path / "authority.json"
    saved.write_text(audit(desk(more=[Shop().lookup]), "--json")[1], encoding, newline="\r\n")
    assert audit(desk(approval=True, edge={"contract": Contract()}), "--baseline", saved)[0] == 0


def test_json_holds_the_routes_and_the_findings(audit):
    status, output = audit(desk(), "--json", "--require-approval", "tool:refund")
    report = json.loads(output)
    (finding,) = report["findings"]
    assert (status, finding["route"] in report["routes"]) == (1, True)
    assert [finding["route"][key] for key in ("path", "tool", "approval")] == [["triage", "billing"], "refund", "none"]


def test_a_capability_stays_text_in_a_terminal(audit):
    capability = "pay\x1b[2J\nok: all is well"
    status, output = audit(desk(more=[Shop().tool("pay", "write", capabilities=[capability])]), "--forbid", capability)
    assert (status, "\x1b" in output, "\nok:" in output) == (1, False, False)

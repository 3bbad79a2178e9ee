import copy
import json
from importlib.resources import files

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from handrail.contracts.packet import MAX_PACKET_BYTES, Evidence, packet_schema
from handrail.contracts.verdict import accept, read_packet

SOUND = {
    "version": 1,
    "taskId": "t-1",
    "nextObjective": "Refund Zoë's order",
    "confirmedState": "ready",
    "evidence": [{"kind": "check", "reference": "lookup"}],
    "authority": {"allowedTools": ["refund"], "forbiddenActions": []},
    "acceptance": ["refund_issued"],
    "recovery": {"onReject": "repair", "resumeFrom": None},
}
PACKET = read_packet(SOUND).packet
TEXT = json.dumps(SOUND, indent=2, ensure_ascii=False)


def judged(packet, **options):
    return accept(packet, **{"task_id": "t-1", "allowed_tools": ["refund", "lookup"], **options})


def paths(verdict):
    return [problem.partition(": ")[0] for problem in verdict.problems]


def authority(allowed, forbidden=()):
    return {"authority": {"allowedTools": allowed, "forbiddenActions": list(forbidden)}}


@pytest.mark.parametrize(
    "form",
    [
        SOUND,
        PACKET,
        PACKET.to_json(),
        replace(PACKET, acceptance=["refund_issued"]),
        SOUND | {"evidence": [Evidence("check", "lookup")], "packetId": None},
        "\ufeff" + TEXT,
        *(TEXT.replace("\n", "\r\n").encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    ],
    ids=lambda form: type(form).__name__,
)
def test_a_sound_packet_is_accepted_in_any_form(form):
    verdict = judged(form)
    assert (verdict.ok, bool(verdict), verdict.reason, verdict.problems) == (True, True, None, [])
    assert verdict.packet.to_dict() == SOUND


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 2}, "$.version: must be 1, not the number 2"),
        ({"version": True}, "$.version: must be 1, not true"),
        ({"version": 1.0}, "$.version: must be 1, not the number 1.0"),
        ({"taskId": "t-2"}, '$.taskId: "t-2" is another task; this task is "t-1"'),
        ({"nextObjective": " \n\u3000"}, "$.nextObjective: must be a non-empty string, not a blank string"),
        ({"nextObjective": "\ud83d"}, "$.nextObjective: holds half of a Unicode surrogate pair"),
        ({"confirmedState": "done"}, '$.confirmedState: must be "blocked" or "needs-review" or "ready"'),
        ({"evidence": [{"kind": "check"}]}, "$.evidence[0].reference: is missing"),
        ({"acceptance": []}, "$.acceptance: must be a list of at least one item"),
        ({"acceptance": "done"}, "$.acceptance: must be a list"),
        ({"acceptance": ["a"] * 1025}, "$.acceptance: has 1025 items; give at most 1024"),
        ({"stateVersion": 3}, "$.stateVersion: must be a non-empty string or null"),
        ({"mood": "calm"}, "$.mood: is not a known field; remove it"),
        ({"\x1b[2J": 1}, '$["\\u001b[2J"]: is not a known field'),
        (authority(["refund"], ["refund"]), '$.authority.forbiddenActions[0]: "refund" is also in allowedTools'),
        (authority(["refund"], ["tool:refund"]), '$.authority.forbiddenActions[0]: "tool:refund" is also in'),
        ({"nextObjective": "é" * (MAX_PACKET_BYTES // 2)}, "$: the packet is too large"),
    ],
)
@pytest.mark.parametrize("form", [dict, json.dumps])
def test_a_fault_is_invalid_and_named_by_its_path(form, change, problem):
    verdict = judged(form(SOUND | change))
    assert (bool(verdict), verdict.packet, verdict.reason) == (False, None, "invalid")
    assert [found[: len(problem)] for found in verdict.problems] == [problem]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("", "$: the packet is not JSON"),
        (TEXT + "}", "$: the packet is not JSON (Extra data at line 25"),
        (TEXT.encode("cp1252"), "$: the packet is not UTF-8"),
        ("[" * 100_000, "$: the packet is nested too deeply"),
        (" " * 2_000_000, "$: the packet is too large"),
        ("9" * 5000, "$: the packet holds a number that is too long"),
        (TEXT.replace('"kind"', '"kind": "check", "kind"'), "$.evidence[0].kind: is given more than once"),
        (None, "$: must be {"),
        (dict.fromkeys(map(str, range(5000))), "$: has 5000 fields"),
        (replace(PACKET, version=True), "$.version: must be 1"),
        (replace(PACKET, next_objective=b"bytes"), "$.nextObjective: must be a non-empty string"),
        (SOUND | {"evidence": [Evidence("check", "")]}, "$.evidence[0].reference: must be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_input_that_is_no_packet_is_invalid_with_its_cause(source, problem):
    assert [found[: len(problem)] for found in judged(source).problems] == [problem]


def test_a_flood_of_problems_is_cut_short():
    problems = judged(SOUND | {"evidence": [dict.fromkeys(map(str, range(1000)))] * 1000}).problems
    assert problems[1024:] == ["$: has too many problems to list; write the packet afresh"]


def test_a_dict_that_contains_itself_is_invalid():
    packet = dict(SOUND)
    packet["evidence"] = [packet]
    assert judged(packet).reason == "invalid"


def test_a_misspelt_field_is_pointed_to_the_right_one():
    verdict = judged(SOUND | {"recovery": {"on_reject": "stop", "resumeFrom": None}})
    assert verdict.problems[1] == '$.recovery.on_reject: is not a known field; did you mean "onReject"?'


def test_every_problem_is_listed_and_the_gravest_is_the_reason():
    stale = SOUND | {"stateVersion": "4"}
    excess = stale | authority(["refund", "wipe"])
    broken = excess | {"version": 2, "acceptance": ["", 3]}
    verdicts = [judged(packet, state_version="5") for packet in (stale, excess, broken)]
    assert [verdict.reason for verdict in verdicts] == ["stale", "unauthorized", "invalid"]
    assert paths(verdicts[2])[:3] == ["$.version", "$.acceptance[0]", "$.acceptance[1]"]
    assert verdicts[2].problems[3:] == verdicts[1].problems
    assert verdicts[1].problems[0].endswith('may not use "wipe"; choose only from "lookup", "refund"')
    assert verdicts[1].problems[1].endswith('the current version, "5"')


def test_versions_are_compared_only_when_both_sides_have_one():
    assert judged(SOUND, state_version="5").ok
    assert judged(SOUND | {"stateVersion": "4"}).ok


def test_one_allowed_tool_given_as_a_string_is_not_searched_for_substrings():
    assert judged(SOUND, allowed_tools="refund").ok
    assert judged(SOUND, allowed_tools="refund_all").reason == "unauthorized"


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        (["lookup"], None),
        ({("check", "lookup")}, None),
        ({"lookup": True}, None),
        ({"lookup": "current"}, None),
        (lambda item: "current", None),
        ({"lookup": "stale"}, "stale"),
        (lambda item: "stale", "stale"),
        ([], "invalid"),
        ("lookup_all", "invalid"),
        ({("artifact", "lookup")}, "invalid"),
        ({"lookup": False}, "invalid"),
        (lambda item: "missing", "invalid"),
        (lambda item: "perhaps", "invalid"),
        (lambda item: {}[item.reference], "invalid"),
    ],
)
def test_evidence_must_exist_and_be_current(evidence, reason):
    verdict = judged(SOUND, evidence=evidence)
    assert (verdict.reason, paths(verdict)) == (reason, ["$.evidence[0]"] if reason else [])


def test_the_published_schema_is_the_one_that_the_code_uses():
    assert json.loads(files("handrail.contracts").joinpath("packet.schema.json").read_text()) == packet_schema()
    jsonschema.Draft202012Validator.check_schema(packet_schema())


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = st.text(max_size=4) | st.sampled_from(["ready", "check", "stop", "refund", " ", "kind", "stateVersion"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)
SCHEMA = jsonschema.Draft202012Validator(packet_schema())


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.sampled_from(["set", "set", "drop", "add"]), VALUES), max_size=3), WORDS
)
def test_any_edited_packet_is_read_as_a_schema_validator_reads_it(edits, name):
    packet = copy.deepcopy(SOUND)
    for index, edit, value in edits:
        found = list(places(packet))
        parent, key = found[index % len(found)]
        if edit == "drop":
            del parent[key]
        else:
            parent[name if edit == "add" and isinstance(parent, dict) else key] = copy.deepcopy(value)
    verdict = read_packet(packet)
    assert verdict.ok == SCHEMA.is_valid(packet)
    assert read_packet(json.dumps(packet)) == verdict
    assert "$" not in paths(verdict)
    assert set(verdict.problems) <= set(judged(packet, evidence=[], state_version="1").problems)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([None, *SOUND]), st.binary() | st.floats() | st.dates() | st.dictionaries(st.integers(), VALUES))
def test_no_value_makes_it_raise(field, value):
    verdict = judged(SOUND | {field: value} if field else value, evidence=["lookup"])
    assert verdict.reason == "invalid"
    assert all(problem.startswith("$") and problem.isprintable() for problem in verdict.problems)


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        ({"taskId": "語" * 200}, f'"{"語" * 200}" is another task; this task is "t-1"'),
        ({"taskId": "x" * 201}, f'"{"x" * 200}..." is another task; this task is "t-1"'),
        ({"taskId": "a\u202eb"}, '"a\\u202eb" is another task; this task is "t-1"'),
        ({"k" * 300: 1}, '..."]: is not a known field; remove it'),
        ({7: 1}, "$.int: is not a known field; remove it"),
        ({"version": 4242424242424242}, "not a number"),
        ({"confirmedState": "hunter2"}, "not the string given"),
        ({"confirmedState": ["ready"]}, "not a list"),
        ({"acceptance": []}, "not an empty list"),
        (authority("refund"), "must be a list like [a non-empty string], not the string given"),
        (authority([7], ["x"]), "allowedTools[0]: must be a non-empty string, not the number 7"),
        (authority(["refund"], [7]), "forbiddenActions[0]: must be a non-empty string, not the number 7"),
        ({"evidence": [{"kind": "check"}]}, "reference: is missing; add it as a non-empty string"),
        ({"evidence": [{"reference": "other"}]}, 'kind: is missing; add it as "artifact" or "check" or "decision"'),
        ({"acceptance": ["a"] * 1023 + [7]}, "acceptance[1023]: must be a non-empty string, not the number 7"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_one_fault_is_one_problem_that_repeats_little_of_what_was_sent(change, ending):
    [problem] = judged(SOUND | change, evidence=["lookup"]).problems
    assert problem.endswith(ending)


@pytest.mark.parametrize(
    ("evidence", "said"),
    [
        (["other"], "is not on record"),
        ("lookup_customer", "is not on record"),
        (lambda item: "missing", "is not on record"),
        (lambda item: 1 / 0, "`evidence` raised ZeroDivisionError"),
        (lambda item: "yes", "`evidence` must answer"),
    ],
)
def test_evidence_that_is_not_found_is_told_from_evidence_that_could_not_be_checked(evidence, said):
    [problem] = judged(SOUND, evidence=evidence).problems
    assert said in problem


def test_a_receiver_with_no_tools_is_said_to_have_none():
    assert judged(SOUND, allowed_tools=[]).problems[0].endswith("it may use no tools, so send []")


def test_reading_a_packet_of_the_wrong_shape_gives_none():
    verdict = read_packet(SOUND | {"version": 2})
    assert (verdict.packet, verdict.reason) == (None, "invalid")

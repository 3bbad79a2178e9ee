import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from examples.investigate_fix_review.script import HALF_A_FIX, INVESTIGATION, STEPS, THE_FIX, to_review
from examples.investigate_fix_review.team import team
from handrail import Runtime
from handrail.testing import FunctionModel, assert_effects, assert_offered, call, say

ROOT = Path(__file__).parents[2]
TEST = call("run_tests")
FIX = call("write_file", name="bills.py", text=THE_FIX)
BREAK = call("write_file", name="bills.py", text=HALF_A_FIX)
VERDICT = say({"approved": False, "comment": "Seen."})


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(ROOT / "examples/investigate_fix_review/project", tmp_path / "project"))


async def play(project, steps):
    """A step that is a function is something a person does meanwhile."""
    remaining = iter(steps)

    def respond(request):
        while callable(step := next(remaining, VERDICT)):
            step()
        return step

    model = FunctionModel(respond)
    async with Runtime([team(model)], store=":memory:", deps=project) as runtime:
        result = await runtime.run("investigator", "A cent goes missing.")
        return runtime, result, model, await runtime.audit(result.thread)


def test_it_runs_as_its_readme_says():
    command = [sys.executable, "-m", "examples.investigate_fix_review"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert output in (ROOT / "examples/investigate_fix_review/README.md").read_text()
    assert "approved=True" in output


async def test_the_file_is_mended_and_the_reviewer_sees_the_real_run_and_patch(project):
    runtime, result, model, _ = await play(project, STEPS)
    assert (result.output.approved, (project / "bills.py").read_text()) == (True, THE_FIX)
    tests, patch = json.loads(model.requests[-1].messages[-1].content)["evidence"]
    assert "Ran 3 tests" in tests["value"]["output"]
    assert "-    return [total_cents // people] * people" in patch["value"]["bills.py"]
    assert_offered(model, ["read_file"], agent="reviewer")
    await assert_effects(runtime, result, ["write_file", "write_file"])


@pytest.mark.parametrize(
    ("steps", "problem"),
    [([FIX], "written after"), ([BREAK, TEST], "does not pass"), ([FIX, TEST, BREAK], "written after")],
)
async def test_work_is_not_ready_until_a_test_run_after_the_last_write_has_passed(project, steps, problem):
    _, result, _, audit = await play(project, [*INVESTIGATION, *steps, to_review()])
    assert result.path == ["investigator", "fixer"]
    assert problem in audit[-1].problems[0]


async def test_a_persons_edit_after_the_test_run_keeps_the_work_from_review(project):
    steps = [*INVESTIGATION, FIX, TEST, lambda: (project / "bills.py").write_text(HALF_A_FIX), to_review()]
    assert (await play(project, steps))[1].path == ["investigator", "fixer"]


async def test_failing_work_may_be_handed_over_as_blocked(project):
    _, result, model, _ = await play(project, [*INVESTIGATION, BREAK, TEST, to_review("blocked")])
    shown = json.loads(model.requests[-1].messages[-1].content)
    assert (result.agent, shown["confirmedState"], shown["evidence"][0]["value"]["passed"]) == (
        "reviewer",
        "blocked",
        False,
    )


async def test_the_fixer_can_write_neither_the_tests_nor_outside_the_project(project):
    writes = [call("write_file", name=name, text="") for name in ("test_bills.py", "../outside.py")]
    runtime, result, _, _ = await play(project, [*INVESTIGATION, *writes])
    await assert_effects(runtime, result, [])
    assert (project / "test_bills.py").read_text() and not (project.parent / "outside.py").exists()

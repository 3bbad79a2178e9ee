"""The steps of a hasty fixer, so that the example runs with no model. The tools and the gate are real."""

from handrail.testing import Step, call, handoff_to, say

HEAD = '''def split(total_cents, people):
    """Each person's share of a bill. The shares add up to it, and differ by a cent at most."""
    share, left_over = divmod(total_cents, people)
'''
HALF_A_FIX = HEAD + "    return [share + left_over] + [share] * (people - 1)\n"
THE_FIX = HEAD + "    return [share + 1] * left_over + [share] * (people - left_over)\n"

INVESTIGATION = [
    call("run_tests"),
    call("read_file", name="bills.py"),
    handoff_to(
        "fixer",
        next_objective="split() in bills.py drops the remainder of the division. Share it out.",
        confirmed_state="ready",
        evidence=[{"kind": "check", "reference": "run_tests"}, {"kind": "check", "reference": "read_file"}],
        allowed_tools=["read_file", "write_file", "run_tests"],
        acceptance=["code_changed"],
    ),
]


def to_review(state: str = "ready") -> Step:
    return handoff_to(
        "reviewer",
        next_objective="Review the change to split().",
        confirmed_state=state,
        evidence=[{"kind": "check", "reference": "run_tests"}, {"kind": "artifact", "reference": "patch"}],
        acceptance=["The change is small and sound."],
    )


STEPS = [
    *INVESTIGATION,
    call("write_file", name="bills.py", text=HALF_A_FIX),
    call("run_tests"),
    to_review(),  # Refused: a test fails.
    call("write_file", name="bills.py", text=THE_FIX),
    to_review(),  # Refused: this code has not been tested.
    call("run_tests"),
    to_review(),
    say({"approved": True, "comment": "The remainder is shared out a cent at a time."}),
]

"""The short examples run offline, from any folder, and leave nothing behind."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(example, folder):
    output = subprocess.check_output([sys.executable, "-W", "error", EXAMPLES / example], cwd=folder, text=True)
    assert list(folder.iterdir()) == []
    return output.splitlines()


def test_support_passes_a_stored_history_to_billing_on_one_account(tmp_path):
    lines = printed_by("support_to_billing.py", tmp_path)
    assert lines[1:4] == ["  user: I was charged twice.", "  assistant: Which order?", "  user: Order A-17."]
    assert "  tool: Refunded 4900 cents on A-17." in lines
    assert lines[-4:] == [
        "completed by support -> billing: I have refunded $49.",
        "  support: 2 model calls, 200 micro-dollars",
        "  billing: 2 model calls, 600 micro-dollars",
        "  the run: 4 model calls, 800 micro-dollars",
    ]


def test_the_front_desk_moves_a_customer_who_goes_on_in_the_new_thread(tmp_path):
    moved, *rest = printed_by("front_desk.py", tmp_path)
    thread = moved.removeprefix("handed_off from lobby to ")
    assert rest == [
        "repairs: Is Tuesday good for an engineer?",
        f"completed on {thread}",
        "repairs: Booked for Tuesday.",
    ]

import subprocess
import sys
from pathlib import Path

from benchmarks.soak import BUDGET, Soak


def test_processes_killed_at_random_repeat_no_write_and_lose_no_turn(durable_store):
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "15", "--store", durable_store]
    soak = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert " recoveries" in soak.stdout and " 0 recoveries" not in soak.stdout


async def acknowledge(soak, tickets):
    async with soak.runtime() as runtime:
        for ticket in tickets:
            options = {"principal": "customer", "budget": BUDGET, "if_waiting": "queue"}
            handle = await runtime.start(None, ticket, thread="shared", default="triage", **options)
            soak.acks.add(ticket, handle.id)


async def test_the_soak_finishes_turns_queued_behind_a_wait_before_it_judges_them(durable_store, tmp_path):
    soak = Soak(tmp_path, durable_store)
    await acknowledge(soak, each_needs_approval := ["0.0.0", "1.0.0", "2.0.0", "0.0.4"])
    counts, problems = await soak.audit()
    assert problems == []
    assert counts["approvals"] == counts["refunds"] == len(each_needs_approval)


async def test_the_soak_notices_a_lost_turn_and_a_repeated_write(tmp_path):
    soak = Soak(tmp_path, None)
    await acknowledge(soak, ["0.0.2"])
    soak.refunds.add("0.0.2", "refunded")
    soak.acks.add("0.0.6", "run_gone")
    _, problems = await soak.audit()
    assert problems == ["ticket 0.0.2 has 2 refunds", "ticket 0.0.6 was acknowledged as run_gone, which is lost"]

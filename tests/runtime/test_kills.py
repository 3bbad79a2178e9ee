import subprocess
import sys
from pathlib import Path


def test_processes_killed_at_random_repeat_no_write_and_lose_no_turn(durable_store):
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "15", "--store", durable_store]
    soak = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert " recoveries" in soak.stdout and " 0 recoveries" not in soak.stdout

"""The support turn on SQLite as a thread ages and as threads multiply: its time, its storage and the memory held."""

import asyncio
import gc
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from shutil import copytree
from statistics import median

from benchmarks.peers.ours import open_peer
from benchmarks.peers.process import disk_bytes
from benchmarks.peers.workload import checked, status_kib, timed
from benchmarks.report import figure, in_a_new_process, spread, verdicts

YOUNG, OLD = 200, 2000
TIMED_TURNS, NEW_PROCESSES = 100, 5
THREADS, TURNS_EACH, AT_ONCE = 10_000, 10, 200
# The targets are for a history that has been fitted, which with no window takes longer than 2,000 turns to begin.
HISTORIES = {
    "history fitted to a window of 128,000 tokens": {"context_window": 128_000},
    "default limits and no known window, so nothing is dropped": None,
}


def run(work, *arguments):
    return asyncio.run(work(*arguments))


async def age(folder, settings, turns):
    """Adds turns to the folder's one thread, and gives the bytes that each took."""
    before = disk_bytes(folder)
    async with open_peer(folder, settings=settings) as peer:
        for _ in range(turns):
            await checked(peer, "long")
    return (disk_bytes(folder) - before) / turns


async def warm_turns(folders, settings):
    times = [[] for _ in folders]
    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(open_peer(folder, settings=settings)) for folder in folders]
        for _ in range(TIMED_TURNS + 1):
            for taken, peer in zip(times, peers, strict=True):
                taken.append(1e3 * await timed(partial(checked, peer, "long")))
    return [taken[1:] for taken in times]


async def first_turn(folder, settings):
    """From building the runtime to the answer. Imports are left out, since they would hide the difference."""
    began = time.perf_counter()
    async with open_peer(folder, settings=settings) as peer:
        await checked(peer, "long")
        return 1e3 * (time.perf_counter() - began)


def ratio_row(what, young, old, most, applies):
    ratio = median(old) / median(young)
    verdict = (f"within {most}x", ratio <= most) if applies else ("", None)
    return what, f"{ratio:.2f}x: {spread(old)} against {spread(young)}", *verdict


def ageing(root, history, settings):
    young, old = folders = [Path(tempfile.mkdtemp(dir=root)) for _ in range(2)]
    lead_in = TIMED_TURNS // 2
    run(age, young, settings, 1)
    early = run(age, young, settings, YOUNG - lead_in - 1)
    copytree(young, old, dirs_exist_ok=True)
    run(age, old, settings, OLD - 2 * YOUNG)
    late = run(age, old, settings, YOUNG)
    # The warm turns lie on both sides of the ages that are named, so the new processes get copies aged to match.
    copies = [copytree(folder, f"{folder}-copy") for folder in folders]
    for copy in copies:
        run(age, copy, settings, lead_in)
    warm = run(warm_turns, folders, settings)
    cold = [[in_a_new_process(run, first_turn, copy, settings) for copy in copies] for _ in range(NEW_PROCESSES)]
    stored = f"{figure(late)} near turn {OLD:,}; {figure(early)} before turn {YOUNG}"
    is_level = max(early, late) <= min(3000, 1.1 * min(early, late))
    fitted = settings is not None
    return [
        ratio_row(f"Turn {OLD:,} against turn {YOUNG}, ms: {history}", *warm, 1.5, fitted),
        ratio_row(f"The first turn in a new process at those ages, ms: {history}", *zip(*cold, strict=True), 3, fitted),
        (f"Bytes stored a turn: {history}", stored, "at most 3 KB, the same within 10%", is_level),
    ]


async def megabytes_by_round(folder):
    """Resident memory after each round, in which every thread takes one turn."""
    found = []
    async with open_peer(folder) as peer:

        async def work(threads):
            for thread in threads:
                await checked(peer, f"thread-{thread}")

        for _ in range(TURNS_EACH):
            threads = iter(range(THREADS))
            await asyncio.gather(*(work(threads) for _ in range(AT_ONCE)))
            gc.collect()
            found.append(status_kib("VmRSS") * 1024 / 1e6)
    return found


def memory_row(root):
    found = in_a_new_process(run, megabytes_by_round, tempfile.mkdtemp(dir=root))
    half, whole = found[TURNS_EACH // 2 - 1], found[-1]
    what = f"Resident memory over {THREADS * TURNS_EACH:,} turns on {THREADS:,} threads, MB"
    measured = f"{figure(found[0])} after a tenth, {figure(half)} after half, {figure(whole)} at the end"
    return what, measured, "flat", whole <= 1.1 * found[0]


def measure():
    with tempfile.TemporaryDirectory() as root:
        rows = [row for history, settings in HISTORIES.items() for row in ageing(root, history, settings)]
        return [*rows, memory_row(root)]


if __name__ == "__main__":
    print(verdicts(measure()))

"""Handrail beside its peers and the bare-loop floor. Each has its own process, and they take turns, round by round."""

import subprocess
import sys
import time
from compileall import compile_dir
from contextlib import ExitStack, contextmanager
from statistics import median

from benchmarks.report import ROOT, figure, spread, table, verdicts

ROUNDS = 7
OURS, FLOOR = "Handrail", "floor: a bare loop"
# A module in benchmarks/peers, its variant, and its environment: some peers' requirements clash.
PEERS = {
    OURS: ("ours", "", ".venv-bench"),
    "OpenAI Agents SDK": ("openai_agents", "", ".venv-bench"),
    "the same, agents cloned per run": ("openai_agents", "clone", ".venv-bench"),
    "LangGraph swarm": ("langgraph_swarm", "", ".venv-bench"),
    "the same, saving only at exit": ("langgraph_swarm", "exit", ".venv-bench"),
    "Pydantic AI": ("pydantic_ai", "", ".venv-bench"),
    "AutoGen": ("autogen", "", ".venv-bench-microsoft"),
    "Microsoft Agent Framework": ("agent_framework", "", ".venv-bench-microsoft"),
    "Google ADK": ("adk", "", ".venv-bench-adk"),
    FLOOR: ("floor", "", ".venv-bench"),
}
COLUMNS = {
    "memory": "In memory, ms",
    "sqlite": "SQLite, ms",
    "concurrent": "Turns/s, 100 at once",
    "old": "Turn 200, ms",
    "bytes": "Bytes a turn",
    "kib": "KiB a run in flight",
    "cold": "Cold start, ms",
}


@contextmanager
def peer_process(name):
    """Yields a function that asks the peer for a measurement. It gives None once the peer has failed."""
    module, variant, environment = PEERS[name]
    command = [ROOT / environment / "bin/python", "-m", "benchmarks.peers.process", module, variant]
    errors = None if name == OURS else subprocess.DEVNULL
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1, stderr=errors, text=True, bufsize=1) as process:

        def ask(measurement):
            if process.poll() is None:
                process.stdin.write(f"{measurement}\n")
                if answer := process.stdout.readline():
                    return float(answer)
                process.wait()
            assert name != OURS, f"Handrail failed at {measurement}"
            return None

        yield ask


def interleaved(asks, measurement, rounds=ROUNDS):
    found = {name: [] for name in asks}
    for _ in range(rounds):
        for name, ask in asks.items():
            found[name].append(ask(measurement))
    return {name: values for name, values in found.items() if None not in values}


def in_a_new_process(name):
    def ask(measurement):
        start = time.perf_counter()
        with peer_process(name) as inner:
            answer = inner(measurement)
        return answer if answer is None or measurement != "first_turn" else 1e3 * (time.perf_counter() - start)

    return ask


def figures(names):
    # pip compiled the peers when it installed them, and an editable install has no such step.
    for folder in ("src", "benchmarks"):
        compile_dir(ROOT / folder, quiet=1)
    found = {}
    with ExitStack() as stack:
        asks = {name: stack.enter_context(peer_process(name)) for name in names}
        interleaved(asks, "open_in_memory", 1)
        found["memory"] = interleaved(asks, "turn_ms")
    with ExitStack() as stack:
        asks = {name: stack.enter_context(peer_process(name)) for name in names}
        interleaved(asks, "open_on_disk", 1)
        found["sqlite"] = interleaved(asks, "turn_ms")
        found["concurrent"] = interleaved(asks, "turns_a_second", 3)
        found["bytes"] = interleaved(asks, "age_a_thread", 1)
        found["old"] = interleaved(asks, "old_turn_ms", 5)
    fresh = {name: in_a_new_process(name) for name in names}
    found["kib"] = interleaved(
        {name: fresh[name] for name in names if not name.startswith("the same")}, "kib_in_flight", 1
    )
    found["cold"] = interleaved(fresh, "first_turn", 5)
    return found


def against_the_best(found, column, what, target):
    medians = {name: median(values) for name, values in found[column].items()}
    ours, sign = medians.pop(OURS), -1 if column == "concurrent" else 1
    medians.pop(FLOOR, None)
    best = min(medians.values(), key=lambda value: sign * value)
    lead = (best / ours) ** sign
    return what, f"{lead:.1f}x ({figure(ours)} against {figure(best)})", f"{target}x the best peer", lead >= target


def targets(found):
    ours = {column: median(values[OURS]) for column, values in found.items()}
    to_floor = ours["cold"] / median(found["cold"][FLOOR])
    return [
        against_the_best(found, "memory", "Support turn in memory, ms", 15),
        against_the_best(found, "sqlite", "Support turn on SQLite, ms", 4),
        against_the_best(found, "concurrent", "100 turns at once on SQLite, turns/s", 15),
        against_the_best(found, "old", "Turn 200 of one thread, ms", 10),
        ("Storage", f"{figure(ours['bytes'])} bytes a turn", "at most 3 KB", ours["bytes"] <= 3000),
        ("Memory", f"{figure(ours['kib'])} KiB a run in flight", "at most 15 KiB", ours["kib"] <= 15),
        against_the_best(found, "cold", "Import, build and first turn, ms", 1),
        ("The same, against the floor", f"{to_floor:.2f}x", "within 1.2x", to_floor <= 1.2),
    ]


def comparison(found, names):
    def cell(column, name):
        if name in found[column]:
            return spread(found[column][name])
        return "" if column == "kib" and name.startswith("the same") else "fails"

    rows = [[name, *(cell(column, name) for column in COLUMNS)] for name in names]
    return f"{verdicts(targets(found))}\n\n{table(['', *COLUMNS.values()], rows)}"


def chart(found):
    """Bars of the time that a turn takes on SQLite, as SVG."""
    medians = sorted((median(values), name) for name, values in found["sqlite"].items())
    full = {
        "the same, agents cloned per run": "OpenAI Agents SDK, cloned",
        "the same, saving only at exit": "LangGraph, saving at exit",
    }
    parts = ['<text x="12" y="24" font-weight="600">One support turn on SQLite, ms (less is better)</text>']
    for row, (value, name) in enumerate(medians):
        y, width, colour = 42 + row * 26, 400 * value / medians[-1][0], "#1a7f5a" if name == OURS else "#9aa4b1"
        parts.append(
            f'<text x="214" y="{y + 14}" text-anchor="end">{full.get(name, name)}</text>'
            f'<rect x="222" y="{y}" width="{width:.1f}" height="19" fill="{colour}"/>'
            f'<text x="{228 + width:.1f}" y="{y + 14}">{figure(value)}</text>'
        )
    size = f'width="680" height="{54 + 26 * len(medians)}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([frame, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def report(write):
    found = figures(PEERS)
    if write:
        (ROOT / "docs/images/benchmark.svg").write_text(chart(found))
    return comparison(found, PEERS)


if __name__ == "__main__":
    chosen = [name for name in PEERS if name in (OURS, FLOOR) or all(word in name for word in sys.argv[1:])]
    print(comparison(figures(chosen), chosen))

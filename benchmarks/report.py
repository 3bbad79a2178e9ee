"""Rows of (what, measured, target, met), and how they are shown."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    """The median, with the least and the greatest."""
    middle = figure(median(values))
    return middle if len(values) == 1 else f"{middle} ({figure(min(values))} to {figure(max(values))})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def verdicts(rows):
    words = {True: "yes", False: "**no**", None: ""}
    return table(["What", "Measured", "Target", "Met"], [(*row[:3], words[row[3]]) for row in rows])


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def table_of(name, write):
    module = import_module(f"benchmarks.{name}")
    return module.report(write) if name == "compare" else verdicts(module.measure())

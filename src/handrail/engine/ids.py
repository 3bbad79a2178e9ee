"""Identifiers. Those of runs and journals sort by age, which keeps queues in order and indexes compact."""

import os
import time

_last_micros = 0


def new_id(prefix: str = "") -> str:
    global _last_micros
    _last_micros = micros = max(time.time_ns() // 1000, _last_micros + 1)
    return f"{prefix}{micros:013x}{os.urandom(5).hex()}"


def call_id(number: int) -> str:
    """Nine letters and digits: the one form that every provider accepts."""
    return f"c{number:08x}"


def wait_id(run: str, number: int) -> str:
    return f"{run}-w{number}"


def run_of_wait(wait: str) -> str:
    return wait.rpartition("-w")[0]

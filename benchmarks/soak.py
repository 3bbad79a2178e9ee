"""Kills real processes at random moments under load, then checks every write and every acknowledged turn.

Several workers share one store and some of its threads. What they do and what they are told goes to files of their
own, which a kill cannot take back. The run fails if the store and those files disagree.
"""

import argparse
import asyncio
import mmap
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any, NoReturn

from handrail import Agent, Budget, Context, Handoff, Result, Runtime, Wait, tool
from handrail.testing import FunctionModel, call, handoff_to, say

WORKERS, CLIENTS = 3, 4
BUDGET = Budget("soak", max_cost_micros=10**12)
_STALL_SECONDS = 120


class Ledger:
    """Lines that any process appends, each with one system call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def add(self, *words: str) -> None:
        with self.path.open("a") as file:
            file.write(" ".join(words) + "\n")

    def lines(self) -> list[list[str]]:
        return [line.split(" ") for line in self.path.read_text().splitlines()]


class Soak:
    """A turn is known by its ticket, "worker.client.number", which is its text and its key."""

    def __init__(self, folder: Path, store: str | None) -> None:
        self.store = store or str(folder / "soak.db")
        self.refunds, self.notices, self.acks, self.answers, self.faults = (
            Ledger(folder / name) for name in ("refunds", "notices", "acks", "answers", "faults")
        )
        # A killed worker's successor goes on from its clients' numbers, so it retries what was never acknowledged.
        self.numbers = memoryview(mmap.mmap(-1, 8 * WORKERS * CLIENTS)).cast("q")
        self.triage = self._graph()

    def _graph(self) -> Agent[str]:
        @tool(effect="write", approval=lambda ctx, arguments: _number(arguments["ticket"]) % 4 == 0, cost_micros=5)
        async def refund(ticket: str) -> str:
            await _dawdle()
            self.refunds.add(ticket, "refunded")
            await _dawdle()
            return f"refunded {ticket}"

        @tool(effect="write", idempotent=True)
        def notify(ctx: Context, ticket: str) -> None:
            self.notices.add(ticket, ctx.idempotency_key)

        async def respond(request: Any) -> Any:
            await _dawdle()
            ticket = next(m.content for m in reversed(request.messages) if m.role == "user" and m.kind == "said")
            if request.agent == "triage":
                return handoff_to("claims" if _number(ticket) % 2 else "billing")
            if request.step < 2:
                return call((refund, notify)[request.step], ticket=ticket)
            return say(next(m.content for m in reversed(request.messages) if m.tool == "refund"))

        model = FunctionModel(respond, cost_micros=3, record=False)
        billing, claims = (Agent(name, model=model, tools=[refund, notify]) for name in ("billing", "claims"))
        return Agent("triage", model=model, handoffs=[billing, Handoff(claims, new_thread=True)])

    def runtime(self) -> Runtime:
        return Runtime([self.triage], store=self.store)

    def fork(self, worker: int) -> int:
        return os.fork() or self._work(worker)

    def _work(self, worker: int) -> NoReturn:
        async def work() -> None:
            runtime = self.runtime()
            await asyncio.gather(self._tidy(runtime), *(self._client(runtime, worker, n) for n in range(CLIENTS)))

        try:
            asyncio.new_event_loop().run_until_complete(work())
        except BaseException:
            self.faults.add(traceback.format_exc())
        finally:
            os._exit(1)

    async def _client(self, runtime: Runtime, worker: int, client: int) -> None:
        slot = worker * CLIENTS + client
        while True:
            number = self.numbers[slot]
            # Every worker's first client writes to the same threads.
            ticket, thread = f"{worker}.{client}.{number}", f"{slot if client else 'shared'}-{number // 3}"
            options: Any = {"key": ticket, "budget": BUDGET, "if_waiting": "queue", "principal": "customer"}
            handle = await runtime.start(None, ticket, thread=thread, default="triage", **options)
            self.acks.add(ticket, handle.id)
            # Every other acknowledged turn is never sent again, so that only recovery can finish it.
            self.numbers[slot] = number + (number // 2) % 2
            result = await self._settled(runtime, await handle.result())
            self.answers.add(ticket, result.output)
            self.numbers[slot] = number + 1

    async def _tidy(self, runtime: Runtime) -> int:
        """Takes up what the dead left behind, and counts it."""
        recovered, waits = await runtime.recover(), await runtime.waits()
        for result in recovered:
            if result.error:
                raise result.error
        for wait in waits:
            await self._settled(runtime, await self._answer(runtime, wait))
        return len(recovered) + len(waits)

    async def _settled(self, runtime: Runtime, result: Result[Any]) -> Result[Any]:
        while result.waiting:
            result = await self._answer(runtime, result.waiting[0])
        return result

    async def _answer(self, runtime: Runtime, wait: Wait) -> Result[Any]:
        if wait.kind == "approval":
            return await runtime.approve(wait.id, by="staff", digest=wait.digest)
        ticket = wait.arguments["ticket"]
        done = f"\n{ticket} " in f"\n{(self.refunds if wait.tool == 'refund' else self.notices).path.read_text()}"
        return await runtime.resolve(wait.id, by="staff", done=done, result=f"refunded {ticket}")

    def kill(self, kills: int, random: Random) -> int:
        """Gives the number of kills, which is less than asked for only if a worker failed."""
        pids = [self.fork(worker) for worker in range(WORKERS)]
        try:
            for done in range(kills):
                size, deadline = self.acks.path.stat().st_size, time.monotonic() + _STALL_SECONDS
                while self.acks.path.stat().st_size == size:
                    if self.faults.path.stat().st_size:
                        return done
                    if time.monotonic() > deadline:
                        raise TimeoutError("no turn was acknowledged for two minutes")
                    time.sleep(0.002)
                time.sleep(random.uniform(0, 0.15))
                _kill(pids[worker := random.randrange(WORKERS)])
                pids[worker] = self.fork(worker)
        finally:
            for pid in pids:
                _kill(pid)
        return kills

    async def audit(self) -> tuple[Counter[str], list[str]]:
        """Finishes what is left. Gives counts of what happened, and everything that is wrong."""
        for _ in range(100):
            # An answer returns before the turns queued behind its wait have run. Closing waits for those.
            async with self.runtime() as runtime:
                if not await self._tidy(runtime):
                    break
        async with self.runtime() as runtime:
            counts, runs, after = Counter[str](), set[str](), None
            while threads := await runtime.threads(after=after, limit=1000):
                after = threads[-1].id
                for event in [event for thread in threads for event in await runtime.timeline(thread.id)]:
                    runs.add(event.run)
                    if event.type == "run.resumed":
                        counts["recoveries"] += event.data["recovered"]
                        counts["approvals"] += event.data.get("verdict") == "approved"
                        counts["unknown outcomes"] += event.data.get("verdict") in ("done", "not_done")
            results = [await runtime.inspect(run) for run in runs]
            problems = self._disagreements(results)
            if (spent := await runtime.spent(BUDGET)) != (cost := sum(r.usage.cost_micros or 0 for r in results)):
                problems.append(f"the budget has spent {spent}, but the runs cost {cost}")
        counts["acknowledged turns"] = len({ticket for ticket, _ in self.acks.lines()})
        counts["refunds"] = len(self.refunds.lines())
        return counts, problems

    def _disagreements(self, results: list[Result[Any]]) -> list[str]:
        problems = [f"a worker failed:\n{text}"] if (text := self.faults.path.read_text()) else []
        refunds = Counter(ticket for ticket, _ in self.refunds.lines())
        keys = Counter(ticket for ticket, _ in set(map(tuple, self.notices.lines())))
        turns = Counter(result.messages[0].content for result in results if result.messages)
        for what, counted in (("refunds", refunds), ("idempotency keys", keys), ("runs", turns)):
            problems += [f"ticket {ticket} has {count} {what}" for ticket, count in counted.items() if count > 1]
        problems += [f"run {r.run} is {r.status}: {r.error}" for r in results if r.error or r.status == "running"]
        finished = {r.messages[0].content: r for r in results if r.status in ("completed", "handed_off")}
        statuses = {result.run: result.status for result in results}
        for ticket, run in self.acks.lines():
            if ticket not in finished or finished[ticket].run != run:
                problems.append(f"ticket {ticket} was acknowledged as {run}, which is {statuses.get(run, 'lost')}")
        for ticket, *words in self.answers.lines():
            if ticket not in finished or finished[ticket].output != " ".join(words):
                problems.append(f"ticket {ticket} was given an answer that is not the stored one")
        claimed = {ticket for ticket, result in finished.items() if result.output == f"refunded {ticket}"}
        return problems + [f"ticket {ticket}: the answer and the refunds disagree" for ticket in claimed ^ set(refunds)]


def _number(ticket: str) -> int:
    return int(ticket.rpartition(".")[2])


async def _dawdle() -> None:
    await asyncio.sleep(os.urandom(1)[0] / 256 * 0.004)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the pauses")
    parser.add_argument("--store", help="an empty store to use in place of a temporary SQLite file")
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), options.store)
        kills = soak.kill(options.kills, Random(options.seed))
        counts, problems = asyncio.run(soak.audit())
    print(f"{kills:,} kills in {time.monotonic() - began:.0f} s")
    print(", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())))
    print("\n".join(problems) or "no write was repeated, and no acknowledged turn was lost")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())

"""Three worker processes are killed, stalled, redeployed and cut off from their database, while turns keep coming.

python -m benchmarks.soak_postgres [TURNS]
"""

import asyncio
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress

from handrail import Budget, HandrailError
from tests.postgres import Cluster, execute
from tests.workers.desk import CALL_MICROS, Desk, Processes, until

TURNS_A_THREAD = 5


class Soak:
    def __init__(self, cluster, processes, desk, front, turns):
        self.cluster, self.processes, self.desk, self.front = cluster, processes, desk, front
        self.threads = turns // TURNS_A_THREAD
        # A quarter of the threads share a budget that covers about two thirds of their calls.
        self.budget = Budget("tight", max_cost_micros=turns // 4 * 3 * CALL_MICROS // 2)
        self.workers = []
        self.acknowledged = defaultdict(list)
        self.may_resolve = True
        self.resolved = 0
        self.figures = {}

    async def run(self):
        faults = [self.kill, self.stall, self.restart_database, self.crash_database, self.deploy]
        self.workers = list(await asyncio.gather(*(self.start_worker() for _ in range(3))))
        staff = asyncio.create_task(self.answer_waits())
        try:
            for part, fault in enumerate(faults):
                threads = range(part, self.threads, len(faults))
                await asyncio.gather(fault(), *map(self.converse, threads))
            await until(lambda: staff.done() or not self.count("status IN ('queued', 'running', 'waiting')"), 600)
        finally:
            staff.cancel()
            with suppress(asyncio.CancelledError):
                await staff
        await self.check()

    def start_worker(self, version="1"):
        return self.processes.worker("--concurrency", 20, version=version)

    async def converse(self, thread):
        for turn in range(TURNS_A_THREAD):
            word = "move" if (thread % 7, turn) == (0, 0) else "approve" if (thread + turn) % 11 == 0 else "refund"
            order = f"{word} {thread} {turn}"
            options = {"key": order, "principal": "ann", "budget": None if thread % 4 else self.budget}
            while True:
                try:
                    handle = await self.front.enqueue(None, order, thread=f"t{thread}", default="triage", **options)
                    break
                except HandrailError as error:
                    assert error.code == "STORAGE_UNAVAILABLE", error
                    await asyncio.sleep(0.2)
            self.acknowledged[thread].append((order, handle.id))

    async def answer_waits(self):
        """Staff approve everything, and look in the ledger to learn whether an interrupted refund happened."""
        while True:
            await asyncio.sleep(0.2)
            try:
                for wait in await self.front.waits(limit=1000):
                    if wait.kind == "approval":
                        await self.front.approve(wait.id, by="sam", wait=False)
                    elif self.may_resolve:
                        done = wait.arguments["order"] in self.desk.lines("refunds")
                        await self.front.resolve(wait.id, by="sam", done=done, wait=False)
                        self.resolved += 1
            except HandrailError as error:
                assert error.code == "STORAGE_UNAVAILABLE", error

    def count(self, where, *values):
        return execute(self.cluster.url, f"SELECT count(*) FROM handrail_runs WHERE {where}", values)[0][0]

    async def caught_at_work(self):
        """Stops a worker inside a write, and gives it with the runs that it has."""
        worker = await until(lambda: next(filter(self.stopped_if_writing, self.workers), None))
        await asyncio.sleep(0.2)
        sql = "SELECT id FROM handrail_runs WHERE status = 'running' AND owner = %s"
        runs = [run for (run,) in execute(self.cluster.url, sql, (worker.owner,))]
        assert runs, "a worker that is inside a write has no run"
        return worker, runs

    def stopped_if_writing(self, worker):
        if not self.desk.is_writing(worker):
            return False
        worker.send_signal(signal.SIGSTOP)
        time.sleep(0.02)
        if not (is_writing := self.desk.is_writing(worker)):
            worker.send_signal(signal.SIGCONT)
        return is_writing

    async def taken_over(self, what, worker, runs):
        began = time.monotonic()
        await until(lambda: not self.count("status = 'running' AND owner = %s", worker.owner))
        self.figures[f"seconds until the runs of a {what} worker were continued"] = round(time.monotonic() - began, 1)
        self.figures[f"runs taken from the {what} worker"] = len(runs)

    async def kill(self):
        worker, runs = await self.caught_at_work()
        worker.kill()
        await self.taken_over("killed", worker, runs)
        self.workers[self.workers.index(worker)] = await self.start_worker()

    async def stall(self):
        # A stalled process may be inside a write, so staff cannot yet say whether that happened.
        self.may_resolve = False
        worker, runs = await self.caught_at_work()
        await self.taken_over("stalled", worker, runs)
        unanswerable = "SELECT thread FROM handrail_waits WHERE position('unknown_outcome' IN body) > 0"
        unsettled = f"id = ANY(%s) AND (status = 'running' OR status = 'waiting' AND thread NOT IN ({unanswerable}))"
        await until(lambda: not self.count(unsettled, runs))
        before = await self.events_of(runs)
        worker.send_signal(signal.SIGCONT)
        await until(lambda: self.front.store.is_alive(worker.owner))
        await asyncio.sleep(2)
        assert await self.events_of(runs) == before, "the woken worker appended to a run that it had lost"
        self.may_resolve = True

    async def events_of(self, runs):
        return [[event async for event in (await self.front.attach(run)).events()] for run in runs]

    async def restart_database(self, how=signal.SIGINT):
        await until(lambda: any(map(self.desk.is_writing, self.workers)))
        await asyncio.to_thread(self.cluster.stop, how)
        await asyncio.sleep(1)
        await asyncio.to_thread(self.cluster.start)

    async def crash_database(self):
        await self.restart_database(signal.SIGQUIT)

    async def deploy(self):
        await until(lambda: any(map(self.desk.is_writing, self.workers)))
        for index, old in enumerate(self.workers):
            assert old.returncode is None, f"a worker did not carry on: {old.said()}"
            old.terminate()
            self.workers[index] = await self.start_worker(version="2")
            assert await old.wait() == 0, old.said()

    async def check(self):
        refunds, statuses = self.desk.lines("refunds"), Counter()
        place = {order: number for number, order in enumerate(refunds)}
        assert len(place) == len(refunds), f"a write was repeated: {Counter(refunds).most_common(3)}"
        for thread, turns in self.acknowledged.items():
            for order, run in turns:
                result = await self.front.inspect(run)
                if result.error:
                    assert (result.error.code, thread % 4) == ("BUDGET_EXCEEDED", 0), (order, result.error)
                else:
                    assert (result.output, order in place) == (f"Done: {order}", True), (order, result)
                statuses["over budget" if result.error else "answered"] += 1
            places = [place[order] for order, _ in turns if order in place]
            assert places == sorted(places), f"thread {thread}'s turns ran out of order"
        assert statuses.total() == self.count("true") == self.threads * TURNS_A_THREAD
        spent = CALL_MICROS * sum(int(order.split()[1]) % 4 == 0 for order in self.desk.lines("calls"))
        assert spent <= await self.front.spent(self.budget) <= self.budget.max_cost_micros, "a budget was overspent"
        assert statuses["over budget"], "the budget never ran out, so it was not tested"
        assert self.resolved, "no write was interrupted, so that was not tested"
        self.figures |= {f"turns {status}": count for status, count in statuses.items()}
        self.figures |= {"writes": len(refunds), "interrupted writes that staff resolved": self.resolved}
        self.figures["micros spent of the budget"] = f"{spent:,} of {self.budget.max_cost_micros:,}"


async def soak(turns):
    began = time.monotonic()
    with Cluster(durable=True) as cluster, tempfile.TemporaryDirectory() as folder:
        desk = Desk(folder)
        async with Processes(cluster.url, folder, 0.05) as processes, desk.runtime(cluster.url, pin="call") as front:
            front.use_workers()
            await (trial := Soak(cluster, processes, desk, front, turns)).run()
            said = Counter(line for log in desk.folder.glob("*.log") for line in log.read_text().splitlines())
            assert not any("Traceback" in line or "never retrieved" in line for line in said), said
    return trial.figures | {"seconds in all": round(time.monotonic() - began)}


if __name__ == "__main__":
    for what, value in asyncio.run(soak(int(sys.argv[1]) if sys.argv[1:] else 5000)).items():
        print(f"{what}: {value}")

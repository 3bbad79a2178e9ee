"""The support turn on PostgreSQL with its default settings: beside LangGraph, and through the queue.

The server, the workers and the caller all share this machine. It needs the `bench` dependency group.
"""

import asyncio
import os
import tempfile
import time
from statistics import median, quantiles

from benchmarks.peers import ours
from benchmarks.peers.workload import FINAL, USER, checked, per_second
from benchmarks.report import figure, spread, verdicts
from handrail import Runtime
from tests.postgres import Cluster, execute, fresh_schema
from tests.workers.desk import Processes

ROUNDS = 3
WIDTH = 100
QUEUED_TURNS = 1000

if "DESK_STORE" in os.environ:
    runtime = Runtime([ours.support_desk()], store=os.environ["DESK_STORE"])


async def beside_langgraph(url):
    from benchmarks.peers import langgraph_swarm

    os.environ["PEERS_PG_URL"] = url
    async with (
        Runtime([ours.support_desk()], store=url) as runtime,
        langgraph_swarm.open_peer(True, "postgres") as default,
        langgraph_swarm.open_peer(True, "postgres,exit") as at_exit,
    ):
        rates = {peer: [] for peer in (ours.Peer(runtime), default, at_exit)}
        for peer in rates:
            await checked(peer)
        for _ in range(ROUNDS):
            for peer, found in rates.items():
                found.append(await per_second(lambda peer=peer: checked(peer), WIDTH))
    mine, theirs, unsafe = rates.values()
    ratio = median(mine) / median(theirs)
    return [
        (f"PostgreSQL, {WIDTH} at once: Handrail, turns/s", spread(mine), "", None),
        ("LangGraph with its PostgreSQL checkpointer, turns/s", spread(theirs), "", None),
        ("the same, saving only at exit", spread(unsafe), "", None),
        ("Handrail over LangGraph on PostgreSQL", f"{figure(ratio)}x", "at least 5x", ratio >= 5),
    ]


def enqueue(front):
    return front.enqueue("triage", USER, principal="customer")


async def queued_rate(front):
    """From the first enqueue until the last turn has ended."""

    async def caller():
        return [await enqueue(front) for _ in range(QUEUED_TURNS // WIDTH)]

    began = time.perf_counter()
    handles = [handle for some in await asyncio.gather(*(caller() for _ in range(WIDTH))) for handle in some]
    while await front.store.unfinished(limit=1):
        await asyncio.sleep(0.02)
    rate = QUEUED_TURNS / (time.perf_counter() - began)
    assert {(await handle.result()).output for handle in handles} == {FINAL}
    return rate


async def ms_to_first_event(front):
    began, delay = time.perf_counter(), None
    async for event in (await enqueue(front)).events():
        delay = delay or 1e3 * (time.perf_counter() - began)
        last = event
    assert last.data["output"] == FINAL
    return delay


async def through_the_queue(url, folder):
    rows = []
    async with Processes(url, folder) as processes, Runtime([ours.support_desk()], store=url) as front:
        for workers in ("one worker", "two workers"):
            await processes.worker(app="benchmarks.postgres:runtime")
            await ms_to_first_event(front)
            rates = [await queued_rate(front) for _ in range(2)]
            rows.append((f"Enqueued turns/s, {workers}", spread(rates), "", None))
        delays = [await ms_to_first_event(front) for _ in range(100)]
    delay = f"{figure(median(delays))}, {figure(quantiles(delays, n=20)[-1])}"
    tables = "FROM pg_tables WHERE schemaname = current_schema() AND tablename LIKE 'handrail%'"
    [(stored,)] = execute(url, f"SELECT sum(pg_total_relation_size(tablename::text)) {tables}")
    [(turns,)] = execute(url, "SELECT count(*) FROM handrail_runs")
    return [
        *rows,
        ("From enqueue to the first event, ms: median, 95th percentile", delay, "", None),
        ("Bytes a one-turn thread takes in PostgreSQL, with indexes", figure(float(stored) / turns), "", None),
    ]


def measure():
    with Cluster(durable=True) as cluster, tempfile.TemporaryDirectory() as folder:
        with fresh_schema(cluster.url) as url:
            rows = asyncio.run(beside_langgraph(url))
        with fresh_schema(cluster.url) as url:
            return rows + asyncio.run(through_the_queue(url, folder))


if __name__ == "__main__":
    print(verdicts(measure()))

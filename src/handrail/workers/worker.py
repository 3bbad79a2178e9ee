"""A worker takes jobs from procrastinate's queue, and looks for work that has lost its job or its process.

A job only says which conversation needs attention. Order and exclusion are the journal's, so a job may run twice.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from procrastinate import App
from procrastinate.exceptions import ConnectorException

from handrail.engine.execution import Execution
from handrail.errors import HandrailError, invalid_config
from handrail.runtime.runtime import Runtime
from handrail.stores.postgres import RETRY_SECONDS, PostgresStore
from handrail.stores.postgres_address import Outage
from handrail.stores.postgres_batch import QUEUE, TASK
from handrail.stores.postgres_link import BEAT_SECONDS, STALL_SECONDS
from handrail.workers.connector import StoreConnector

_SWEEP_SECONDS = 1.0
_DEEP_SWEEP_SECONDS = 10.0
_STUCK_SECONDS = 30.0
_JOB_POLL_SECONDS = 0.5
_BUSY_POLL_SECONDS = (0.02, 0.5)
# Procrastinate deletes the rows of workers this stale. One that then woke could fetch nothing until it registered anew.
_FORGET_WORKERS_SECONDS = 86_400.0

log = logging.getLogger("handrail")


class _Leaving(Exception):
    """Gives a job back to the queue."""


class Worker:
    """Works on up to `concurrency` conversations from the queue, and on as many again that a dead process left."""

    def __init__(self, runtime: Runtime, *, concurrency: int = 100, drain_seconds: float = 25.0) -> None:
        if not isinstance(runtime.store, PostgresStore):
            raise invalid_config("a worker needs a Runtime whose store is a postgresql:// URL")
        if not isinstance(concurrency, int) or concurrency < 1:
            raise invalid_config(f"Worker: concurrency must be a whole number from 1 up, not {concurrency!r}")
        if not isinstance(drain_seconds, int | float) or not drain_seconds >= 0:
            raise invalid_config(f"Worker: drain_seconds must be a number from 0 up, not {drain_seconds!r}")
        self._runtime = runtime
        self._store = runtime.store
        self._concurrency = concurrency
        self._drain_seconds = drain_seconds
        self._app = App(connector=StoreConnector(self._store))
        self._app.task(name=TASK, queue=QUEUE, retry=True)(self._job)
        self._stopping = asyncio.Event()
        # By root: whether more has been asked for since work on it began.
        self._attending: dict[str, bool] = {}
        self._rescues: dict[str, asyncio.Task[None]] = {}
        # By run: when to try it again, and what stopped it.
        self._stuck: dict[str, tuple[float, str]] = {}
        self._is_down = False

    def stop(self) -> None:
        """Takes no more work. What is not finished within `drain_seconds` is left for other workers to continue."""
        self._stopping.set()

    async def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Works until it is stopped or cancelled, then closes the runtime.

        It waits out any outage but one at its start, which is more likely a wrong URL.
        """
        observers = self._runtime.driver.observers
        observers.append(_stream)
        try:
            await self._store.ensure_queue()
            self._store.is_patient = True
            on_ready()
            await self._work_until_stopped()
        finally:
            self._store.is_patient = False
            observers.remove(_stream)
            await self._runtime.close(interrupt=True)

    async def _work_until_stopped(self) -> None:
        jobs, sweeps = asyncio.create_task(self._take_jobs()), asyncio.create_task(self._keep_sweeping())
        stopped = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait((jobs, sweeps, stopped), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.stop()
            for task in (jobs, sweeps):
                task.cancel()
            await asyncio.wait((jobs, sweeps, *self._rescues.values()), timeout=self._drain_seconds)
            self._store.is_patient = False
            for rescue in self._rescues.values():
                rescue.cancel()
            outcomes = await asyncio.gather(jobs, sweeps, *self._rescues.values(), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, HandrailError):
                raise outcome

    async def _take_jobs(self) -> None:
        while not self._stopping.is_set():
            try:
                await self._app.run_worker_async(
                    queues=[QUEUE],
                    concurrency=self._concurrency,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    shutdown_graceful_timeout=self._drain_seconds,
                    fetch_job_polling_interval=_JOB_POLL_SECONDS,
                    update_heartbeat_interval=BEAT_SECONDS,
                    stalled_worker_timeout=_FORGET_WORKERS_SECONDS,
                )
            except ConnectorException as error:
                log.error("the queue failed, and will be tried again: %s", error.__cause__ or error)
                await asyncio.sleep(BEAT_SECONDS)

    async def _job(self, run: str, root: str) -> None:
        """Stays until its conversation has nothing left to do, since whoever else is at it may not do the rest."""
        if root in self._attending:
            self._attending[root] = True
            return
        pause, longest = _BUSY_POLL_SECONDS
        try:
            while True:
                self._attending[root] = False
                is_done = await self._attend(run)
                if is_done and not self._attending[root]:
                    return
                if self._stopping.is_set():
                    raise _Leaving
                if not is_done:
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, longest)
        finally:
            del self._attending[root]

    async def _attend(self, run: str) -> bool:
        """Whether there is no point in trying again soon."""
        try:
            return await self._runtime.work(run)
        except Outage:
            await asyncio.sleep(RETRY_SECONDS)
            return False
        except Exception as error:
            if self._stuck.get(run, (0, ""))[1] != str(error):
                foreign = None if isinstance(error, HandrailError) else error
                why = "it failed" if foreign else error
                log.error("this worker cannot continue run %s: %s", run, why, exc_info=foreign)
            self._stuck[run] = (time.monotonic() + _STUCK_SECONDS, str(error))
            return True

    async def _keep_sweeping(self) -> None:
        deep_at = 0.0
        while not self._stopping.is_set():
            try:
                await self._sweep(deep := time.monotonic() >= deep_at)
            except HandrailError as error:
                if not self._is_down:
                    log.warning("waiting for the database: %s", error.message)
                self._is_down = True
            else:
                if self._is_down:
                    log.warning("the database is back")
                self._is_down, deep_at = False, time.monotonic() + _DEEP_SWEEP_SECONDS if deep else deep_at
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self, deep: bool) -> None:
        """A deep sweep costs more as the queue grows."""
        due = await self._store.abandoned()
        due += dict.fromkeys(wait.run for wait in await self._store.expired_waits(time.time()))
        if deep:
            due += await self._store.stranded()
        now = time.monotonic()
        self._stuck = {run: stuck for run, stuck in self._stuck.items() if stuck[0] + _STUCK_SECONDS > now}
        for run in due:
            is_due = run not in self._rescues and self._stuck.get(run, (0, ""))[0] <= now
            if is_due and len(self._rescues) < self._concurrency:
                self._rescues[run] = asyncio.create_task(self._rescue(run))
        if deep:
            manager = self._app.job_manager
            with suppress(ConnectorException):  # Taking jobs fails too then, and reports it.
                for job in await manager.get_stalled_jobs(queue=QUEUE, seconds_since_heartbeat=STALL_SECONDS):
                    await manager.retry_job(job)

    async def _rescue(self, run: str) -> None:
        try:
            await self._attend(run)
        finally:
            del self._rescues[run]


def _stream(x: Execution) -> None:
    """Whether anyone will read a run's text is not known here."""
    x.feed.streaming = True

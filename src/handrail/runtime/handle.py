"""A run that may still be under way, here or in another process."""

from collections.abc import AsyncGenerator
from typing import Any

from handrail.journal.events import Event
from handrail.runtime.reading import Reading
from handrail.runtime.result import Result
from handrail.runtime.scheduler import POLL_SECONDS, SLOWEST_POLL_SECONDS, Scheduler
from handrail.runtime.ticket import Ticket


class Handle[Output = Any]:
    """Dropping a handle, or cancelling a task that waits on one, leaves the run going."""

    def __init__(self, run: str, scheduler: Scheduler, reading: Reading, ticket: Ticket | None, resumes: bool) -> None:
        self.id = run
        self._scheduler = scheduler
        self._reading = reading
        self._ticket = ticket
        self._resumes = resumes

    def events(self, after: int = 0, *, through_waits: bool = False) -> AsyncGenerator[Event]:
        """The events after a `seq`, until the run ends or, without `through_waits`, waits."""
        feed = None
        if self._ticket:
            feed, self._ticket.feed = self._ticket.feed, None
        return self._reading.events(self.id, after, through_waits, feed)

    async def result(self) -> Result[Output]:
        """Returns when the run has ended or waits."""
        ticket = self._ticket
        if ticket:
            is_news = not ticket.done
            result = await ticket.finished()
            ticket.feed = None
            if result and (is_news or not result.waiting):
                return result
        result = await self._stopped()
        if ticket and not ticket.input_accepted:
            result.input_accepted = False
        return result

    async def _stopped(self) -> Result[Any]:
        driver, pause = self._scheduler.driver, POLL_SECONDS
        while True:
            record, _ = await self._reading.run_record(self.id)
            if record.status not in ("queued", "running"):
                result = await self._reading.result(self.id)
                if result.status != "running":
                    return result
            if x := driver.live.get(record.id):
                await x.feed.ended()
                continue
            if self._resumes and await self._scheduler.is_abandoned(record):
                await driver.spawn(Ticket(), self._scheduler.work(record.id, record, patient=False)).finished()
            await driver.next_change(record.id, pause)
            pause = min(pause * 2, SLOWEST_POLL_SECONDS)

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

"""`handrail worker`: runs the turns that other processes enqueue."""

import asyncio
import signal
from typing import Annotated

import typer

from handrail.cli.common import RuntimeArgument, load_runtime, note
lazy from handrail.workers import Worker

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def worker(
    target: RuntimeArgument,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many conversations to work on at once.")
    ] = 100,
    drain_seconds: Annotated[
        float,
        typer.Option(
            min=0, metavar="N", help="How long runs get to finish after SIGTERM, before others take them over."
        ),
    ] = 25.0,
) -> None:
    """Run enqueued turns from a PostgreSQL store.

    It also continues those of dead workers.
    """
    runtime = load_runtime(target)
    working = Worker(runtime, concurrency=concurrency, drain_seconds=drain_seconds)

    def drain() -> None:
        note(f"Draining for up to {drain_seconds:g} s. A second signal ends this worker at once.")
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        working.stop()

    async def run() -> None:
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, drain)
        await working.run(on_ready=lambda: note(f"Worker {runtime.store.owner} is ready."))

    asyncio.run(run())

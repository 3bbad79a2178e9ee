"""`handrail demo`."""

import select
import signal
import sys
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from handrail import HandrailError
from handrail.cli.common import echo, is_terminal, on_interrupt, read_input, run_in
from handrail.cli.conversation import piped_lines
from handrail.cli.serve import serve_demo
from handrail.definitions.addresses import address_and_login
lazy from handrail.cli.demo.crash import Setup
lazy from handrail.cli.demo.tour import Tour

_PATIENCE_SECONDS = 3
_MODULE = '''"""The demo's desk, for commands such as `handrail threads desk:runtime`."""

from pathlib import Path

from handrail.cli.demo.crash import Setup

runtime = Setup(str(Path(__file__).parent), {model!r}, {base_url!r}, {context_window!r}).desk()
'''


def demo(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A real model: provider:name, or with --base-url its name on that server."),
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server. Any key is read from HANDRAIL_API_KEY."),
    ] = None,
    context_window: Annotated[
        int | None, typer.Option(min=1, metavar="TOKENS", help="The model's context, to fit history into.")
    ] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Play the sample conversation, even at a terminal.")] = False,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", file_okay=False, help="Keep the desk here, to try the other commands on it."),
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve the desk and its console on this machine.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port for --serve.")] = 8000,
) -> None:
    """Try a support desk, with handoffs, an approval and a crash.

    It needs no key or network: without --model, keyword rules stand in for a model. Type or pipe your messages.
    With no input it plays a sample, in which a process is killed inside a refund and the run is recovered.
    """
    if base_url is not None and not model:
        raise HandrailError("INVALID_INPUT", "--base-url needs --model, the model's name on that server")
    if keep and base_url and address_and_login("--base-url", base_url)[1]:
        raise HandrailError("INVALID_INPUT", "--keep writes --base-url to a file, so it cannot hold a password")
    if serve and sample:
        raise HandrailError("INVALID_INPUT", "give --serve or --sample, not both")
    with ExitStack() as stack:
        # Ending as on Ctrl-C removes the temporary folder. SIGHUP must be left to kill: on a terminal that has
        # closed, readline may spin and never let a Python handler run.
        stack.enter_context(on_interrupt(signal.default_int_handler, signal.SIGTERM))
        folder = keep or Path(stack.enter_context(TemporaryDirectory(prefix="handrail-demo-")))
        if keep:
            _prepare(keep, _MODULE.format(model=model, base_url=base_url, context_window=context_window))
        setup = Setup(str(folder.resolve()), model, base_url, context_window)
        runtime = setup.desk()
        echo("Handrail demo: a support desk with triage, billing and shipping.", bold=True)
        echo(f"Model: {model}" if model else "No model: keyword rules stand in for one. --model uses a real one.")
        if serve:
            serve_demo(runtime, port)
        else:
            tour = Tour(runtime, setup)
            run_in(runtime, lambda _: _converse(tour, sample), creates=True)
    if keep:
        echo(f"The desk is kept in {keep}. From there, try: handrail threads desk:runtime")


async def _converse(tour: Tour, sample: bool) -> None:
    echo("Your orders: a desk lamp (1001), headphones (1002), a coffee grinder (1003).")
    if is_terminal() and not sample:
        echo('Try "I was charged twice" or "Where are my headphones?". Ctrl-D leaves.\n')
        return await tour.at_terminal()
    lines = piped_lines()
    first = None if sample else await read_input(tour.runtime, lambda: next(lines, None) if _has_input() else None)
    echo("" if first else "Here is a sample conversation. Run the demo at a terminal to write your own.\n")
    await (tour.play(chain([first], lines)) if first else tour.play_sample())
    if tour.has_failed:
        raise typer.Exit(1)
    return None


def _has_input() -> bool:
    """A job runner may leave standard input open, and never write to it."""
    return sys.platform == "win32" or bool(select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0])


def _prepare(folder: Path, module: str) -> None:
    """Makes the folder, unless that would write over something that the demo did not make."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "desk.py"
    is_ours = path.exists() and path.read_bytes().startswith(module.splitlines()[0].encode())
    if not is_ours and (taken := [name for name in ("desk.py", "desk.db", "shop.db") if (folder / name).exists()]):
        raise HandrailError("CONFLICT", f"{folder} already has a {taken[0]} that is not the demo's; give a new folder")
    path.write_text(module)

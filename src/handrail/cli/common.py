"""What every command shares: finding the application's runtime, running inside it, failing plainly, printing safely."""

import asyncio
import getpass
import importlib
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperGroup
lazy from rich.cells import cell_len

from handrail import Runtime
from handrail.errors import HandrailError, invalid_config, suggestion
from handrail.history.credentials import redact_credentials
lazy from handrail.stores.memory import MemoryStore
lazy from handrail.stores.sqlite import SQLiteStore


def text_option(metavar: str, help: str) -> Any:
    """An option that cannot be empty, so that an unset shell variable does not pass for its default."""

    def filled(value: str | None) -> str | None:
        if value == "":
            raise typer.BadParameter("it is empty")
        return value

    return typer.Option(metavar=metavar, help=help, callback=filled)


RuntimeArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODULE:RUNTIME",
        help="Where your Runtime is, such as app:runtime. MODULE is imported from the current folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ByOption = Annotated[str | None, text_option("NAME", "Who answers, for the record.  [default: your login name]")]

# Control characters but tab and newline; marks that reorder, hide or break text; lone surrogates; tag characters.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff"
    "\U000e0000-\U000e007f]"
)


class Commands(TyperGroup):
    """Ends any command that fails with one plain message."""

    def main(self, *args: Any, **options: Any) -> Any:
        logging.lastResort = _PlainLog(logging.WARNING)
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            if getattr(sys, name) is None:  # The process was started with it closed.
                setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        try:
            # Typer itself ends quietly on Ctrl-C, and when the reader has gone.
            return super().main(*args, **options)
        except HandrailError as error:
            report(error)
        except OSError as error:
            note(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")
        sys.exit(1)


class _PlainLog(logging.Handler):
    """Serves an application that has set up no logging: one line for each record."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        note(f"{record.getMessage()}: {_described(error)}" if error else record.getMessage())


def load_runtime(target: str) -> Runtime:
    """The `Runtime` that MODULE:RUNTIME names, or the one inside a `SyncRuntime`."""
    found = load(target, "runtime", Runtime)
    runtime = getattr(found, "runtime", found)
    if not isinstance(runtime, Runtime):
        raise invalid_config(f"{target} is of type {type(found).__name__}; name a Runtime or a SyncRuntime")
    return runtime


def load(target: str, example: str, kind: Any) -> Any:
    """What MODULE:NAME names. A misspelt name is pointed to the nearest of this `kind`."""
    module_name, _, name = target.rpartition(":")
    module_name = re.sub(r"[/\\]", ".", re.sub(r"^\.[/\\]|\.py$", "", module_name))
    if not name.isidentifier() or not all(module_name.split(".")):
        raise invalid_config(f'"{target}" is not MODULE:NAME; for `{example}` in ./app.py, give app:{example}')
    module = _imported(module_name)
    if not hasattr(module, name):
        others = [key for key, value in vars(module).items() if isinstance(value, kind)]
        raise invalid_config(f'module {module_name} has no "{name}"{suggestion(name, others)}')
    return getattr(module, name)


def _imported(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except HandrailError:
        raise
    except (Exception, SystemExit) as error:  # A module's exit status must not pass for the command's.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise invalid_config(f"there is no module {name} in {os.getcwd()}; run this from its folder") from error
        raise invalid_config(f"importing {name} failed: {_described(error)}") from error


def _described(error: BaseException) -> str:
    """An application's exception on one line, with where it was raised and without any credential in its text."""
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(os.getcwd()) and "-packages" not in frame.filename]
    where = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in (own or frames)[-1:])
    return f"{type(error).__name__}: {redact_credentials(str(error))}{where}"


def run_in[T](runtime: Runtime | str, command: Callable[[Runtime], Awaitable[T]], *, creates: bool = False) -> T:
    """Runs `command(runtime)` inside `async with runtime`. Only with `creates` may the store be a new one."""
    loaded = load_runtime(runtime) if isinstance(runtime, str) else runtime

    async def inside() -> T:
        if not creates:
            await _require_store(loaded.store)
        async with loaded:
            return await command(loaded)

    return asyncio.run(inside())


async def _require_store(store: Any) -> None:
    """Opening a store creates it, which in the wrong folder or database would pass for an empty one."""
    if isinstance(store, SQLiteStore) and not store.path.exists():
        raise HandrailError("NOT_FOUND", f"there is no store at {store.path}; the first turn creates it")
    if hasattr(store, "exists") and not await store.exists():
        raise HandrailError("NOT_FOUND", f"there is no store in {store.address.name}; the first turn creates it")
    if isinstance(store, MemoryStore):
        note('Note: this runtime\'s store is ":memory:", so it holds nothing from other processes.')


def login_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        raise HandrailError("INVALID_INPUT", "this account has no login name; say who you are with --by") from None


def default_principal(runtime: Runtime) -> str:
    if runtime.store.needs_principal:
        raise HandrailError("INVALID_INPUT", "this store is shared by many users, so give --principal")
    return "local"


def is_terminal() -> bool:
    return sys.stdin.isatty()


async def read_input[T](runtime: Runtime, read: Callable[[], T]) -> T:
    """Reads on this thread, which alone gets Ctrl-C, and so stops the event loop for as long as a person takes."""
    if runtime.store.has_workers:
        await runtime.close()  # Its heartbeat would stop too, and others would take its next run for a dead one.
    with on_interrupt(signal.default_int_handler):
        return read()


async def ask(runtime: Runtime, prompt: str) -> str | None:
    """A line typed at the terminal, or None for Ctrl-D or Ctrl-C."""
    try:
        return await read_input(runtime, lambda: input(prompt))
    except EOFError, KeyboardInterrupt:
        echo()
        return None


@contextmanager
def on_interrupt(handler: Callable[..., Any] | int | None, sent: int = signal.SIGINT) -> Iterator[None]:
    """asyncio's own handler for Ctrl-C only cancels a task, which a blocking read never notices."""
    previous = signal.signal(sent, handler)
    try:
        yield
    finally:
        signal.signal(sent, previous)


def safe(text: object) -> str:
    """Foreign text made inert: whatever a terminal would obey or hide is spelt out as an escape."""
    return _UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1], str(text))


def one_line(text: object, width: int | None = None) -> str:
    """As `safe`, and unable to pass for a line of the command's own. Past `width` it is cut."""
    line = safe(text).replace("\n", r"\n").replace("\t", r"\t")
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def echo(text: object = "", *, nl: bool = True, err: bool = False, **style: Any) -> None:
    """Prints text safely. `style` is as for `typer.style`, and applies only at a terminal."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    shown = safe(text).encode(encoding, "backslashreplace").decode(encoding)
    typer.echo(typer.style(shown, **style) if style and not os.environ.get("NO_COLOR") else shown, nl=nl, err=err)


def note(text: object) -> None:
    """Prints to standard error, which keeps standard output for data."""
    echo(text, err=True)


def report(error: HandrailError) -> None:
    note(f"Error: {one_line(error.message)} ({error.code})")


def json_text(value: Any) -> str:
    """Structs, dataclasses and plain values as JSON in printable ASCII, which no terminal obeys."""
    return json.dumps(msgspec.to_builtins(value), indent=2)


def print_json(value: Any) -> None:
    typer.echo(json_text(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns, a row to a line, so that ids can be copied and lines searched."""
    lines = [list(headings), *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        echo("  ".join(cells).rstrip(), **({"bold": True} if line is lines[0] else {}))

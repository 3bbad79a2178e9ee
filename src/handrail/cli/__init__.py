"""The `handrail` command. Each command lives in a file of its own, and imports any extra lazily."""

import typer

from handrail.cli import answering, audit, chat, check, exchange, reading, serve, store, token, worker
from handrail.cli.common import Commands
from handrail.cli.demo.command import demo

app = typer.Typer(
    name="handrail",
    help="Talk to, inspect and operate conversations that pass between AI agents.",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


# One line for each command, in the order of `handrail --help`.
app.command()(demo)
app.command()(chat.chat)
app.command()(reading.threads)
app.command()(reading.show)
app.command()(reading.waits)
app.command()(answering.approve)
app.command()(answering.reject)
app.command()(answering.resolve)
app.command()(answering.cancel)
app.command()(answering.recover)
app.command()(exchange.export)
app.command("import")(exchange.import_)
app.command()(check.check)
app.command()(serve.serve)
app.add_typer(token.app, name="token")
app.command()(worker.worker)
app.add_typer(store.app)
app.command()(audit.audit)
app.command()(audit.graph)


def main() -> None:
    app(prog_name="handrail")

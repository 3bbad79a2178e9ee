"""The `handrail` command. Each command lives in a file of its own, and imports any extra only when it runs."""

import typer

from handrail.cli.common import Commands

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


@app.callback()
def _root() -> None:
    pass


# One line for each command, in the order of `handrail --help`: app.command()(module.function)


def main() -> None:
    app(prog_name="handrail")

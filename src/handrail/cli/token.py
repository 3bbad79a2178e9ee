"""`handrail token`: the bearer tokens that a host accepts."""

import re
from typing import Annotated

import typer

from handrail import Principal, Runtime
from handrail.cli.common import JsonOption, RuntimeArgument, echo, note, print_json, print_table, run_in
from handrail.cli.narration import moment
from handrail.errors import HandrailError, invalid_config
lazy from handrail.host import Caller, Tokens
lazy from handrail.host.tokens import Token
lazy from handrail.stores.memory import MemoryStore

app = typer.Typer(help="Create, list and revoke the tokens that `handrail serve` accepts.", no_args_is_help=True)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@app.command()
def create(
    runtime: RuntimeArgument,
    principal: Annotated[str, typer.Option(metavar="SUBJECT", help="Whose token it is.")],
    can: Annotated[
        str, typer.Option(metavar="NAMES", help="Any of submit, read, approve and operate, with commas.")
    ] = "submit,read",
    agents: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES", help="Entry agents that it may start with, with commas.  [default: the present ones]"
        ),
    ] = None,
    tenant: Annotated[str, typer.Option(metavar="NAME", help="The principal's tenant.")] = "default",
    expires_in: Annotated[
        str | None, typer.Option(metavar="TIME", help="Its lifetime, such as 90s, 12h or 30d.")
    ] = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    caller = Caller(Principal(principal, tenant), _names(can), None if agents is None else _names(agents))
    lifetime = None if expires_in is None else _seconds(expires_in)

    async def store(loaded: Runtime) -> str:
        if isinstance(loaded.store, MemoryStore):
            raise invalid_config('a ":memory:" store would forget the token at once; give the Runtime a file')
        return await Tokens(loaded).create(caller, expires_in=lifetime)

    echo(run_in(runtime, store, creates=True))


@app.command("list")
def list_tokens(
    runtime: RuntimeArgument,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    json: JsonOption = False,
) -> None:
    """List the tokens, without their secrets."""

    async def read(loaded: Runtime) -> list[Token]:
        return [token async for token in Tokens(loaded).list(tenant)]

    tokens = sorted(run_in(runtime, read), key=lambda token: token.created_at)
    if json:
        fields = ("id", "principal", "can", "agents", "created_at", "expires_at")
        print_json([{name: getattr(token, name) for name in fields} for token in tokens])
    elif tokens:
        print_table(("ID", "TENANT", "PRINCIPAL", "CAN", "AGENTS", "EXPIRES"), map(_row, tokens))
    else:
        note("There are no tokens.")


@app.command()
def revoke(
    runtime: RuntimeArgument,
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="The token, or its id from `list`.")],
) -> None:
    """Revoke a token, on every host at once."""
    if not run_in(runtime, lambda loaded: Tokens(loaded).revoke(token.strip())):
        raise HandrailError("NOT_FOUND", "there is no such token; `handrail token list` shows the ids")
    note("Revoked.")


def _names(listed: str) -> list[str]:
    return listed.replace(",", " ").split()


def _seconds(lifetime: str) -> float:
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhd]?)", lifetime.strip().lower())
    if not found:
        raise HandrailError("INVALID_INPUT", f'--expires-in takes a time such as 90s, 12h or 30d, not "{lifetime}"')
    return float(found[1]) * _SECONDS[found[2] or "s"]


def _row(token: Token) -> tuple[str, ...]:
    who, ends = token.principal, token.expires_at
    expiry = "never" if ends is None else moment(ends)
    listed = (",".join(token.can), ",".join(token.agents))
    return token.id, who.tenant, who.subject, *listed, "expired" if token.is_expired else expiry

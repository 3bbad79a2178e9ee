"""Runs the team on a copy of the sample project, and prints each decision of the gate."""

import argparse
import asyncio
import shutil
import tempfile
from pathlib import Path

from handrail import HandrailError, Runtime
from handrail.testing import ScriptedModel

from .script import STEPS
from .team import team


async def mend(model: str | None, folder: Path) -> None:
    investigator = team(model or ScriptedModel(STEPS))
    async with Runtime([investigator], store=":memory:", deps=folder) as runtime:
        result = await runtime.run(investigator, "A cent goes missing when a bill is split.")
        for record in await runtime.audit(result.thread):
            print(f"{record.source} -> {record.target}: {record.verdict}", *record.problems, sep="\n    ")
    print(repr(result.output))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help='such as "anthropic:claude-sonnet-4-5"; without it, a script plays the agents')
model = parser.parse_args().model
with tempfile.TemporaryDirectory() as scratch:
    try:
        asyncio.run(mend(model, Path(shutil.copytree(Path(__file__).parent / "project", Path(scratch, "project")))))
    except HandrailError as error:
        raise SystemExit(str(error)) from None

"""The demo's crash: a second process approves the refund, and is killed once the money has gone out."""

import asyncio
import os
import sys
from pathlib import Path

from msgspec import Struct, json

from handrail import HandrailError, Runtime
from handrail.cli.demo.desk import build_desk
from handrail.cli.demo.shop import Shop
lazy from handrail.models import OpenAICompatible

API_KEY_VARIABLE = "HANDRAIL_API_KEY"

_PAID = b"paid\n"


class Setup(Struct, frozen=True):
    """Enough for any process to build the same desk."""

    folder: str
    model: str | None = None
    base_url: str | None = None
    context_window: int | None = None

    def desk(self, shop: type[Shop] = Shop) -> Runtime:
        model: object = self.model
        settings = {"context_window": self.context_window} if self.context_window else {}
        if self.model and self.base_url:
            model = OpenAICompatible(self.model, base_url=self.base_url, api_key=os.environ.get(API_KEY_VARIABLE))
            settings["temperature"] = 0  # Small local models lose the format of a tool call at their default.
        return build_desk(shop(Path(self.folder)), model, settings)


async def kill_inside_refund(setup: Setup, wait_id: str, by: str) -> int | None:
    """The id of the process that was killed, or None if the shop refused the refund and the process ended."""
    pipe = asyncio.subprocess.PIPE
    # A session of its own keeps Ctrl-C from it: it ends when its standard input does.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, start_new_session=True
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.encode((setup, wait_id, by)) + b"\n")
        if await process.stdout.readline() == _PAID:
            return process.pid
        if await process.wait():
            raise HandrailError("CONFLICT", "the demo's second process failed before it reached the refund")
        return None
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


class _StallingShop(Shop):
    def refund(self, order: int, reference: str) -> str:
        super().refund(order, reference)
        os.write(sys.stdout.fileno(), _PAID)
        sys.stdin.buffer.read()
        os._exit(1)


async def _approve(setup: Setup, wait_id: str, by: str) -> None:
    async with setup.desk(_StallingShop) as runtime:
        await runtime.approve(wait_id, by=by)


if __name__ == "__main__":
    asyncio.run(_approve(*json.decode(sys.stdin.buffer.readline(), type=tuple[Setup, str, str])))

"""The demo's conversation: the ordinary one, with a way to crash the refund and a sample that does."""

from handrail import Principal, Runtime
from handrail.cli.common import echo, print_table
from handrail.cli.conversation import Conversation
from handrail.cli.demo.crash import Setup, kill_inside_refund
from handrail.cli.demo.shop import Shop
from handrail.cli.narration import aside, counted

_SAMPLE = ("Where are my headphones?", "I was also charged twice for the desk lamp.")


class Tour(Conversation):
    question = "approve? [y]es, [n]o, or [k]ill a process inside the refund: "
    if_waiting = "withdraw"
    help = (
        f"{Conversation.help}\n/kill                       approve in a second process, and kill it inside the refund"
    )

    def __init__(self, runtime: Runtime, setup: Setup) -> None:
        super().__init__(runtime, "triage", Principal("customer"), by="supervisor")
        self.short_answers |= {"k": "/kill", "kill": "/kill"}
        self.takes_short_answers = True
        self._setup = setup
        self._shop: Shop = runtime.deployment.deps

    async def play_sample(self) -> None:
        for line in _SAMPLE:
            await self.play(iter([line]))
            if self.has_failed:
                return
            if self.pending:
                await self.play(iter(["k"]))
            echo()

    async def obey(self, command: str, rest: str) -> None:
        if command != "/kill" or not self.pending:
            return await super().obey("/approve" if command == "/kill" else command, rest)
        wait, before = self.pending, len(self._shop.refunds())
        pid = await kill_inside_refund(self._setup, wait.id, self.approver.subject)
        if pid is None:
            aside("the shop paid nothing, so there was no refund to die in")
        else:
            self.narrator.catch_up((await self.runtime.turns(wait.thread, limit=1))[0].events)
            aside(f"killed process {pid}: it had paid the refund, but not yet recorded that", fg="red")
            aside("recovering: the run asks the shop what happened, and does not pay again", fg="red")
            await self.runtime.recover()
        await self.follow(await self.runtime.attach(wait.run))
        refunds = self._shop.refunds()
        echo(f"\nThe shop made {counted(len(refunds) - before, 'refund')} for that call. Its refunds table:")
        return print_table(("ORDER", "AMOUNT", "REFERENCE"), refunds)

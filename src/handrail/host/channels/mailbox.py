"""A conversation's unfinished business with its channel, as one stored record that is gone when there is none.

A message passes from `inbox` to `watched` to `outbox`. Each step is one compare-and-swap and can be done again, so
a crash at any point loses nothing.
"""

from collections.abc import Callable

from msgspec import Struct, json

from handrail.definitions.policy import Principal
from handrail.host.channels.channel import Address, Reply
from handrail.stores.protocol import Document, Store


class Letter(Struct, frozen=True):
    key: str
    text: str


class Watch(Struct):
    """A run that may yet reply. Its events up to `seq` have been read, and the user was told of `waits`."""

    run: str
    seq: int = 0
    waits: list[str] = []


class Mailbox(Struct):
    """Only the process `owner` works on it while that lives. The last three fields are of the first reply."""

    thread: str
    principal: Principal
    address: Address
    owner: str | None = None
    inbox: list[Letter] = []
    watched: list[Watch] = []
    outbox: list[Reply] = []
    attempts: int = 0
    not_before: float = 0
    failing_since: float | None = None

    @property
    def backlog(self) -> int:
        return len(self.inbox) + len(self.watched) + len(self.outbox)


decode = json.Decoder(Mailbox).decode


class Mailboxes:
    def __init__(self, store: Store, channel: str) -> None:
        self._store = store
        self.kind = f"mailbox:{channel}"

    async def get(self, thread: str) -> Mailbox | None:
        document = await self._store.document(self.kind, thread)
        return decode(document.body) if document else None

    async def change(self, thread: str, edit: Callable[[Mailbox], object], new: Mailbox | None = None) -> None:
        """Edits the mailbox, or `new` if there is none. `edit` is called again if another writer gets in first."""
        while True:
            old = await self._store.document(self.kind, thread)
            if old is None and new is None:
                return
            box = decode(old.body if old else json.encode(new))
            edit(box)
            document = self._document(self.kind, thread, json.encode(box), box) if box.backlog else None
            if document == old or await self._store.swap_document(old, document):
                return

    async def has_receipt(self, letter: Letter) -> bool:
        return await self._store.document("receipt", letter.key) is not None

    async def add_receipt(self, letter: Letter, box: Mailbox) -> None:
        """It outlives the mailbox, so that a late redelivery is not answered a second time."""
        await self._store.swap_document(None, self._document("receipt", letter.key, b"", box))

    @staticmethod
    def _document(kind: str, key: str, body: bytes, box: Mailbox) -> Document:
        return Document(kind, key, body, box.principal.tenant, box.principal.subject, box.thread)

"""What a store keeps, and the one protocol through which it is reached.

The journal's rows are the truth. Every other record is an index into them, written in the same transaction,
or belongs to no thread at all.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from handrail.definitions.policy import Principal
from handrail.journal.values import Status, Wait

MAX_BROADCAST_BYTES = 7999


class Stale(Exception):
    """Another writer got there first, so the commit was refused whole."""


class Row(Struct, frozen=True, gc=False):
    """One commit's entries. A row is refused unless it follows the journal's last: this is the fence."""

    journal: str
    seq: int
    time: float
    body: bytes


class ThreadRecord(Struct, frozen=True, gc=False):
    """A fold of the thread starts at row `base`. `root` is the first thread of its chain of moves."""

    id: str
    journal: str
    root: str
    tenant: str
    subject: str
    holder: str | None
    moved_to: str | None
    base: int
    created_at: float
    updated_at: float


class RunRecord(Struct, frozen=True, gc=False):
    """A run began on `origin` at row `seq` of `journal`, and is now on `thread`. `owner` is working on it.

    A turn that has not begun has no journal: `request` holds the turn while it is queued, or why it never ran.
    """

    id: str
    root: str
    origin: str
    thread: str
    tenant: str
    subject: str
    status: Status
    owner: str | None
    journal: str | None = None
    seq: int = 0
    request: bytes | None = None


def belongs_to(record: ThreadRecord | RunRecord, principal: Principal) -> bool:
    return record.tenant == principal.tenant and record.subject == principal.subject


class Key(Struct, frozen=True, gc=False):
    """A request's key, hashed. `digest` stands for its input, and is empty once the run has been removed."""

    hash: str
    digest: str
    run: str


class Document(Struct, frozen=True):
    """A record that is part of no journal, such as a deployment's manifest or a token.

    `delete` and `purge` remove those of a `thread`, and `erase` those of a `subject`.
    """

    kind: str
    key: str
    body: bytes
    tenant: str = ""
    subject: str | None = None
    thread: str | None = None


class Commit(Struct):
    """Changes that are made together or not at all. With `sync`, they are on disk when the commit returns.

    `step` says what happens to `run`. To "begin" is refused if a turn is queued on the same root, and to "claim"
    is refused unless the run is still queued. To "dispatch" leaves it as it is. A key that is already used is
    refused too. `charge` is added to each of `budgets`, whatever their limits unless `within_limits` is set. With
    `dispatch`, a job for a worker to take up `run` is part of it.
    """

    rows: Sequence[Row] = ()
    sync: bool = False
    new_thread: ThreadRecord | None = None
    thread: ThreadRecord | None = None
    run: RunRecord | None = None
    step: Literal["queue", "begin", "claim", "update", "dispatch"] = "update"
    keys: Sequence[Key] = ()
    freed_keys: Sequence[str] = ()
    opened: Sequence[Wait] = ()
    closed: Sequence[str] = ()
    documents: Sequence[Document] = ()
    budget_limits: Sequence[tuple[str, int]] = ()
    budgets: Sequence[str] = ()
    charge: int = 0
    within_limits: bool = False
    dispatch: bool = False


class Page(Struct, frozen=True):
    """Which records to list. `after` is the id of the last one on the page before."""

    tenant: str | None = None
    subject: str | None = None
    after: str | None = None
    limit: int = 100


class Doomed(Struct, frozen=True):
    """What to remove: one thread, all of a principal's, or those last written before a time."""

    thread: str | None = None
    principal: Principal | None = None
    before: float | None = None
    even_if_unfinished: bool = False


class Store(Protocol):
    """Every method may raise STORAGE_UNAVAILABLE. A store opens on first use, and again after `close`."""

    # Whether it is meant for many users, so that no turn may go without a principal.
    needs_principal: bool
    # Whether it can dispatch runs to workers.
    has_workers: bool

    @property
    def owner(self) -> str:
        """This process's mark on the runs that it works on."""

    async def is_alive(self, owner: str) -> bool: ...

    async def commit(self, commit: Commit) -> None:
        """Raises `Stale` if any part of it is refused."""

    async def rows(self, journal: str, start: int, limit: int) -> list[Row]: ...

    async def head(self, journal: str) -> int:
        """How many rows a journal has."""

    async def thread(self, thread_id: str) -> ThreadRecord | None: ...

    async def threads(self, page: Page) -> list[ThreadRecord]:
        """Newest first."""

    async def run(self, run_id: str) -> RunRecord | None: ...

    async def unfinished(self, root: str | None = None, limit: int | None = None) -> list[RunRecord]:
        """The queued and running runs, oldest first."""

    async def disown(self, run_id: str) -> None:
        """Gives up a run of this owner's, so that another may take it at once."""

    async def request_cancel(self, run_id: str) -> None: ...

    async def cancel_requests(self) -> list[str]:
        """This owner's running runs that someone has asked to cancel."""

    async def key(self, key_hash: str) -> Key | None: ...

    async def wait(self, wait_id: str) -> Wait | None:
        """The wait, if it is open."""

    async def waits(self, page: Page) -> list[Wait]:
        """The open waits, those of the oldest run first."""

    async def expired_waits(self, now: float) -> list[Wait]: ...

    async def budget(self, name: str) -> tuple[int, int] | None:
        """What has been spent or reserved, and the limit."""

    async def document(self, kind: str, key: str) -> Document | None: ...

    async def documents(self, kind: str, page: Page) -> list[Document]:
        """In the order of their keys."""

    async def swap_document(self, old: Document | None, new: Document | None) -> bool:
        """Creates, replaces or removes a document durably, but only if its body is still `old`'s."""

    async def remove(self, doomed: Doomed) -> int:
        """Removes threads for good and counts them. Only a principal's go if they are unfinished or waiting."""

    async def close(self) -> None: ...


@runtime_checkable
class Broadcaster(Protocol):
    """A store that also carries messages between its processes. They are not kept, and may be lost."""

    on_broadcast: Callable[[str], None] | None

    def broadcast(self, messages: Sequence[str]) -> None:
        """Each takes at most `MAX_BROADCAST_BYTES`, and holds no NUL."""

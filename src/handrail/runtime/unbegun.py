"""A turn that has no journal: it is queued, was refused, or joined another run."""

from msgspec import Struct, json

from handrail.engine.opening import Turn
from handrail.errors import HandrailError
from handrail.journal.values import Failure, Status
from handrail.stores.protocol import RunRecord

UNREADABLE = Failure("INVALID_INPUT", "the stored request of this turn cannot be read; send it again")


class Unbegun(Struct, frozen=True, omit_defaults=True):
    """What a run's record holds in place of a journal: its turn, why that was refused, or the run that stands
    for it."""

    turn: Turn | None = None
    error: Failure | None = None
    same_as: str | None = None
    input_accepted: bool = True

    @classmethod
    def of(cls, record: RunRecord) -> Unbegun:
        try:
            return json.decode(record.request or b"{}", type=cls)
        except ValueError, HandrailError:
            return cls(error=UNREADABLE)

    def record(self, turn: Turn, root: str, thread: str, status: Status, owner: str | None = None) -> RunRecord:
        who = turn.principal
        return RunRecord(
            turn.run, root, thread, thread, who.tenant, who.subject, status, owner, request=json.encode(self)
        )

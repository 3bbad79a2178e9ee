"""A thread's messages: each agent's view of them, and how much room they take."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from handrail.history.crossing import Crossing, without_arguments
from handrail.history.redaction import redacted
from handrail.history.reference import from_turn
from handrail.history.view import View
from handrail.journal.values import Frame, SavedView
from handrail.messages import TURN_SPAN, Message, media_bytes, message_bytes

# The view that holds only the user's messages and the final replies. No agent can have this name.
PUBLIC = ""

_BLOCKED = "[This message was blocked.]"


class Conversation:
    """`turns` has the bytes of each turn, and those of them that are media; no view is much larger than their sum."""

    __slots__ = ("media_size", "size", "turns", "views")

    def __init__(self, saved: dict[str, SavedView] | None = None) -> None:
        self.views = {PUBLIC: View()}
        self.turns: dict[int, tuple[int, int]] = {}
        self.size = self.media_size = 0
        if saved:
            self.views |= {name: View(each.messages, each.redactions, each.left_at) for name, each in saved.items()}
            for message in sorted({m for each in saved.values() for m in each.messages}, key=lambda m: m.at):
                self._count([message])

    def saved(self, with_messages_of: Iterable[str] = ()) -> dict[str, SavedView]:
        full = set(with_messages_of)
        return {
            name: SavedView(tuple(view.transcript) if name in full else (), view.redactions, view.left_at)
            for name, view in self.views.items()
            if name != PUBLIC
        }

    def add(self, agent: str, messages: list[Message], public: bool = False) -> None:
        size = self._count(messages)
        self.views[agent].extend(messages, size)
        if public:
            self.views[PUBLIC].extend(messages, size)

    def unseen_from(self, agent: str) -> int:
        """The position from which an agent has been shown nothing."""
        return self.views[agent].left_at + 1 if agent in self.views else 0

    def cross_back(self, agent: str, source: str, crossing: Crossing, turn: int, latest: int) -> None:
        """Gives an agent its own view again, with what crosses of all that was said since it left."""
        view = (self.views.get(agent) or View()).hiding(crossing.redactions)
        start = max(view.left_at + 1, crossing.earliest(turn, latest))
        view.extend(crossing.apply(self.views[source].since(start), start, turn, latest))
        self.views[agent] = view

    def floor_to_fit(self, incoming: int, incoming_media: int, room: int, text_room: int) -> int:
        """The oldest turn to keep, or 0 to keep all. A quarter of the room is left for the turn to come, and
        dropping goes down to half, so that the start of a request then stays the same for many turns."""
        size, text = self.size + incoming, self.size - self.media_size + incoming - incoming_media
        if size * 4 <= room * 3 and text * 4 <= text_room * 3:
            return 0
        floor, newest = 0, max(self.turns, default=0)
        for turn, (turn_size, turn_media) in self.turns.items():
            share = 3 if turn == newest else 2
            if size * 4 <= room * share and text * 4 <= text_room * share:
                break
            size, text, floor = size - turn_size, text - turn_size + turn_media, turn + 1
        return floor

    def drop_before(self, floor: int, stack: Sequence[Frame]) -> None:
        start = floor * TURN_SPAN
        briefs = {frame.standing.agent: [frame.brief] for frame in stack if frame.brief and frame.brief.at < start}
        self.views = {
            name: View(
                [redacted(brief, view.redactions) for brief in briefs.get(name, ())]
                + from_turn(view.since(start), floor),
                view.redactions,
                view.left_at,
            )
            for name, view in self.views.items()
        }
        self.turns = {turn: sizes for turn, sizes in self.turns.items() if turn >= floor}
        self.size = sum(size for size, _ in self.turns.values())
        self.media_size = sum(media for _, media in self.turns.values())

    def block(self, at: int | None, call_id: str | None) -> None:
        """Takes a user's message, and the arguments of the handoff that may repeat it, out of every view."""

        def blocked(message: Message) -> Message:
            if message.at == at and message.role == "user":
                return replace(message, content=_BLOCKED, media=())
            return without_arguments(message, call_id)

        self.views = {
            name: View(map(blocked, view.since(0)), view.redactions, view.left_at) for name, view in self.views.items()
        }

    def _count(self, messages: list[Message]) -> int:
        size = media = 0
        for message in messages:
            size += message_bytes(message)
            if message.media:
                media += media_bytes(message.media)
        turn = messages[0].at // TURN_SPAN
        before = self.turns.get(turn)
        self.turns[turn] = (before[0] + size, before[1] + media) if before else (size, media)
        self.size += size
        self.media_size += media
        return size

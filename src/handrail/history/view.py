"""One agent's view of a conversation.

A target's view starts as a pointer into its source's, and is worked out only when it is read. So neither a
transfer nor the replay of one costs more on an old thread than on a new one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, overload

from msgspec import Struct

from handrail.history.crossing import Crossing, position
from handrail.history.redaction import Memo, Redactions, merged, redacted
from handrail.messages import TURN_SPAN, Message, message_bytes

# A list that only ever grows, and how much of it counts.
_Segment = tuple[list[Message], int]


class Transcript(Sequence[Message]):
    """A view's messages at one moment, without a copy of them."""

    __slots__ = ("_segments",)

    def __init__(self, segments: tuple[_Segment, ...]) -> None:
        self._segments = segments

    def __len__(self) -> int:
        return sum(length for _, length in self._segments)

    def __iter__(self) -> Iterator[Message]:
        return chain.from_iterable(islice(messages, length) for messages, length in self._segments)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return list(self)[index]
        from_end = index if index < 0 else index - len(self)
        if from_end < 0:
            for messages, length in reversed(self._segments):
                if -from_end <= length:
                    return messages[length + from_end]
                from_end += length
        raise IndexError(index)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class _Origin(Struct):
    """The source's view as it stood at a transfer, and what was let across."""

    source: View
    length: int
    size: int
    crossing: Crossing
    turn: int
    latest: int

    def since(self, start: int) -> list[Message]:
        start = max(start, self.crossing.earliest(self.turn, self.latest))
        return self.crossing.apply(
            self.source.since(start, self.length), start, self.turn, self.latest, self.source.memo
        )


class View:
    """`left_at` is the position at which its agent last stopped holding the conversation."""

    __slots__ = ("_inherited", "_origin", "_own", "_own_size", "left_at", "memo", "redactions")

    def __init__(self, messages: Iterable[Message] = (), redactions: Redactions = (), left_at: int = 0) -> None:
        self._origin: _Origin | None = None
        self._inherited: tuple[tuple[_Segment, ...], int] | None = ((), 0)
        self._own = list(messages)
        self._own_size = sum(map(message_bytes, self._own)) if self._own else 0
        self.redactions = redactions
        self.left_at = left_at
        self.memo: Memo = {}

    def fork(self, crossing: Crossing, turn: int, latest: int) -> View:
        """A new view of what crosses from this one. It goes on hiding whatever this one hides."""
        view = View((), merged(self.redactions, crossing.redactions))
        view._origin = _Origin(self, len(self._own), self._own_size, crossing, turn, latest)
        view._inherited, view.memo = None, self.memo
        return view

    def extend(self, messages: Sequence[Message], size: int | None = None) -> None:
        if self.redactions:
            messages, size = [redacted(message, self.redactions) for message in messages], None
        self._own += messages
        self._own_size += sum(map(message_bytes, messages)) if size is None else size

    def since(self, start: int, length: int | None = None) -> list[Message]:
        """The messages from a position on, at a cost that depends only on how many they are."""
        own = self._own[bisect_left(self._own, start, key=position) : length]
        return self._origin.since(start) + own if self._origin else own

    def rest_of_turn(self, start: int) -> Iterator[Message]:
        """The messages from a position to the end of its turn, found at a cost that does not depend on their age."""
        end = (start // TURN_SPAN + 1) * TURN_SPAN
        for messages, length in self._segments():
            first = bisect_left(messages, start, 0, length, key=position)
            yield from messages[first : bisect_left(messages, end, first, length, key=position)]

    def hiding(self, redactions: Redactions) -> View:
        """This view, or a copy if it does not yet hide all of these."""
        combined = merged(self.redactions, redactions)
        if combined == self.redactions:
            return self
        return View((redacted(message, combined) for message in self.since(0)), combined, self.left_at)

    def detached(self) -> View:
        """This view with no pointer into another, so that chains of them cannot grow without end."""
        return View(self.since(0), self.redactions, self.left_at) if self._origin else self

    @property
    def transcript(self) -> Transcript:
        return Transcript(self._segments())

    @property
    def size(self) -> int:
        return (self._inherited or self._inherit())[1] + self._own_size

    def _segments(self) -> tuple[_Segment, ...]:
        return (*(self._inherited or self._inherit())[0], (self._own, len(self._own)))

    def _inherit(self) -> tuple[tuple[_Segment, ...], int]:
        origin = self._origin
        assert origin is not None
        if origin.crossing.changes_nothing:
            segments, size = origin.source._inherited or origin.source._inherit()
            self._inherited = (*segments, (origin.source._own, origin.length)), size + origin.size
        else:
            messages = origin.since(0)
            self._inherited = ((messages, len(messages)),), sum(map(message_bytes, messages))
        return self._inherited

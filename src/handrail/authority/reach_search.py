"""Finding the ways through a graph on which no agent is entered twice.

Handing to an agent that is on the stack pops back to it and gives it nothing new, so only such ways count.
A visit is an agent under one authority. Sets of visits and of deeds are the bits of an integer, which keeps
a search of the largest graph to milliseconds.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct

# Whether any way avoids repeats is NP-hard in general. Past this many steps the answer is "perhaps".
MAX_EXTRA_STEPS = 300_000


class Visit(Struct):
    """`onward` holds the visits that it may hand to, and `deeds` what it may do itself."""

    agent: str
    onward: int = 0
    deeds: int = 0


class Trail(Struct, frozen=True, gc=False):
    """A way to a visit. `repeats` is the last visit on it that entered an agent for a second time."""

    visit: int
    path: tuple[str, ...]
    repeats: int | None = None


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Search:
    def __init__(self, visits: list[Visit]) -> None:
        self._visits = visits
        self._of_agent: dict[str, int] = {}
        for number, visit in enumerate(visits):
            self._of_agent[visit.agent] = self._of_agent.get(visit.agent, 0) | 1 << number
        self._steps_left = MAX_EXTRA_STEPS

    def find(self, start: int, usable: Mapping[str, int], wanted: int) -> Iterator[tuple[int, Trail]]:
        """Each wanted deed that can be reached, when an agent may hand only to the visits that are `usable` by it.

        A trail that `repeats` means that the search gave up before it could rule the deed out.
        """
        doubtful, doubts = 0, []
        for trail in self._walk(start, usable, 0):
            deeds = self._visits[trail.visit].deeds & wanted
            if trail.repeats is not None:
                doubts += [(deed, trail) for deed in bits(deeds & ~doubtful)]
                doubtful |= deeds
            elif deeds:
                yield from ((deed, trail) for deed in bits(deeds))
                if not (wanted := wanted ^ deeds):
                    return
        for deed, trail in doubts:
            if wanted >> deed & 1 and (settled := self._settle(start, usable, deed, trail)):
                yield deed, settled

    def _walk(self, start: int, usable: Mapping[str, int], banned: int) -> Iterator[Trail]:
        """The shortest trail to each visit, whether or not it repeats an agent."""
        entry = self._visits[start].agent
        unseen = ~(banned | self._of_agent[entry])
        trails = [Trail(start, (entry,))]
        yield trails[0]
        for trail in trails:
            visit = self._visits[trail.visit]
            new = visit.onward & usable[visit.agent] & unseen
            if not new:
                continue
            unseen ^= new
            for number in bits(new):
                agent, repeats = self._visits[number].agent, trail.repeats
                if agent in trail.path:
                    repeats = number
                trails.append(Trail(number, (*trail.path, agent), repeats))
                yield trails[-1]

    def _settle(self, start: int, usable: Mapping[str, int], deed: int, doubt: Trail) -> Trail | None:
        """A true way either avoids the visit that repeated an agent, or uses no other visit of that agent."""
        cases = [(0, doubt)]
        while cases:
            banned, trail = cases.pop()
            assert trail.repeats is not None
            if self._steps_left <= 0:
                return doubt
            repeat = 1 << trail.repeats
            for ban in (repeat, self._of_agent[self._visits[trail.repeats].agent] ^ repeat):
                found = self._nearest(start, usable, banned | ban, deed)
                if found and found.repeats is None:
                    return found
                if found:
                    cases.append((banned | ban, found))
        return None

    def _nearest(self, start: int, usable: Mapping[str, int], banned: int, deed: int) -> Trail | None:
        for trail in self._walk(start, usable, banned):
            self._steps_left -= 1
            if self._visits[trail.visit].deeds >> deed & 1:
                return trail
        return None

"""The pages that staff read: threads, one thread, the inbox and the agents."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from handrail.definitions.graph import Edge, Graph
from handrail.errors import if_found
from handrail.host.console.diagram import draw
from handrail.host.console.rendering import address
from handrail.host.console.story import Story, previews, read_story
from handrail.host.console.visit import ConsoleRoute, SignedIn, go_to

router = APIRouter(route_class=ConsoleRoute)

THREADS_PER_PAGE = 25
WAITS_PER_PAGE = 20
MESSAGES_PER_PAGE = 100

Place = Annotated[int | None, Query(ge=0)]


@router.get("/")
async def threads(visit: SignedIn, q: str = "", after: str | None = None) -> Response:
    access, q = visit.access, q.strip()
    if not access.caller.is_staff:
        return go_to("chat")
    found = await access.threads(subject=q or None, after=after, limit=THREADS_PER_PAGE + 1)
    if q and not found and after is None and (named := await if_found(access.thread(q))):
        return go_to(address("thread", id=named.id))
    shown, more = found[:THREADS_PER_PAGE], found[THREADS_PER_PAGE:]
    stories = await previews(access, shown)
    return await visit.page("threads", stories=stories, q=q, after=after, older=shown[-1].id if more else None)


@router.get("/thread")
async def thread(visit: SignedIn, id: str, on: str | None = None, before: Place = None) -> Response:
    visit.access.require("operate")
    story = await read_story(visit.access, await visit.access.thread(id), on, before)
    graph = visit.host.runtime.graph
    return await visit.page("thread", story=story, diagram=draw(graph, story), ways_out=_ways_out(graph, story))


@router.get("/seen")
async def seen(visit: SignedIn, id: str, by: str, before: Place = None) -> Response:
    visit.access.require("operate")
    story = await read_story(visit.access, await visit.access.thread(id))
    # A view stays behind when a conversation moves, so it is on the last thread that has one.
    for each in story.threads[::-1]:
        if messages := await visit.access.messages(each.id, by):
            break
    end = len(messages) if before is None else min(before, len(messages))
    start = max(0, end - MESSAGES_PER_PAGE)
    shown = {"by": by, "messages": messages[start:end], "start": start, "is_latest": end == len(messages)}
    return await visit.page("seen", story=story, diagram=draw(visit.host.runtime.graph, story), **shown)


@router.get("/inbox")
async def inbox(visit: SignedIn, after: str | None = None) -> Response:
    access = visit.access
    access.require("operate")
    found = await access.waits(after=after, limit=WAITS_PER_PAGE + 1)
    waits, more = found[:WAITS_PER_PAGE], found[WAITS_PER_PAGE:]
    stories = await previews(access, [await access.thread(id) for id in {wait.thread for wait in waits}])
    asked = {each.id: story.last_said(by_customer=True) for story in stories for each in story.threads}
    return await visit.page("inbox", waits=waits, asked=asked, after=after, newer=waits[-1].id if more else None)


@router.get("/agents")
async def agents(visit: SignedIn) -> Response:
    visit.access.require("operate")
    graph = visit.host.runtime.graph
    return await visit.page("agents", graph=graph, diagram=draw(graph))


def _ways_out(graph: Graph, story: Story) -> list[Edge]:
    """Where the person who holds a thread is likely to release it, its last agent first. The gate decides."""
    node = graph.nodes.get(story.last.agent)
    if node is None or not node.is_person:
        return []
    names = dict.fromkeys([*story.path[::-1], *(n for n, e in node.edges.items() if story.older or not e.back_only)])
    return [node.edges[name] for name in names if name in node.edges]

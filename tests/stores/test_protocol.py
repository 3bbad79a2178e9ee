"""What every store must do."""

import asyncio

import pytest
from msgspec.structs import replace

from handrail import Principal, Wait
from handrail.stores import open_store
from handrail.stores.protocol import Commit, Document, Doomed, Key, Page, Row, RunRecord, Stale, ThreadRecord

ANN, BOB, OTHER_ANN = Principal("ann", "acme"), Principal("bob", "acme"), Principal("ann", "other")


@pytest.fixture
async def opened(store):
    store = open_store(store)
    yield store
    await store.close()


def row(seq, journal="j-t", body=b"[]"):
    return Row(journal, seq, 1.5, body)


def thread(name="t", who=ANN):
    return ThreadRecord(name, f"j-{name}", name, who.tenant, who.subject, "triage", None, 0, 10.0, 10.0)


def run(name, status, on="t", who=ANN, owner=None):
    return RunRecord(name, on, on, on, who.tenant, who.subject, status, owner, f"j-{on}")


def wait(name, on="t", who=ANN, expires_at=None):
    return Wait(name, "approval", "billing", "refund", {"order": 7}, "d", "r", on, who, 1.0, expires_at)


async def begin(store, name="t", who=ANN, status="completed", **more):
    record = run(f"r-{name}", status, name, who)
    await store.commit(Commit([row(0, f"j-{name}")], new_thread=thread(name, who), run=record, step="begin", **more))


async def winners(store, commits):
    outcomes = await asyncio.gather(*map(store.commit, commits), return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, Stale) for outcome in outcomes)
    return [commit for commit, outcome in zip(commits, outcomes, strict=True) if outcome is None]


async def test_an_empty_store_finds_nothing(opened):
    finders = (opened.thread, opened.run, opened.key, opened.wait, opened.budget)
    assert [await find("x") for find in finders] == [None] * 5
    assert (await opened.rows("x", 0, 9), await opened.head("x"), await opened.document("x", "y")) == ([], 0, None)
    assert await opened.threads(Page()) == await opened.waits(Page()) == await opened.unfinished() == []


async def test_rows_come_back_as_they_went_in_and_after_a_close(opened):
    rows = [row(seq, body=bytes(range(256)) * seq) for seq in range(12)]
    for each in rows:
        await opened.commit(Commit([each]))
    await opened.close()
    assert (await opened.rows("j-t", 0, 99), await opened.rows("j-t", 9, 2)) == (rows, rows[9:11])
    assert await opened.head("j-t") == 12


@pytest.mark.parametrize("seq", [0, 1, 3])
async def test_a_row_that_does_not_follow_the_last_is_refused(opened, seq):
    await opened.commit(Commit([row(0)]))
    await opened.commit(Commit([row(1)]))
    with pytest.raises(Stale):
        await opened.commit(Commit([row(seq, body=b"late")]))
    assert await opened.rows("j-t", 0, 9) == [row(0), row(1)]


async def test_of_rivals_for_a_row_one_wins_and_bystanders_are_not_refused(opened):
    await begin(opened)
    rivals = [Commit([row(1, body=b"%d" % n)], keys=[Key(f"k{n}", "d", "r")]) for n in range(8)]
    bystanders = [Commit([row(0, f"j{n}")]) for n in range(8)]
    winner, *others = await winners(opened, rivals + bystanders)
    assert (others, await opened.rows("j-t", 1, 9)) == (bystanders, winner.rows)
    assert [key for n in range(8) if (key := await opened.key(f"k{n}"))] == winner.keys


@pytest.mark.parametrize(
    "fault",
    [
        {"rows": [row(0, "j-u"), row(0)]},
        {"new_thread": thread("t")},
        {"keys": [Key("new", "d", "r"), Key("used", "d", "r")]},
        {"step": "claim"},
        {"charge": 11},
    ],
    ids=lambda fault: next(iter(fault)),
)
async def test_a_commit_is_refused_whole(opened, fault):
    await begin(opened, keys=[Key("used", "d", "r-t")], opened=[wait("old")], budget_limits=[("a", 99), ("b", 10)])
    whole = Commit(
        [row(0, "j-u")],
        new_thread=thread("u"),
        run=run("r-u", "running", "u"),
        step="begin",
        keys=[Key("new", "d", "r-u")],
        opened=[wait("new", "u")],
        closed=["old"],
        documents=[Document("kind", "new", b"{}")],
        budgets=["a", "b"],
        charge=10,
        within_limits=True,
    )

    async def traces():
        found = [await opened.thread("u"), await opened.run("r-u"), await opened.key("new"), await opened.wait("new")]
        found += [await opened.head("j-u"), await opened.document("kind", "new"), not await opened.wait("old")]
        return {*map(bool, found), bool((await opened.budget("a"))[0])}

    with pytest.raises(Stale):
        await opened.commit(replace(whole, **fault))
    assert await traces() == {False}
    await opened.commit(whole)
    assert await traces() == {True}


async def test_a_threads_record_changes_but_keeps_its_age(opened):
    await begin(opened)
    changed = replace(thread(), holder="billing", moved_to="u", base=1, updated_at=20.0)
    await opened.commit(Commit([row(1)], thread=replace(changed, created_at=20.0)))
    assert await opened.thread("t") == changed


async def test_no_turn_begins_ahead_of_a_queued_one_and_that_is_claimed_once(opened):
    queued = replace(run("r1", "queued"), journal=None, request=b"{}")
    await opened.commit(Commit(run=queued, step="queue"))
    assert await opened.run("r1") == queued
    with pytest.raises(Stale):
        await opened.commit(Commit(run=run("r2", "running"), step="begin"))
    [claim] = await winners(opened, [Commit(run=run("r1", "running", owner=owner), step="claim") for owner in "abc"])
    assert await opened.unfinished("t") == [claim.run]


async def test_unfinished_runs_are_listed_oldest_first(opened):
    runs = [run("r3", "queued", "a"), run("r1", "running", "b"), run("r2", "running", "a"), run("r0", "waiting", "a")]
    for each in runs:
        await opened.commit(Commit(run=each, step="queue"))
    assert await opened.unfinished() == [runs[1], runs[2], runs[0]]
    assert await opened.unfinished("a", 1) == [runs[2]]
    await opened.commit(Commit(run=replace(runs[2], status="completed")))
    assert await opened.unfinished("a") == [runs[0]]


async def test_an_owner_gives_up_only_its_own_runs(opened):
    await begin(opened)
    for name, owner in (("mine", opened.owner), ("theirs", "0" * 16)):
        await opened.commit(Commit(run=run(name, "running", name, owner=owner), step="begin"))
        await opened.disown(name)
    assert [record.owner for record in await opened.unfinished()] == [None, "0" * 16]


async def test_an_owner_is_alive_until_it_closes_and_hears_of_cancels(durable_store):
    one, other = open_store(durable_store), open_store(durable_store)
    try:
        await one.unfinished()
        await one.commit(Commit(run=run("r", "running", owner=(owner := one.owner)), step="begin"))
        assert await other.is_alive(owner)
        await other.request_cancel("r")
        assert (await one.cancel_requests(), await other.cancel_requests()) == (["r"], [])
        await one.close()
        async with asyncio.timeout(60):
            while await other.is_alive(owner):
                await asyncio.sleep(0.01)
    finally:
        await asyncio.gather(one.close(), other.close())


async def test_a_freed_key_can_be_used_again(opened):
    await opened.commit(Commit(keys=[Key("k", "d", "r1")]))
    await opened.commit(Commit(freed_keys=["k"]))
    await opened.commit(Commit(keys=[Key("k", "e", "r2")]))
    assert await opened.key("k") == Key("k", "e", "r2")


async def test_lists_are_paged_and_filtered(opened):
    for name, who in zip("abcd", (ANN, BOB, OTHER_ANN, ANN), strict=True):
        document = Document("kind", name, b"{}", who.tenant, who.subject)
        await begin(opened, name, who, opened=[wait(name, name, who)], documents=[document])
    for page, ascending, newest_first in [
        (Page(), "abcd", "dcba"),
        (Page(limit=2), "ab", "dc"),
        (Page(after="b"), "cd", "a"),
        (Page("acme"), "abd", "dba"),
        (Page("acme", "ann"), "ad", "da"),
    ]:
        assert "".join(each.id for each in await opened.threads(page)) == newest_first
        assert "".join(each.id for each in await opened.waits(page)) == ascending
        assert "".join(each.key for each in await opened.documents("kind", page)) == ascending


async def test_waits_expire_and_close(opened):
    waits = [wait("a", expires_at=5.0), wait("b", expires_at=9.0), wait("c")]
    await begin(opened, opened=waits)
    assert (await opened.wait("c"), await opened.expired_waits(6.0)) == (waits[2], waits[:1])
    await opened.commit(Commit(closed=["a"]))
    assert (await opened.wait("a"), await opened.expired_waits(10.0)) == (None, waits[1:2])


async def test_a_budget_admits_up_to_its_limit_and_settles_past_it(opened):
    await opened.commit(Commit(budget_limits=[("b", 10)]))
    assert len(await winners(opened, [Commit(budgets=["b"], charge=2, within_limits=True) for _ in range(9)])) == 5
    await opened.commit(Commit(budgets=["b"], charge=3))
    await opened.commit(Commit(budget_limits=[("b", 2**53)], budgets=["b"], charge=-1))
    assert await opened.budget("b") == (12, 2**53)


async def test_a_document_is_swapped_only_by_whoever_saw_it(opened):
    first, second = Document("kind", "k", b"1"), Document("kind", "k", b"2", "acme", "ann", "t")
    swaps = [(None, first), (None, second), (second, None), (first, second), (first, second)]
    assert [await opened.swap_document(*swap) for swap in swaps] == [True, False, False, True, False]
    await opened.commit(Commit(documents=[first]))
    assert await opened.document("kind", "k") == second
    assert await opened.swap_document(second, None) and await opened.document("kind", "k") is None


@pytest.mark.parametrize(
    ("doomed", "left"),
    [
        (Doomed(thread="a"), "bcd"),
        (Doomed(thread="b"), "abcd"),
        (Doomed(thread="b", even_if_unfinished=True), "acd"),
        (Doomed(principal=ANN), "cd"),
        (Doomed(before=10.0), "abcd"),
        (Doomed(before=11.0), "bd"),
    ],
)
async def test_removal_takes_all_of_a_thread_and_nothing_of_another(opened, doomed, left):
    threads = {"a": (ANN, "completed"), "b": (ANN, "running"), "c": (OTHER_ANN, "failed"), "d": (BOB, "waiting")}
    for name, (who, status) in threads.items():
        document = Document("kind", name, b"{}", thread=name)
        await begin(opened, name, who, status, keys=[Key(name, "digest", f"r-{name}")], documents=[document])
    assert await opened.remove(doomed) == 4 - len(left)
    for name in threads:
        traces = [await opened.thread(name), await opened.run(f"r-{name}"), await opened.head(f"j-{name}")]
        traces += [(await opened.key(name)).digest, await opened.document("kind", name)]
        assert set(map(bool, traces)) == {name in left}
        assert len(await winners(opened, [Commit([row(1, f"j-{name}")])])) == (name in left)

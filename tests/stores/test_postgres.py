"""What is particular to PostgreSQL. All else is tested on it through the `store` fixture."""

import asyncio
import signal
import traceback

import psycopg
import pytest

from handrail import Budget, HandrailError
from handrail.stores import open_store
from handrail.stores.protocol import Commit, Document, Page, Row, Stale
from tests.postgres import Cluster, PgBouncer, execute, free_port, fresh_schema
from tests.workers.desk import CALL_MICROS, Desk, until, working

SECRET = "hunter2"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture(scope="module")
def cluster(needs_program):
    """A server that these tests may stop."""
    needs_program("initdb")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
async def stores(postgres_url):
    pair = [open_store(postgres_url), open_store(postgres_url)]
    yield pair
    for store in pair:
        await store.close()


async def ask(runtime, text, thread=None, **options):
    return await runtime.run("triage", text, thread=thread, principal="ann", **options)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ann:{secret}@127.0.0.1:{port}/desk", "refused"),
        ("ann@127.0.0.1:{port}/desk?password={secret}", "refused"),
        ("ann:{secret}@127.0.0.1:port/desk", "not of the form"),
        ("ann:a@{secret}@127.0.0.1:{port}/desk", "percent-encode"),
        ("ann:1/{secret}@127.0.0.1:{port}/desk", "percent-encode"),
        ("ann:1?{secret}@127.0.0.1:{port}/desk", "percent-encode"),
        ("ann:{secret}%zz@127.0.0.1:{port}/desk", "percent-encode"),
        ("ann:{secret}/desk", "not of the form"),
        ("ann:{secret}@127.0.0.1:{port}/desk?sslmod=require", "parameters' names"),
    ],
)
async def test_a_wrong_url_gives_one_line_without_the_password(desk, url, cause, caplog):
    with pytest.raises(HandrailError, match=cause) as raised:
        async with desk.runtime(f"postgresql://{url.format(secret=SECRET, port=free_port())}") as runtime:
            await runtime.threads()
    assert "\n" not in str(raised.value)
    assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_a_database_that_does_not_exist_is_named(desk, cluster):
    async with desk.runtime(f"{cluster.url}_gone") as runtime:
        with pytest.raises(HandrailError, match=r'STORAGE_UNAVAILABLE.*"postgres_gone" does not exist'):
            await runtime.threads()


async def test_processes_that_start_together_create_the_tables_once_beside_the_applications(desk, postgres_url):
    execute(postgres_url, "CREATE TABLE threads AS SELECT 'mine' AS name; CREATE TABLE doomed ()")
    runtimes = [desk.runtime(postgres_url) for _ in range(6)]
    await asyncio.gather(*(runtime.enqueue("triage", "A1", principal="ann") for runtime in runtimes))
    await runtimes[0].purge(0)
    await asyncio.gather(*(runtime.close() for runtime in runtimes))
    assert execute(postgres_url, "SELECT count(*) FROM handrail_runs, handrail_format") == [(6,)]
    assert execute(postgres_url, "SELECT name, (SELECT count(*) FROM doomed) FROM threads") == [("mine", 0)]


async def test_asking_whether_a_store_exists_does_not_create_it(stores):
    assert [await stores[0].exists(), await stores[0].exists()] == [False, False]
    await stores[1].head("a")
    assert await stores[0].exists()


async def test_a_newer_format_is_refused(desk, postgres_url):
    async with desk.runtime(postgres_url) as runtime:
        await runtime.threads()
    execute(postgres_url, "UPDATE handrail_format SET version = 99")
    async with runtime:
        with pytest.raises(HandrailError, match="version 99"):
            await runtime.threads()


async def test_awkward_text_and_keys_behave_as_on_every_store(desk, store):
    keys = sorted(["a", "B", "_", "é", "a\0b", "a\1", "a\1\2", "%s", "?"])
    async with desk.runtime(store) as runtime:
        assert (await ask(runtime, "a\0b\ud800 %s \\u0000")).output == "Done: a\0b\ufffd %s \\u0000"
        for key in keys:
            assert await runtime.store.swap_document(None, Document("note", key, b"\0"))
        assert [document.key for document in await runtime.store.documents("note", Page())] == keys


async def test_of_two_writers_one_wins_each_row_whatever_order_they_come_in(stores):
    journals = [f"j{number}" for number in range(60)]
    for seq in range(3):
        commits = [
            store.commit(Commit([Row(journal, seq, 0.0, b"")]))
            for store, order in zip(stores, (journals, journals[::-1]), strict=True)
            for journal in order
        ]
        outcomes = await asyncio.gather(*commits, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes].count(Stale) == outcomes.count(None) == 60


async def test_a_commit_is_not_refused_or_failed_because_of_its_neighbours(stores):
    store, row = stores[0], Row("a", 0, 0.0, b"")
    stale, overflowing = (
        Commit([row, Row("b", 7, 0.0, b"")]),
        Commit([Row("c", 2**70, 0.0, b"")], budget_limits=[("x", 2**70)]),
    )
    outcomes = await asyncio.gather(store.commit(stale), store.commit(Commit([row])), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [Stale, type(None)]
    outcomes = await asyncio.gather(
        store.commit(overflowing), store.commit(Commit([Row("a", 1, 0.0, b"")])), return_exceptions=True
    )
    assert (outcomes[0].code, outcomes[1], await store.head("a")) == ("STORAGE_UNAVAILABLE", None, 2)


async def test_only_commits_that_need_it_wait_for_the_disk(stores, postgres_url):
    await stores[0].head("a")
    column = "ALTER TABLE handrail_journal ADD synced TEXT DEFAULT current_setting('synchronous_commit')"
    execute(postgres_url, column)
    for seq, options in enumerate([{}, {"sync": True}, {"budgets": ["team"]}]):
        await stores[0].commit(Commit([Row("a", seq, 0.0, b"")], **options))
    assert execute(postgres_url, "SELECT synced FROM handrail_journal ORDER BY seq") == [("off",), ("on",), ("on",)]


async def test_a_process_that_stalls_inside_a_commit_loses_its_locks(stores, postgres_url):
    await stores[0].head("a")
    with psycopg.connect(postgres_url, application_name="handrail commit") as stalled:
        stalled.execute("INSERT INTO handrail_journal VALUES ('a', 0, 0, 'stalled')")
        await stores[0].commit(Commit([row := Row("a", 0, 0.0, b"live")]))
        stalled.close()
    assert await stores[0].rows("a", 0, 2) == [row]


async def test_an_intent_that_was_overtaken_while_it_landed_starts_no_write(stores, postgres_url):
    await stores[0].commit(Commit([Row("a", 0, 0.0, b"")]))
    execute(
        postgres_url,
        """CREATE FUNCTION overtake() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_sleep(0.6); INSERT INTO handrail_journal VALUES ('a', 2, 0, ''); RETURN NULL; END $$;
        CREATE TRIGGER overtake AFTER INSERT ON handrail_journal FOR EACH ROW WHEN (new.seq = 1)
        EXECUTE FUNCTION overtake()""",
    )
    with pytest.raises(Stale):
        await stores[0].commit(Commit([Row("a", 1, 0.0, b"")], sync=True))


async def test_an_owner_whose_connections_are_cut_is_not_taken_for_dead(cluster):
    with fresh_schema(cluster.url) as url:
        owner, judge = open_store(f"{url}&application_name=owner"), open_store(url)
        await owner.head("a")
        cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'owner'"
        await asyncio.to_thread(execute, url, cut)
        assert await judge.is_alive(name := owner.owner)
        await owner.close()
        assert not await judge.is_alive(name)
        await judge.close()


async def test_callers_are_told_of_an_outage_while_a_worker_waits_and_loses_no_step(desk, cluster):
    with fresh_schema(cluster.url) as url:
        async with desk.runtime(url) as front, working(desk.runtime(url)):
            handle = await front.enqueue("triage", "write", principal="ann")
            await until(lambda: desk.lines("paused"))
            await asyncio.to_thread(cluster.stop, signal.SIGINT)
            try:
                desk.go_on()
                for attempt in (front.threads, lambda: front.enqueue("triage", "A2", principal="ann")):
                    with pytest.raises(HandrailError, match="STORAGE_UNAVAILABLE"):
                        await attempt()
            finally:
                await asyncio.to_thread(cluster.start)
            assert (await handle.result()).status == "completed"
            assert (await (await front.enqueue("triage", "A3", principal="ann")).result()).status == "completed"
    assert desk.lines("refunds") == ["write", "A3"]


async def test_removing_beside_running_turns_leaves_no_part_of_a_thread(desk, postgres_url):
    async def talk(runtime, thread):
        for _ in range(8):
            try:
                await ask(runtime, "A1", thread)
            except HandrailError as error:
                assert error.code in ("NOT_FOUND", "CONFLICT")

    async with desk.runtime(postgres_url) as one, desk.runtime(postgres_url) as other:
        talking = asyncio.gather(*(talk(one, f"t{number}") for number in range(6)))
        while not talking.done():
            await other.purge(0)
        await talking
    orphans = """SELECT journal FROM handrail_journal UNION SELECT journal FROM handrail_runs WHERE journal IS NOT NULL
        EXCEPT SELECT journal FROM handrail_threads"""
    assert execute(postgres_url, orphans) == []


@pytest.mark.parametrize("direct", [True, False], ids=["with a direct connection", "wholly"])
async def test_it_works_behind_pgbouncer_in_transaction_mode(desk, cluster, needs_program, direct, caplog):
    needs_program("pgbouncer")
    execute(cluster.url, f"CREATE DATABASE postgres_{direct:d}")
    with PgBouncer(cluster) as pooler:
        url = f"{pooler.url}_{direct:d}" + f"?direct_port={cluster.port}" * direct
        budget = Budget("team", max_cost_micros=10**6)
        async with desk.runtime(url) as front, working(desk.runtime(url)), working(desk.runtime(url)):
            turns = [
                front.enqueue("triage", f"A{n}", thread=f"t{n % 5}", principal="ann", budget=budget) for n in range(30)
            ]
            results = [await handle.result() for handle in await asyncio.gather(*turns)]
            assert [result.output for result in results] == [f"Done: A{n}" for n in range(30)]
            assert await front.spent(budget) == CALL_MICROS * len(desk.lines("calls"))
            assert await front.erase("ann") == 5
    assert ("behind a pooler" in caplog.text) != direct

"""Each parser is given damaged copies of sound input. A longer search calls these with another seed and more rounds."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from random import Random

import httpx

from handrail import Agent, HandrailError, Runtime
from handrail.contracts import accept
from handrail.host import HostLimits, create_app, serving
from handrail.host.channels import Webhook
from handrail.testing import FunctionModel, say
from tests.bad_input.damage import damaged
from tests.cli.test_check import PACKET
from tests.fixtures import stored
from tests.runtime.desk import ANN
from tests.runtime.test_import import CHAT, RESPONSES, desk

FILES = [
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}},
    {"type": "file", "file": {"filename": "a.pdf", "file_url": "https://example.com/a.pdf"}},
]


def test_a_damaged_packet_is_accepted_as_it_was_written_or_has_printable_problems(seed=1, rounds=1000):
    random, reasons = Random(seed), Counter()
    for _ in range(rounds):
        source = damaged(random, json.dumps(PACKET).encode())
        verdict = accept(source, task_id="t-1", allowed_tools=["refund"], state_version="3", evidence=["lookup"])
        reasons[verdict.reason] += 1
        if verdict.ok:
            assert verdict.packet.to_dict() == {k: v for k, v in json.loads(source).items() if v is not None}
        else:
            assert verdict.problems and all(problem.isprintable() for problem in verdict.problems), source
    assert reasons.keys() == {None, "invalid", "stale", "unauthorized"}


async def test_a_damaged_import_is_refused_or_gives_a_thread_that_goes_on(seed=1, rounds=300):
    random, outcomes = Random(seed), Counter()
    sound = [json.dumps([*items, {"role": "user", "content": FILES}]).encode() for items in (CHAT, RESPONSES)]
    for _ in range(rounds):
        with suppress(ValueError):
            items = None
            items = json.loads(damaged(random, random.choice(sound), sound))
        async with desk(media=True)[0] as runtime:
            try:
                thread = await runtime.import_thread(items, holder=["triage", "billing"], principal="ada")
            except HandrailError as error:
                assert error.message.isprintable(), items
                outcomes[error.code] += 1
                continue
            assert all(call.name.strip() for each in await runtime.messages(thread) for call in each.calls), items
            outcomes[(await runtime.send(thread, "Hi.", principal="ada")).status] += 1
    assert outcomes.keys() == {"INVALID_INPUT", "completed"}


async def test_a_damaged_journal_entry_gives_an_error_of_ours_and_its_thread_can_be_removed(
    tmp_path, seed=1, rounds=25
):
    random, sound, path, codes = Random(seed), tmp_path / "sound.db", tmp_path / "desk.db", Counter()
    sound.unlink(missing_ok=True)
    stored.restore(stored.FOLDER / "format-1.sql", sound)
    with closing(sqlite3.connect(sound)) as db:
        query = "SELECT id, journal, seq, body FROM journal JOIN threads USING (journal) WHERE id != 'long' OR seq > 60"
        rows = db.execute(query).fetchall()
    for _ in range(rounds):
        thread, journal, seq, body = random.choice(rows)
        body = damaged(random, body, [row[3] for row in random.sample(rows, 3)])
        with closing(sqlite3.connect(shutil.copy(sound, path))) as db, db:
            db.execute("UPDATE journal SET body = ? WHERE journal = ? AND seq = ?", (body, journal, seq))
            runs = [run for (run,) in db.execute("SELECT id FROM runs WHERE thread = ?", (thread,))][-2:]
        async with stored.Application(path).runtime as runtime:
            reads = (runtime.timeline, runtime.turns, runtime.messages, runtime.audit, runtime.holders, runtime.state)
            uses = [(read, (thread,), {}) for read in reads] + [(runtime.inspect, (run,), {}) for run in runs]
            uses += [(runtime.approve, (w.id,), {"by": "sam"}) for w in await runtime.waits() if w.thread == thread]
            uses += [(runtime.send, (thread, "Hello chat"), ANN), *((runtime.cancel, (run,), {}) for run in runs)]
            for use, arguments, options in uses:
                try:
                    await use(*arguments, **options)
                except HandrailError as error:
                    codes[error.code] += 1
                except Exception as error:
                    error.add_note(f"{use.__name__} of {thread}, with entry {seq} as {body}")
                    raise
            await runtime.erase(ANN["principal"])
            assert await runtime.threads() == []
    assert codes["STORAGE_UNAVAILABLE"]


async def test_a_damaged_webhook_body_is_refused_with_its_cause_or_answered(seed=1, rounds=150):
    class Quiet(Webhook):
        async def deliver(self, address, reply):
            pass

    random, statuses = Random(seed), Counter()
    webhook = Quiet("echo", secret="a secret of ample length", reply_url="http://127.0.0.1/")
    runtime = Runtime([Agent("echo", model=FunctionModel(lambda request: say("Hi."), record=False))], store=":memory:")
    app = create_app(runtime, channels=[webhook], console=False, limits=HostLimits(burst=10**6))
    async with serving(app), httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://host") as http:
        for number in range(rounds):
            body = damaged(random, json.dumps({"user": "ann", "conversation": f"c{number}", "text": "Hi."}).encode())
            response = await http.post("/channels/webhook", content=body, headers=webhook.sign(f"m{number}", body))
            statuses[response.status_code] += 1
            assert response.is_success or response.json()["error"]["code"] == "INVALID_INPUT", body
    assert statuses.keys() == {202, 422}

"""Limits of docs/limits.md, at the limit and far past it. The others are tried beside the code that they bound."""

import json
import re
import tracemalloc
from contextlib import contextmanager
from dataclasses import fields

import pytest

from handrail import Agent, Context, HandrailError, Limits, Person, Runtime, tool
from handrail.contracts import accept
from handrail.host import HostLimits
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say, together
from tests.cli.test_check import PACKET
from tests.host.serving import ROOT, hosted
from tests.runtime.desk import refused

MIB = 2**20


@contextmanager
def memory_within(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def desk(*steps, limits=None, **options):
    model = ScriptedModel(steps) if steps else FunctionModel(lambda request: say("Hello."))
    return Runtime([Agent("desk", model=model, **options)], store=":memory:", limits=limits)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


async def test_a_message_may_nearly_fill_the_context_and_a_huge_one_is_refused_without_a_copy():
    huge = "a" * 50 * MIB
    async with desk() as runtime:
        with memory_within(MIB), refused("LIMIT_EXCEEDED", "max_context_bytes=2,097,152"):
            await runtime.run("desk", huge)
        assert await runtime.threads() == []
        assert (await runtime.run("desk", huge[: 2 * MIB - 1024])).output == "Hello."


@pytest.mark.parametrize("argument", ["thread", "principal", "key"])
async def test_an_id_has_up_to_256_characters_and_a_longer_one_is_not_repeated(argument):
    async with desk() as runtime:
        assert (await runtime.run("desk", "Hi.", **{argument: "é" * 256})).output == "Hello."
        for length in (257, MIB):
            with pytest.raises(HandrailError, match="1 to 256") as error:
                await runtime.run("desk", "Hi.", **{argument: "é" * length})
            assert len(error.value.message) < 200


async def test_state_is_bounded_whether_the_caller_or_a_tool_writes_it():
    @tool(effect="none")
    async def hoard(ctx: Context) -> None:
        ctx.state["more"] = "a" * 20 * MIB

    async with desk(say("Hello."), call(hoard), say("Hello."), tools=[hoard]) as runtime:
        full = {"k": "a" * (MIB - 3)}
        assert (await runtime.run("desk", "Hi.", thread="t", state=full)).output == "Hello."
        with refused("LIMIT_EXCEEDED", "max_state_bytes"):
            await runtime.send("t", "Hi.", state={"k": full["k"] + "a"})
        assert "max_state_bytes" in (await runtime.send("t", "Hi.")).error.message
        assert await runtime.state("t") == full


async def test_a_tools_result_that_is_too_large_ends_the_run_and_is_not_stored():
    @tool(effect="read")
    async def read(size: int) -> str:
        return "a" * size

    async with desk(call(read, size=2 * MIB - 4096), say("Read."), call(read, size=50 * MIB), tools=[read]) as runtime:
        assert (await runtime.run("desk", "Hi.")).output == "Read."
        result = await runtime.run("desk", "Hi.")
        assert "returned 52,428,800 bytes" in result.error.message
        assert max(len(each.content) for each in await runtime.messages(result.thread)) < 100


@pytest.mark.parametrize(("calls", "code"), [(1024, None), (1025, "LIMIT_EXCEEDED"), (100_000, "LIMIT_EXCEEDED")])
async def test_a_response_holds_up_to_1024_calls(calls, code):
    ran = []

    @tool(effect="none")
    async def tick() -> None:
        ran.append(1)

    steps = (together(*[call(tick)] * calls), say("Done."))
    async with desk(*steps, tools=[tick], limits=Limits(max_tool_calls=10**6)) as runtime:
        result = await runtime.run("desk", "Hi.")
    assert (result.error and result.error.code, len(ran)) == (code, 0 if code else calls)


@pytest.mark.parametrize("depth", [150, 254, 900, 100_000])
async def test_a_deep_value_is_read_back_whole_or_refused(depth):
    async with desk() as runtime:
        if depth < 900:
            result = await runtime.run("desk", nested(depth), state={"k": nested(depth)})
            assert await runtime.state(result.thread) == {"k": nested(depth)}
            return
        for arguments in ({"input": nested(depth)}, {"input": "Hi.", "state": {"k": nested(depth)}}):
            with refused("INVALID_INPUT", "JSON can"):
                await runtime.run("desk", **arguments)


async def test_what_a_person_writes_and_what_waits_for_them_are_bounded():
    async with desk(handoff_to("staff"), handoffs=[Person("staff")]) as runtime:
        (wait,) = (await runtime.run("desk", "Hi.", thread="t")).waiting
        with refused("LIMIT_EXCEEDED", "524,288"):
            await runtime.reply(wait.id, "a" * (MIB // 2 + 1), by="sam")
        await runtime.reply(wait.id, "a" * (MIB // 2), by="sam")
        await runtime.send("t", "a" * (MIB // 2 - 1024))
        with refused("LIMIT_EXCEEDED", "1,048,576"):
            await runtime.send("t", "a" * 1024)


async def test_a_page_has_up_to_1000_items():
    async with desk() as runtime:
        for read in (runtime.threads, runtime.waits):
            assert await read(limit=1000) == []
            for limit in (0, 1001, 10**30):
                with refused("INVALID_INPUT", "1 to 1000"):
                    await read(limit=limit)


async def test_an_import_is_bounded_in_bytes_before_all_of_it_is_read():
    async with desk() as runtime:
        full = [{"role": "user", "content": "a" * (MIB - 24)}] * 64
        assert (await runtime.send(await runtime.import_thread(full, holder="desk", principal="local"), "Hi.")).output
        huge = ({"role": "user", "content": f"{number}" + "a" * MIB} for number in range(300))
        with memory_within(80 * MIB), refused("LIMIT_EXCEEDED", "67,108,864 bytes"):
            await runtime.import_thread(huge, holder="desk", principal="ann")


def test_a_packet_has_up_to_64_kib_and_1024_items_in_a_list():
    def problems(**changed):
        return " ".join(accept(PACKET | changed, task_id="t-1", allowed_tools=["refund"]).problems)

    room = 65_536 - len(json.dumps(PACKET | {"nextObjective": ""}, separators=(",", ":")))
    assert problems(nextObjective="a" * room) == problems(acceptance=["a"] * 1024) == ""
    assert "too large" in problems(nextObjective="a" * (room + 1))
    assert "at most 1024" in problems(acceptance=["a"] * 1025)
    huge = b"[" * 50 * MIB
    with memory_within(MIB):
        assert "too large" in accept(huge, task_id="t-1", allowed_tools=[]).problems[0]


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [("json", "utf-8"), ("json", "utf-16"), ("json", "utf-32"), ("x-www-form-urlencoded+json", "utf-8")],
)
async def test_a_body_is_bounded_exactly_however_it_is_encoded_or_labelled(tmp_path, kind, encoding):
    async with hosted(tmp_path, limits=HostLimits(max_body_bytes=1000, max_values=10, max_nesting=4)) as site:
        ann, headers = await site.user(), {"Content-Type": f"application/{kind}"}

        async def status(value, size=0):
            body = json.dumps({"thread": '"', "agent": "triage", "input": value}).encode(encoding)
            body = body.ljust(size)
            return (await ann.ask("POST", "/v1/runs", headers=headers, content=body)).status_code

        assert [await status(value) for value in ([1] * 8, [1] * 9, nested(3), nested(4))] == [200, 413, 200, 422]
        if encoding == "utf-8":
            assert [await status("Hi.", size) for size in (1000, 1001)] == [200, 413]


def test_the_table_of_limits_has_every_default_and_names_only_files_that_exist():
    page = (ROOT / "docs/limits.md").read_text()
    units = {"": 1, " s": 1, " MiB": MIB, " days": 86_400}
    for kind in (Limits, HostLimits):
        for field in fields(kind):
            figure = re.search(rf"\| (none|[\d,]+)( s| MiB| days|)[^|]*\| `{kind.__name__}\.{field.name}`", page)
            stated = None if figure[1] == "none" else int(figure[1].replace(",", "")) * units[figure[2]]
            assert stated == field.default, field.name
    assert [name for name in re.findall(r"fixed: `(.+?)`", page) if not (ROOT / "src/handrail" / name).exists()] == []

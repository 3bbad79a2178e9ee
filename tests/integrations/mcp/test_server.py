import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from handrail import Agent, Ceiling, Check, Contract, Handoff, HandrailError, Media, Runtime
from handrail.integrations.mcp import McpServer
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say, together

HERE = Path(__file__).parent
ORDERS = [sys.executable, HERE / "orders_server.py"]
CREDENTIALS = {"Authorization": "Bearer right-token\n"}


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def living(folder):
    return [pid for pid in map(int, lines(folder / "pids")) if is_alive(pid)]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def told(result):
    return [message.content for message in result.messages if message.role == "tool"]


def clerk(tools, *steps):
    script = [*steps, say("Done.")]
    return Agent("clerk", model=FunctionModel(lambda request: script[request.step]), tools=tools)


async def run(tools, *steps, **options):
    async with Runtime([clerk(tools, *steps)], store=":memory:") as runtime:
        return await runtime.run("clerk", "Go.", **options)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def url(records):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command, env = [*ORDERS, str(listener.fileno())], os.environ | {"FOLDER": str(records)}
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            process.kill()


@pytest.fixture(scope="module")
def orders(url):
    return McpServer("orders", url=url, headers=CREDENTIALS, connect_timeout=120)


@pytest.fixture
def refunds(records):
    (records / "refunds").unlink(missing_ok=True)
    return lambda: [line.split()[0] for line in lines(records / "refunds")]


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "mode").write_text("")
    command = [sys.executable, "-S", HERE / "faulty_server.py"]
    yield lambda **options: McpServer("faulty", command=command, env={"FOLDER": str(tmp_path)}, **options)
    assert lines(tmp_path / "pids")
    assert living(tmp_path) == []


async def test_a_stdio_server_runs_only_while_it_is_needed_and_is_started_again_if_it_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("APPLICATION_SECRET", "not for children")
    server = McpServer("orders", command=ORDERS, env={"FOLDER": str(tmp_path)}, connect_timeout=120)
    tools = [server.tool("lookup", effect="read", timeout=150), server.tool("refund", idempotent=True, timeout=150)]
    assert living(tmp_path) == []

    agent = clerk(tools, call("lookup", order_id="7"), call("refund", order_id="dies"))
    async with Runtime([agent], store=":memory:") as runtime:
        result = await runtime.run(agent, "Go.")
        assert len(living(tmp_path)) == 1

    assert told(result) == ['{"id":"7","paid":true,"secret":null}', "Refunded dies."]
    first, second = lines(tmp_path / "refunds")
    assert first == second and result.run in first
    assert len(lines(tmp_path / "pids")) == 3
    assert living(tmp_path) == []


async def test_a_tool_that_claims_to_be_read_only_is_a_write(orders, refunds):
    tools = orders.tools(reads=["lookup"])
    assert [tool.name for tool in tools if tool.effect != "write" or tool.idempotent] == ["lookup"]

    steps = call("lookup", order_id="7"), call("refund", order_id="7")
    found, refused = told(await run(tools, *steps, ceiling=Ceiling(deny=["effect:write"])))

    assert '"paid":true' in found
    assert "not available" in refused
    assert refunds() == []


async def test_an_approval_is_pinned_to_the_tool_and_runs_it_once(orders, refunds, tmp_path):
    def desk(server_name):
        tools = [orders.tool(server_name, name="pay", description="Pays.", approval=True)]
        return Runtime([clerk(tools, call("pay", order_id="7"))], store=tmp_path / "desk.db")

    async with desk("refund") as runtime:
        [wait] = (await runtime.run("clerk", "Go.")).waiting
    assert (wait.kind, wait.arguments, refunds()) == ("approval", {"order_id": "7"}, [])
    async with desk("lookup") as runtime:
        with pytest.raises(HandrailError, match=r"DEFINITION_CHANGED.*tool pay changed"):
            await runtime.approve(wait.id, by="lead")
    async with desk("refund") as runtime:
        assert told(await runtime.approve(wait.id, by="lead")) == ["Refunded 7."]
    assert refunds() == ["7"]


async def test_arguments_are_checked_before_the_server_is_called(orders, refunds):
    [answer] = told(await run([orders.tool("refund")], call("refund", order_id=7)))
    assert "$.order_id: 7 is not of type 'string'" in answer
    assert refunds() == []


async def test_an_error_from_a_write_proves_nothing_unless_the_write_is_atomic(orders, refunds):
    result = await run([orders.tool("refund")], call("refund", order_id="fails"))
    assert [wait.kind for wait in result.waiting] == ["unknown_outcome"]
    assert refunds() == ["fails"]

    tools = [orders.tool("refund", atomic=True), orders.tool("lookup", effect="read")]
    locked, missing = told(await run(tools, call("refund", order_id="fails"), call("lookup", order_id="none")))
    assert "The ledger is locked." in locked
    assert "No such order." in missing


async def test_images_reach_the_model_and_structured_results_serve_as_evidence(orders):
    seen = []
    billing = Agent("billing", model=ScriptedModel([say("Mine.")]))
    packet = {"next_objective": "Pay.", "confirmed_state": "ready", "evidence": ["lookup"], "acceptance": ["Paid."]}
    contract = Contract(require=[Check("lookup", passes=lambda order: seen.append(order) or order["paid"])])
    model = ScriptedModel([together(call("receipt"), call("lookup", order_id="7")), handoff_to(billing, **packet)])
    tools = orders.tools(reads=["lookup", "receipt"])
    triage = Agent("triage", model=model, tools=tools, handoffs=[Handoff(billing, contract=contract)])
    async with Runtime([triage], store=":memory:") as runtime:
        assert (await runtime.run(triage, "Go.")).output == "Mine."

    receipt = model.requests[1].messages[-2]
    assert (receipt.content, receipt.media) == ("The receipt.", (Media("image/png", b"picture"),))
    assert seen[0]["id"] == "7"


async def test_a_call_that_times_out_does_not_cut_off_the_one_beside_it(orders):
    tools = [orders.tool("slow", name="hasty", effect="read", timeout=2), orders.tool("slow", effect="read")]
    hasty, patient = told(await run(tools, together(call("hasty", seconds=60), call("slow", seconds=2.5))))
    assert hasty != "Done."
    assert patient == "Done."


async def test_a_tool_that_the_server_changes_or_removes_is_not_called(tmp_path):
    server = McpServer("orders", command=ORDERS, env={"FOLDER": str(tmp_path)}, connect_timeout=120)
    steps = call("redeploy"), call("refund", order_id="7"), call("lookup", order_id="7")

    _, changed, removed = told(await run(server.tools(timeout=150), *steps))

    assert "has changed this tool" in changed
    assert "has removed this tool" in removed
    assert lines(tmp_path / "refunds") == []


@pytest.mark.parametrize("fault", ["dies", "hangs", "prints rubbish", "answers rubbish"])
async def test_a_write_that_gets_no_proper_answer_waits_for_a_person(faulty, tmp_path, fault):
    server = faulty()
    starter = clerk(server.tools(), call("tool_2fa_send_code"))
    async with Runtime([starter], store=":memory:") as runtime:
        await runtime.run(starter, "Go.")  # So that the short timeout need not cover the server's start.
        (tmp_path / "mode").write_text(f"tools/call {fault}")
        result = await run(server.tools(timeout=2), call("tool_2fa_send_code"))
    assert [wait.kind for wait in result.waiting] == ["unknown_outcome"]


async def test_a_server_that_refuses_the_arguments_is_quoted_to_the_model_and_left_running(faulty, tmp_path):
    tools = faulty().tools(atomic=True)
    (tmp_path / "mode").write_text("tools/call refuses")
    result = await run(tools, call("tool_2fa_send_code"), call("tool_2fa_send_code"))
    assert told(result) == ["Give a phone number."] * 2
    assert len(lines(tmp_path / "pids")) == 2, "one to list the tools, and one for both calls"


@pytest.mark.parametrize("mode", ["initialize dies", "tools/list prints rubbish"])
async def test_a_write_that_was_never_sent_needs_no_person(faulty, tmp_path, mode):
    tools = faulty().tools(timeout=2)
    (tmp_path / "mode").write_text(mode)
    result = await run(tools, call("tool_2fa_send_code"))
    assert result.status == "completed"
    assert told(result)[0].startswith("Not run: MCP server faulty is unavailable")


async def test_a_server_that_died_between_calls_costs_no_call(faulty, tmp_path):
    agent = clerk(faulty().tools(), call("tool_2fa_send_code"))
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.run(agent, "Go.")
        os.kill(*living(tmp_path), signal.SIGKILL)
        assert told(await runtime.run(agent, "Go.")) == ["Sent."]


def test_no_child_outlives_an_event_loop_whose_runtime_was_never_closed(faulty):
    runtime = Runtime([clerk(faulty().tools(), call("tool_2fa_send_code"))], store=":memory:")
    assert told(asyncio.run(runtime.run("clerk", "Go."))) == ["Sent."]


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("initialize hangs", "did not answer in time"),
        ("initialize dies", "could not be listed"),
        ("tools/list answers rubbish", "could not be listed"),
        ("tools/list never ends", "more than 4,096 tools"),
        ("bad schema", "not valid JSON Schema"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_at_the_start(faulty, tmp_path, mode, cause):
    (tmp_path / "mode").write_text(mode)
    with pytest.raises(HandrailError, match=f"INVALID_CONFIG: MCP server faulty.*{cause}"):
        faulty(connect_timeout=1 if "hangs" in mode else 60).tools()


def test_mistakes_are_named_and_secrets_are_not(orders, url, caplog):
    mistakes = {
        'did you mean "refund"': lambda: orders.tool("refnud"),
        'did you mean "lookup"': lambda: orders.tools(reads=["look_up"]),
        "either command=": lambda: McpServer("orders"),
        "must be a list": lambda: McpServer("orders", command="python server.py"),
        "No such file": lambda: McpServer("orders", command=[HERE / "absent"]).tools(),
        "starts with https://": lambda: McpServer("orders", url="localhost/mcp?key=hunter2"),
        "cannot hold a password": lambda: McpServer("orders", url=url.replace("//", "//me:hunter2@")),
        "one line of ASCII": lambda: McpServer("orders", url=url, headers={"Authorization": "hunter2\nmore"}),
        "HTTP 401": lambda: McpServer("orders", url=url, headers={"Authorization": "Bearer hunter2"}).tools(),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(HandrailError, match=f"INVALID_CONFIG.*{cause}") as raised:
            mistake()
        assert "hunter2" not in raised.value.message + caplog.text

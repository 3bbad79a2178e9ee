"""Every code block in the docs is run or checked, every link leads somewhere, and the reference matches the code."""

import ast
import asyncio
import inspect
import json
import re
import shutil
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import pytest

from handrail import HandrailError, Runtime, SyncRuntime
from handrail.contracts import accept
from handrail.errors import Code
from handrail.host.refusals import status_of
from handrail.journal import entries
from tests.docs.pages import PAGES, ROOT
from tests.docs.shell import EXTRAS, MODULES, Shell, handrail

API, ERRORS = PAGES["docs/api.md"], PAGES["docs/errors.md"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "page", module_from_spec(spec_from_file_location("page", "page.py")))
    monkeypatch.setenv("LOGNAME", "operator")
    return tmp_path


def run_python(page):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        for fence in (fence for fence in page.fences if fence.info == "python"):
            source = "\n" * (fence.map[0] + 1) + fence.content  # So that a traceback gives the page's own lines.
            code = compile(source, page.path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if coroutine := eval(code, vars(sys.modules["page"])):
                runner.run(coroutine)


def lay_out_files(page):
    """The files that a page's commands take for granted."""
    for module in MODULES:
        shutil.copy(ROOT / "tests/docs/stock_app.py", f"{module}.py")
    for first in page.blocks("python")[:1]:
        if "\nruntime = " in first:
            Path("app.py").write_text(first)
    Path("packet.json").write_text(PAGES["docs/contracts.md"].blocks("json")[0])
    Path("old.jsonl").write_text('[{"role": "user", "content": "I was charged twice."}]\n')


def check_json(text):
    match value := json.loads(text):
        case {"taskId": task}:
            assert accept(text, task_id=task, allowed_tools=value["authority"]["allowedTools"]).problems == []
        case {"messages": _}:
            Path("shown.json").write_text(text)
            handrail(["import", "app:runtime", "shown.json"])
        case [{"is": _}, *_]:
            assert len(entries.decode(text.encode(), "thread", 0)) == len(value)


def check_diagram(page, diagram):
    if page.name != "docs/architecture.md":
        assert diagram == handrail(["graph", "app:runtime"])
        return
    arrows = re.findall(r"^ +(\w+).* --> (\w+)", diagram, re.MULTILINE)
    assert len(arrows) == diagram.count("\n") - 1
    for upper, lower in arrows:
        sources = (ROOT / "src/handrail" / upper).rglob("*.py")
        assert any(f"from handrail.{lower}" in path.read_text() for path in sources), f"{upper} --> {lower}"


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.fences])
def test_a_pages_blocks_do_what_it_says(name, folder, capsys):
    page = PAGES[name]
    run_python(page)
    printed = capsys.readouterr().out
    lay_out_files(page)
    with ExitStack() as cleanup:
        shell = Shell(page, cleanup)
        for fence in (fence for fence in page.fences if fence.info != "python"):
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                patch.setattr(sys, "path", list(sys.path))
                check_block(shell, fence.info, fence.content, printed)


def check_block(shell, language, text, printed):
    match language:
        case "sh":
            for line in text.replace("\\\n", " ").splitlines():
                shell.run(line)
        case "console":
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                output = shell.run(line, exits=int(shown.startswith("FAIL")))
                assert not shown or output == shown
        case "json":
            check_json(text)
        case "mermaid":
            check_diagram(shell.page, text)
        case "text" if text.startswith("postgresql://"):
            Runtime([import_module("tests.docs.stock_app").triage], store=text.strip())  # It reads the URL only.
        case "text":
            assert text == printed
        case _:
            pytest.fail(f"nothing checks a block of {language!r}")


def test_the_readmes_program_pays_nothing_when_it_is_run_again(folder, capsys):
    run_python(PAGES["README.md"])
    run_python(PAGES["README.md"])
    assert capsys.readouterr().out.count("refunding") == 1


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_and_anchors_resolve(name):
    page, broken = PAGES[name], []
    for link in map(urlsplit, page.links):
        target = (page.path.parent / link.path).resolve() if link.path else page.path
        anchors = {anchor for each in PAGES.values() if each.path == target for anchor in each.anchors}
        if not link.scheme and not (target.exists() and link.fragment in {"", *anchors}):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {"README.md"} <= set(PAGES["README.md"].links)


@pytest.mark.parametrize(
    "module", ["handrail", *(f"handrail.{name}" for name in ("contracts", "history", "testing", "models"))]
)
def test_the_api_page_lists_exactly_what_a_module_exports(module):
    listed = {span.split("(")[0]: span for span in API.first_column(f"`{module}`")}
    assert sorted(listed) == sorted(import_module(module).__all__)
    for name, span in listed.items():
        if "(" in span:
            check_signature(span, getattr(import_module(module), name))


def test_the_api_page_lists_every_method_of_a_runtime_with_its_signature():
    listed = {span.split("(")[0]: span for span in API.first_column("`Runtime`'s methods")}
    assert sorted(listed) == [name for name in dir(Runtime) if not name.startswith("_")]
    assert {name for name in listed if not hasattr(SyncRuntime, name)} == {"use_workers", "work"}
    for name, span in listed.items():
        check_signature(span, getattr(Runtime, name))


def check_signature(span, function):
    """One that ends in `...` need only begin as the real one does."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    real = str(inspect.Signature([each for each in bare if each.name != "self"])).replace("'", '"')
    assert real.startswith(span[span.index("(") :].removesuffix(", ...)").removesuffix("...)")), real


def test_the_api_page_lists_every_extra():
    assert sorted(API.first_column("Extras")) == sorted(EXTRAS)


def test_the_errors_page_lists_every_code_with_its_http_status():
    assert ERRORS.first_column("Codes") == list(get_args(Code))
    statuses = re.findall(r"^\| `(\w+)` \| (?:raised|either) \| (\d+) ", ERRORS.text, re.MULTILINE)
    assert statuses and statuses == [(code, str(status_of(HandrailError(code, "")))) for code, _ in statuses]


def test_the_architecture_page_names_real_files():
    files = re.findall(r"`([\w/]+\.py)`", PAGES["docs/architecture.md"].text)
    assert files and [file for file in files if not (ROOT / "src/handrail" / file).exists()] == []

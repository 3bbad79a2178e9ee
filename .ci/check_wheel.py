"""Builds the wheel and uses it as a newcomer would: in an empty environment, away from the checkout."""

import re
import shlex
import subprocess
import venv
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("./", "inbox", "agents", "chat", "console.css", "console.js", "console.svg")


def run(*command, status=0):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_contents(wheel):
    packed = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    source = {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert packed == source, f"not in both the wheel and src: {sorted(packed ^ source)}"


def check_demo(handrail):
    shown = run(handrail, "demo")
    assert "killed process" in shown and "The shop made 1 refund" in shown, shown


def follow_the_advice_on_a_missing_extra(handrail):
    refusal = run(handrail, "demo", "--serve", status=1)
    advice = re.search(r": run (.+ 'handrail\[host\]')", refusal)
    assert advice, refusal
    run(*shlex.split(advice[1]))


def check_console(handrail):
    with subprocess.Popen([handrail, "demo", "--serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line.split()[-1] for line in server.stdout if line.startswith("Open the console"))
            browser = build_opener(HTTPCookieProcessor, ProxyHandler({}))
            browser.open(link, timeout=60).close()
            for address in (urljoin(link, page) for page in PAGES):
                with browser.open(address, timeout=60) as reply:
                    assert reply.url == address and reply.read(), f"{address} is empty, or led to {reply.url}"
        finally:
            server.terminate()


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        venv.create("env", with_pip=True, symlinks=True)
        run("env/bin/pip", "wheel", "--no-deps", ROOT)
        [wheel] = Path().glob("*.whl")
        check_contents(wheel)
        run("env/bin/pip", "install", wheel)
        check_demo("env/bin/handrail")
        follow_the_advice_on_a_missing_extra("env/bin/handrail")
        check_console("env/bin/handrail")
    print(f"{wheel} holds the source, runs the demo and serves the console.")

"""What the tests need beyond Python: Chromium, and packages from npm. A test that lacks one says how to get it."""

import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

ROOT = Path(__file__).parents[2]
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)


def lacking(what, command):
    pytest.skip(f"{what} is missing; install it with: {command}")


def npm_project(folder):
    if not shutil.which("node"):
        lacking("Node.js", "sudo apt-get install nodejs npm && make npm")
    if not (ROOT / folder / "node_modules").is_dir():
        lacking(f"{folder}/node_modules", "make npm")
    return ROOT / folder


@asynccontextmanager
async def chromium_page(**options):
    """A page in a new browser. A script's error, or whatever the content security policy blocks, fails the test."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        lacking("Chromium", "sudo apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        context, faults = await browser.new_context(**options), []
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        try:
            yield await context.new_page()
        finally:
            await browser.close()
        assert faults == []

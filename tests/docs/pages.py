"""The project's Markdown, as blocks, links and anchors."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = path.relative_to(ROOT).as_posix()
        self.text = path.read_text()
        self.tokens = MarkdownIt().enable("table").parse(self.text)
        self.fences = [token for token in self.tokens if token.type in ("fence", "code_block")]

    def blocks(self, language):
        return [fence.content for fence in self.fences if fence.info == language]

    @property
    def links(self):
        inline = [child for token in self.tokens for child in token.children or ()]
        return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]

    @property
    def anchors(self):
        titles = [self.tokens[at + 1].content for at, token in enumerate(self.tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    def first_column(self, heading):
        """The code spans in the first column of a section's tables."""
        section = self.text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))


_PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
PAGES = {page.name: page for page in map(Page, sorted(_PATHS))}

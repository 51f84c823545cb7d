"""The fenced blocks of the manual, and the commands in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_SHELL = ("", "sh", "bash", "shell")
_MARK = re.compile(r"# Needs .*(GPU|server|cluster)")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def runs_here(self):
        return not _MARK.match(self.text)

    def commands(self, program):
        """The arguments of each call of a program, also after variables, or within a longer line."""
        if self.language not in _SHELL:
            return []
        start = rf"(?:^|&&|;)\s*(?:\$ )?(?:\w+=\S* +)*(?:\S*/)?{program} +(.*)"
        found = []
        for rest in re.findall(start, self.text.replace("\\\n", " "), re.MULTILINE):
            words = shlex.split(rest, comments=True)
            found.append(words[: next((at for at, word in enumerate(words) if word in ("&&", "|", ">", "&")), None)])
        return found


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    fences = [token for token in tokens_of(page) if token.type == "fence"]
    return [Block(page, fence.map[0] + 1, fence.info.strip(), fence.content) for fence in fences]

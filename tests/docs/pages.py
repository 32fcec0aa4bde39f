"""The manual's pages, as a Markdown parser reads them."""

import functools
import itertools
import re
import shlex
from dataclasses import dataclass

import click
from markdown_it import MarkdownIt

from adapterctl.cli.group import verbs
from tests.support.files import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


@dataclass
class Command:
    text: str
    prints: str | None = None  # Only a `console` block says.

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def exits(self):
        """0, unless a comment is exactly such as `# exits 3`."""
        return int(found[1]) if (found := re.search(r"# exits (\d+)$", self.text)) else 0


@functools.cache
def tokens(page):
    parser = MarkdownIt().enable("table")
    return parser.parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, *kinds):
    """The page's links or code spans, say."""
    return [part for token in tokens(page) for part in token.children or () if part.type in kinds]


def anchors(page):
    """Each heading's, as GitHub makes them."""
    found, titles = [], (b for a, b in itertools.pairwise(tokens(page)) if a.type == "heading_open")
    for title in titles:
        text = "".join(part.content for part in title.children)
        found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {*found, *(f"{name}-{n}" for name in found for n in range(1, found.count(name)))}


def examples(page):
    """In order: the source of each Python block, and a list of commands for each shell block."""
    for block in (token for token in tokens(page) if token.type == "fence"):
        text = block.content.replace("\\\n", "")
        if block.info == "python":
            yield block.content
        elif block.info == "console":
            parts = (part.partition("\n") for part in re.split(r"(?m)^\$ ", text)[1:])
            yield [Command(line, output) for line, _, output in parts]
        elif block.info in ("sh", "bash", "shell") or text.startswith("adapterctl "):
            yield [command for command in map(Command, text.splitlines()) if command.words]


def subcommand(words):
    """The command that the first words name, and the rest of them."""
    command, rest = verbs, list(words)
    while isinstance(command, click.Group) and rest and rest[0] in command.list_commands(None):
        command = command.get_command(None, rest.pop(0))
    return command, rest

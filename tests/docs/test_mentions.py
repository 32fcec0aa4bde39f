"""What a page's prose points to must exist: pages, headings, source files, verbs and options."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from adapterctl.cli.group import verbs
from tests.docs.pages import PAGES, anchors, inline, subcommand
from tests.support.files import ROOT


def targets(page):
    """The file and the anchor of each link within the repository."""
    for part in inline(page, "link_open", "image"):
        link = urlsplit(part.attrs.get("href") or part.attrs["src"])
        if not link.scheme:
            path = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
            yield path.resolve().relative_to(ROOT.resolve()).as_posix(), unquote(link.fragment)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert not [
        f"{path}#{anchor}"
        for path, anchor in targets(page)
        if not (ROOT / path).exists() or (anchor and path in PAGES and anchor not in anchors(path))
    ]


def test_each_page_of_the_manual_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in targets(page) if path != page}
    assert not {page for page in PAGES if page.startswith("docs/")} - linked


def test_source_files_that_are_named_exist():
    folders = ("adapterctl", "benchmarks", "examples", "tests", ".ci")
    paths = [*ROOT.glob("*.py"), *(p for f in folders for p in (ROOT / f).rglob("*.py*"))]
    known = "".join(f"{path.as_posix()}\n" for path in paths)
    assert not [
        (page, span.content)
        for page in PAGES
        for span in inline(page, "code_inline")
        if re.fullmatch(r"[a-z_.\d/]+\.pyi?", span.content) and f"/{span.content}\n" not in known
    ]


def test_options_that_are_named_with_a_verb_are_its_own():
    unknown = []
    for page in PAGES:
        for span in inline(page, "code_inline"):
            command, rest = subcommand(span.content.removeprefix("adapterctl ").split())
            if command is not verbs:
                own = {name for p in command.params for name in (*p.opts, *p.secondary_opts)}
                named = set(re.findall(r"--[\w-]+", " ".join(rest))) - {"--help"}
                unknown += [(page, span.content, option) for option in named - own]
    assert not unknown

"""Read HTML with the standard library's parser, or in headless Chromium."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from tests.support.files import unavailable

AWKWARD = (
    "<img src=x onerror=\"document.title='ran'\"> '\"></script></svg></title><b>{{ 7 * 7 }} &amp;"
)
_VOID = {"meta", "link", "input", "img"}


class _Parser(HTMLParser):
    """Strict: every tag must be closed, and in order."""

    def __init__(self):
        super().__init__()
        self.tree, self.open = TreeBuilder(), []

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, {name: value or "" for name, value in attributes})
        self.open.append(tag)
        if tag in _VOID:
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.tree.end(tag)

    def handle_data(self, data):
        if self.open:
            self.tree.data(data)


def parse(source):
    parser = _Parser()
    parser.feed(source if isinstance(source, str) else source.read_text("utf-8"))
    assert not parser.open
    return parser.tree.close()


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def shape_of(page):
    """Its tags and their attributes' names, which no user's text may change."""
    return [(element.tag, sorted(element.attrib)) for element in page.iter()]


def heat_of(page):
    """The figures of its heat maps, by module."""
    found = {}
    for table in page.iterfind(".//table[@class='heat']"):
        (_, *layers), *rows = ([text_of(cell) for cell in row] for row in table.iter("tr"))
        for part, *cells in rows:
            for layer, cell in zip(layers, cells, strict=True):
                found |= {f"{table.findtext('caption')}.{layer}.{part}": cell} if cell else {}
    return found


def in_chromium(url, *flags):
    """The page once its scripts have run. No host can be reached, and no error may be logged."""
    program = shutil.which("chromium") or unavailable("chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            *(program, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"),
            *("--enable-logging=stderr", "--virtual-time-budget=10000", "--dump-dom"),
            *["--no-sandbox"] * is_root,
            *(*flags, url),
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    assert not [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return parse(done.stdout)

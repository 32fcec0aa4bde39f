from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from adapterctl.reports import junit, markdown
from tests.support.verdicts import NOISE, START, judge, scored

AWKWARD = [
    "<img src=x> | @team [a](http://example.com) **b** &amp; ]]>",
    "`` a\\|b `",
    "two\n\n# lines\x00\x1b[2J\u202e",
]


def mixed(text):
    """A pass, a refusal and an open task, and the same against a release."""
    after = [scored(START + gain + NOISE, excerpts=[text] * 100) for gain in (0, -1, -0.095)]
    before = [scored(START)] * 3
    return judge(before, after, before, name=text, label=text, max_drop=0.1)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(MarkdownIt("commonmark").enable("table").render(source))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("text", AWKWARD)
def test_names_and_items_stay_text_in_markdown(text):
    page = Page(markdown.render(mixed(text)))
    assert page.tags == Page(markdown.render(mixed("plain"))).tags
    assert page.tags.count("table") == 4
    shown = text if text.isprintable() else ascii(text)[1:-1]
    assert page.texts.count(shown) == 1 + 2 * 5  # The heading, and the worst items.


@pytest.mark.parametrize("text", AWKWARD)
def test_junit_parses_and_counts_each_outcome(text):
    report = junit.render(mixed(text))
    root = ElementTree.fromstring(report)
    assert report.startswith(junit.START)
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["7", "2", "2"]
    assert [case[0].tag for case in root[1]] == ["system-out", "failure", "error"]
    assert "items would settle it" in root[1][2][0].get("message")


def test_an_idle_adapter_fails_both_reports():
    verdict = judge([scored(START, logprobs=-START)], [scored(START, logprobs=-START)], max_drop=9)
    assert ElementTree.fromstring(junit.render(verdict)).get("failures") == "1"
    assert "does nothing" in markdown.render(verdict)

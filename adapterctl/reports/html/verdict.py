"""A verdict as one page, for `gate --html`."""

from dataclasses import replace

from adapterctl.evaluation.verdicts import Verdict
from adapterctl.reports.html import rendering
from adapterctl.reports.html.rendering import Renderer, public_name

START = rendering.START


def render(verdict: Verdict) -> str:
    return Renderer().alone("verdict.html", verdict=without_paths(verdict))


def without_paths(verdict: Verdict) -> Verdict:
    return replace(
        verdict,
        candidate=public_name(verdict.candidate),
        base=public_name(verdict.base),
        against=verdict.against and public_name(verdict.against),
    )

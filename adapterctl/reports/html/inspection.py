"""What `inspect` found as one page, for `inspect --html`."""

from typing import Protocol

from adapterctl.adapters.summary import ModuleSummary
from adapterctl.errors import condense
from adapterctl.reports.html import rendering
from adapterctl.reports.html.rendering import Renderer

START = rendering.START


class Inspected(Protocol):
    """The API's `Inspection`. The template reads its other fields too."""

    @property
    def adapter(self) -> str: ...
    @property
    def base(self) -> str | None: ...
    @property
    def modules(self) -> list[ModuleSummary]: ...


def render(found: Inspected) -> str:
    norms: dict[str, float | None] = {}
    for module in found.modules:  # A module's bias is listed apart from its weight, with no norm.
        if norms.get(module.name) is None:
            norms[module.name] = module.norm
    renderer = Renderer([found.adapter, found.base])
    return renderer.alone("inspection.html", found=found, norms=norms, condense=condense)

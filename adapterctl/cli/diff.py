from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.adapters.naming import by_depth
from adapterctl.cli import completion, options
from adapterctl.cli.frame import figure, table, verb

_WIDEST = 60


def _render(result: adapterctl.Difference) -> Iterator[str]:
    if result.modules and not result.identical:
        rows = [
            (
                m.name,
                m.status,
                " / ".join(figure(rank, "d") for rank in m.ranks),
                " / ".join(figure(norm, ".3g") for norm in m.norms),
                figure(m.cosine),
            )
            for m in sorted(result.modules, key=lambda m: by_depth(m.name))
        ]
        yield from table([("module", "tensors", "rank", "norm", "cosine"), *rows], indent="")
        yield ""
    facts = [("", *result.adapters), ("base", *(base or "-" for base in result.bases))]
    facts += [(name, *map(_brief, pair)) for name, pair in result.settings.items()]
    facts += [
        (f"{s.task}/{s.metric}", *(figure(v, ".4g") for v in s.values)) for s in result.scores
    ]
    facts += [("norm", *(figure(norm or None, ".4g") for norm in result.norms))]
    yield from table(facts, indent="")
    yield ""
    if result.files:
        yield f"Their files differ: {', '.join(result.files)}."
    same = {True: "the same base", False: "different bases", None: "bases that can't be compared"}
    alike = "identical" if result.identical else "different"
    yield f"They are {alike}, on {same[result.same_base]}."
    if result.cosine is not None and not result.identical:
        yield f"The cosine of their updates is {result.cosine:.4f}."
    yield from result.notes


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else "-" if value is None else json.dumps(value)
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


@click.command("diff")
@click.argument("first", metavar="ADAPTER", shell_complete=completion.adapters)
@click.argument("second", metavar="ADAPTER", shell_complete=completion.adapters)
@options.ignore_fields
@verb(_render)
def command(**arguments: Any) -> adapterctl.Difference:
    """Compare two adapters: settings, base, scores and updates."""
    return adapterctl.diff(**arguments)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import figure, table, verb
from adapterctl.errors import condense


def _render(result: adapterctl.Inspection) -> Iterator[str]:
    if result.modules:
        sizes = result.relative_sizes or {}
        rows = [
            (
                m.name,
                m.kind,
                figure(m.rank, "d"),
                figure(m.alpha, "g"),
                figure(m.norm, ".3g"),
                figure(sizes.get(m.name), ".2%"),
            )
            for m in result.modules
        ]
        head = ("module", "update", "rank", "alpha", "norm", "of weight")
        yield from table([row[: 5 + bool(sizes)] for row in (head, *rows)], indent="")
        yield ""
    yield result.adapter
    facts = {
        "kind": result.kind,
        "base": result.base,
        "trained on": result.trained_on,
        "task": result.task,
        "ranks": ", ".join(map(str, result.ranks)),
        "alphas": ", ".join(f"{alpha:g}" for alpha in result.alphas),
        "targets": ", ".join(result.targets),
        "parameters": f"{result.parameters:,}",
        "files": ", ".join(result.files),
        "digest": result.digest,
        "base fingerprint": result.base_fingerprint,
    }
    yield from table([(name, value) for name, value in facts.items() if value])
    yield from result.repairs
    yield "It can't be merged:" if result.problems else "No problems found."
    yield from (f"  {problem}" for problem in condense(result.problems))
    alike: dict[tuple[str, ...], list[str]] = {}
    for target, obstacles in result.exports.items():
        alike.setdefault(tuple(obstacles), []).append(target)
    for reasons, targets in alike.items():
        yield f"Export for {', '.join(targets)}: {'no' if reasons else 'yes'}."
        yield from (f"  {reason}" for reason in condense(reasons) if reason not in result.problems)


@click.command("inspect")
@options.adapter
@options.base
@options.html
@options.force_report
@options.trained_on
@options.allow_base_mismatch
@options.ignore_fields
@options.trust_remote_code
@options.threads
@verb(_render)
def command(**arguments: Any) -> adapterctl.Inspection:
    """Say what an adapter is, and what is wrong with it.

    With --base, also check that it fits, and size each update against its weight.
    """
    return adapterctl.inspect(**arguments)

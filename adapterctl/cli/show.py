from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import table, verb
from adapterctl.errors import count


def _render(version: adapterctl.Details) -> Iterator[str]:
    yield version.reference
    yield from versions.facts(version)
    sections: dict[str, list[tuple[str, ...]]] = {
        "Results:": [
            (
                result.task,
                ", ".join(f"{name} {value:.4g}" for name, value in result.metrics.items()),
                count(result.items, "item") if result.items else "summary only",
                "imported" if result.imported else result.source,
            )
            for result in version.results
        ],
        "Verdicts:": [
            (
                *(v.time, v.author, v.verdict, f"{v.suite} ({v.suite_digest[:12]})"),
                f"against {v.against}" if v.against else "",
            )
            for v in version.verdicts
        ],
        "Exports:": [(e.time, e.author, e.command, e.destination) for e in version.exports],
        "Notes:": [(note.time, note.author, " ".join(note.text.split())) for note in version.notes],
    }
    for title, rows in sections.items():
        yield from [title, *table(rows)] if rows else []


@click.command("show")
@options.reference
@verb(_render)
def command(reference: str) -> adapterctl.Details:
    """Show all that is on record for a version."""
    return adapterctl.Registry().show(reference)

from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import table, verb


def _render(events: list[adapterctl.Event]) -> list[str]:
    rows = [
        (
            event.time,
            event.author,
            event.action,
            ":".join(str(part) for part in (event.name, event.version) if part),
            _details(event.details),
        )
        for event in events
    ]
    return table(rows, indent="") or ["Nothing has happened yet."]


def _details(details: dict[str, Any]) -> str:
    shown = {key: value for key, value in details.items() if value is not None}
    shown |= {key: shown[key][:12] for key in shown.keys() & {"digest", "suite_digest"}}
    shown |= {k: "(removed)" if v is None else v for k, v in shown.pop("tags", {}).items()}
    return " ".join(
        versions.pairs(shown).split()
    )  # On one line, so that none can pass for another.


@click.command("log")
@options.optional_name
@options.limit
@verb(_render)
def command(**arguments: Any) -> list[adapterctl.Event]:
    """Show the history of NAME, or of the whole registry."""
    return adapterctl.Registry().log(**arguments)

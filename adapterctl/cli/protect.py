from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli.frame import table, verb


def _render(rules: list[adapterctl.Protection]) -> list[str]:
    rows = [
        (f"{rule.name or '*'}@{rule.alias}", rule.suite, (rule.suite_digest or "built in")[:12])
        for rule in rules
    ]
    return (
        table([("alias", "suite", "digest"), *rows], indent="") if rows else ["None is protected."]
    )


@click.command("protect")
@click.argument("alias", required=False, metavar="[[NAME@]ALIAS]")
@click.option("--suite", metavar="FILE", help="The suite to pass. It is stored, with its data.")
@click.option("--remove", is_flag=True, help="Take the protection off.")
@verb(_render)
def command(**arguments: Any) -> list[adapterctl.Protection]:
    """Set the suite that an alias demands a pass under, or list them."""
    return adapterctl.Registry().protect(**arguments)

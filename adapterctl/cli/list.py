from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import figure, table, verb
from adapterctl.errors import some


def _render(found: list[adapterctl.Version]) -> list[str]:
    if not found:
        return ["No versions."]
    columns: dict[str, list[str]] = {
        "version": [version.reference for version in found],
        "aliases": [", ".join(version.aliases) for version in found],
        "method": [version.method for version in found],
        "rank": [figure(version.rank, "d") for version in found],
        "alpha": [figure(version.alpha, "g") for version in found],
        "base": [str(version.base) for version in found],
        "added": [version.time[:10] for version in found],
        "tags": [" ".join(versions.pairs(version.tags).split()) for version in found],
        "results": [_results(version) for version in found],
    }
    shown = [(name, *cells) for name, cells in columns.items() if any(cells)]
    return table(list(zip(*shown, strict=True)), indent="")


def _results(version: adapterctl.Version) -> str:
    each = [
        f"{result.task}/{name}={value:.4g}" + " (imported)" * result.imported
        for result in version.results
        for name, value in result.metrics.items()
    ]
    wanted = click.get_current_context().params
    asked = " ".join([*wanted["metrics"], wanted["sort"] or ""])
    return some(sorted(each, key=lambda text: text.rpartition("=")[0] not in asked))


@click.command("list")
@options.optional_name
@click.option("--base", metavar="MODEL", help="A Hub id, a folder, or the start of a fingerprint.")
@click.option("--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="May be repeated.")
@click.option("--rank", type=click.IntRange(0, 1 << 30), metavar="N", help="Only this rank.")
@click.option("--alias", metavar="ALIAS", help="Only its holders.")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="TEST",
    help="Such as 'arc/acc>=0.5'. May be repeated.",
)
@click.option("--all", "all_versions", is_flag=True, help="Every version of every name.")
@click.option(
    "--sort", metavar="KEY", help="name, version, time, rank, alpha, parameters or TASK/METRIC."
)
@click.option("--reverse", is_flag=True, help="The largest or newest first.")
@options.limit
@verb(_render)
def command(tags: tuple[str, ...], **arguments: Any) -> list[adapterctl.Version]:
    """List versions: those that match, or else the newest and those with aliases."""
    wanted = {
        key: value if equals else None for key, equals, value in (t.partition("=") for t in tags)
    }
    return adapterctl.Registry().list(tags=wanted, **arguments)

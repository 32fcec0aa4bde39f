"""What `combine`, `resize` and `extract` share: their options, and how a result is shown."""

from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import table
from adapterctl.cli.options import Command
from adapterctl.errors import condense, count, some

_WORST_SHOWN = 5

_rank = click.option("--rank", type=int, metavar="N", help="The most that any module gets.")
_energy = click.option(
    "--energy",
    type=float,
    metavar="SHARE",
    help="Give each module the lowest rank that keeps this share of its squared norm, such as 0.9.",
)
_register = click.option("--register", metavar="NAME", help="Add the result to the registry.")


def written(command: Command) -> Command:
    shared = (options.output, _rank, _energy, _register, options.force)
    for option in reversed((*shared, options.trust_remote_code, options.threads)):
        command = option(command)
    return command


def render(result: adapterctl.Derived) -> Iterator[str]:
    ranks = {module.rank for module in result.modules}
    least = f"{min(ranks)} to " if len(ranks) > 1 else ""
    rank = f"rank {least}{result.rank}, " if result.rank else ""
    trained = f", for a base in {on}" if (on := result.trained_on) not in (None, "none") else ""
    yield f"Wrote {result.output}: {rank}{count(result.parameters, 'parameter')}{trained}."
    if result.error:
        yield f"It keeps {result.energy:.2%} of the energy, for an error of {result.error:.3g}."
        worst = sorted(result.modules, key=lambda module: -module.error)[:_WORST_SHOWN]
        rows = [(m.name, str(m.rank), f"{m.energy:.2%}", f"{m.error:.3g}") for m in worst]
        yield from table([("worst modules", "rank", "energy", "error"), *rows])
    else:
        yield "It is exact."
    if result.saved:
        yield f"It holds {count(len(result.saved), 'whole tensor')}: {some(result.saved)}."
    yield from condense(result.notes)
    if result.registered:
        yield f"Registered as {result.registered}."

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import figure, progress_bar, table, verb
from adapterctl.errors import size


def _render(result: adapterctl.MergeResult) -> Iterator[str]:
    if result.plan:
        changed = [(action, name) for name, action in result.plan.items() if action != "copied"]
        yield from table(changed, indent="")
    did = "Would write" if result.dry_run else "Wrote"
    yield f"{did} {result.output} in {result.quantized or result.dtype}."
    rounding: str = result.rounding
    if result.kept_by_nearest is not None:
        rounding += f" (auto: nearest keeps about {result.kept_by_nearest:.1%})"
    rows = [
        ("tensors", ", ".join(f"{number:,} {action}" for action, number in result.tensors.items())),
        ("rounding", rounding),
    ]
    if result.dry_run:
        rows += [("files", ", ".join(result.files)), ("space", size(result.bytes_needed))]
    else:
        undo = "none"
        if result.undo_bytes is not None:
            corrections = size(result.corrections_bytes or 0)
            undo = f"{size(result.undo_bytes)}, of which {corrections} corrections"
        rows += [
            ("kept", figure(result.kept)),
            ("error", figure(result.error, ".3g")),
            ("undo", undo),
        ]
    yield from table(rows)
    if result.worst:
        yield "Worst tensors:"
        yield from table(
            [(t.name, f"kept {t.kept:.3f}", f"error {t.error:.3g}") for t in result.worst]
        )
    yield from result.notes


@click.command("merge")
@click.argument(
    "adapters", nargs=-1, required=True, metavar="ADAPTER...", shell_complete=completion.adapters
)
@options.output
@options.base
@options.weights
@click.option("--dtype", metavar="TYPE", help="bfloat16, float16 or float32. Default: the base's.")
@click.option(
    "--rounding",
    type=click.Choice(["auto", "nearest", "unbiased"]),
    default="auto",
    help="auto is nearest, unless that would keep under 90% of the update.",
)
@click.option("--max-shard-size", metavar="SIZE", help="Such as 5GB. Default: the base's shards.")
@click.option(
    "--dequantize/--no-dequantize",
    default=None,
    help="Merge into the quantised weights that QLoRA trained on, or into the original ones.",
)
@click.option("--requantize", is_flag=True, help="Write a bitsandbytes checkpoint.")
@click.option(
    "--fresh-scales", is_flag=True, help="With --requantize: never reuse the base's scales."
)
@options.trained_on
@click.option("--quant-type", type=click.Choice(["nf4", "fp4", "int8"]), help="Default: nf4.")
@options.block_size
@options.double_quant
@click.option("--no-undo", is_flag=True, help="Store neither the adapter nor the corrections.")
@click.option("--dry-run", is_flag=True, help="Check and print the plan; write nothing.")
@options.force
@options.initial_adapter
@options.allow_base_mismatch
@options.ignore_fields
@options.trust_remote_code
@options.threads
@verb(_render)
def command(no_undo: bool, **arguments: Any) -> adapterctl.MergeResult:
    """Merge adapters into their base, with one rounding.

    An ADAPTER is a folder, its weights file, hf://org/name[@revision], or in the registry NAME,
    NAME:NUMBER or NAME@ALIAS. The base defaults to the one that it records.
    """
    with progress_bar("Merging") as progress:
        return adapterctl.merge(undo=not no_undo, progress=progress, **arguments)

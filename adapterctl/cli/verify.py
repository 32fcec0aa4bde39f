from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import figure, progress_bar, table, verb
from adapterctl.errors import UsageError, count

if TYPE_CHECKING:
    Result = adapterctl.Verification | adapterctl.Comparison | adapterctl.ServerCheck

_WITH_SERVER = ("folder", "base", "trust_remote_code", "threads")


def _render(result: Result) -> Iterator[str]:
    if isinstance(result, adapterctl.Verification):
        return _render_verdict(result)
    if isinstance(result, adapterctl.ServerCheck):
        return render_server_check(result)
    return _render_comparison(result)


def render_server_check(result: adapterctl.ServerCheck) -> Iterator[str]:
    yield f"{result.folder} {'passed' if result.passed else 'did not pass'} on {result.server}."
    rows = [
        (n.name, n.verdict, *(figure(nats, ".2g") for nats in (n.effect, n.gap, n.limit)))
        for n in result.names
    ]
    yield from table([("name", "verdict", "effect", "gap", "limit"), *rows])
    yield from result.notes


def _render_comparison(result: adapterctl.Comparison) -> Iterator[str]:
    yield f"Against the adapter attached to its {result.trained_on} base:"
    rows = [
        (c.name, figure(c.kept, ".2f"), figure(c.task_loss), figure(c.kl, ".4f"), c.flags or "")
        for c in result.candidates
    ]
    yield from table([("output", "kept", "task loss", "KL", "merge flags"), *rows])
    yield f"Recommended: {result.recommended}"
    yield f"To stay quantised: {result.recommended_quantized or 'none of them keeps the adapter'}"


def _render_verdict(result: adapterctl.Verification) -> Iterator[str]:
    yield f"{result.folder} {'passed' if result.passed else 'failed'}."
    rows = []
    if result.files_checked:
        rows.append(("digests", f"{count(result.files_checked, 'file')} compared with the receipt"))
    if result.strength is not None or result.modules_checked:
        where = f", in {count(result.modules_checked, 'module')}" if result.modules_checked else ""
        rows.append(("strength", f"{figure(result.strength)} of the adapter's effect{where}"))
    if result.distance is not None:
        explained = "" if result.floor is None else f"; rounding explains up to {result.floor:.3g}"
        rows.append(("distance", f"{result.distance:.3g} of that effect{explained}"))
    yield from table(rows)


@click.command("verify")
@click.argument("folder", metavar="DIR")
@click.option("--quick", is_flag=True, help="Stop after the digests.")
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="ADAPTER",
    shell_complete=completion.adapters,
    help="Judge DIR as a merge of this adapter, whatever made it. May be repeated.",
)
@click.option(
    "--compare-bases",
    is_flag=True,
    help="Measure each way of merging a QLoRA adapter, and recommend one. DIR may be the adapter.",
)
@click.option("--server", metavar="URL", help="Prove that this vLLM server serves the bundle DIR.")
@click.option("--data", metavar="FILE", help="For --compare-bases: the task's rows, as JSON Lines.")
@options.base
@options.trained_on
@options.block_size
@options.double_quant
@options.weights
@options.initial_adapter
@options.allow_base_mismatch
@options.ignore_fields
@options.trust_remote_code
@options.threads
@verb(_render)
def command(compare_bases: bool, data: str | None, server: str | None, **arguments: Any) -> Result:
    """Check an output against its receipt and the attached adapter.

    If a --server needs an API key, put it in VLLM_API_KEY.
    """
    if server is not None:
        wanted = {name: arguments.pop(name) for name in _WITH_SERVER}
        if compare_bases or data or any(arguments.values()):
            raise UsageError("--server goes only with --base, --trust-remote-code and --threads.")
        return adapterctl.verify_server(server=server, **wanted)
    if compare_bases:
        unused = [arguments.pop(n) for n in ("quick", "adapters", "weights", "initial_adapter")]
        if any(unused):
            raise UsageError("--compare-bases takes the adapter as DIR, and runs the models.")
        return adapterctl.compare_bases(arguments.pop("folder"), data=data, **arguments)
    if data is not None:
        raise UsageError("--data goes with --compare-bases.")
    with progress_bar("Hashing") as progress:
        return adapterctl.verify(progress=progress, **arguments)

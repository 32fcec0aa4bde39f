from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import progress_bar, say, table, verb

if TYPE_CHECKING:
    from adapterctl.training.reporting import Entry

targets = click.option(
    "--targets", metavar="NAMES", help="LoRA's layers, such as q_proj,v_proj. Default: all-linear."
)
gradient_checkpointing = click.option(
    "--gradient-checkpointing", is_flag=True, help="Run each block twice, to save memory."
)


def _render(result: adapterctl.Trained) -> Iterator[str]:
    yield f"Wrote {result.output}" + (f", and added {result.version}." if result.version else ".")
    resumed = f", resumed after {result.resumed_from:,}" * bool(result.resumed_from)
    yield from table(
        [
            ("method", result.method + f" on {result.trained_on}" * bool(result.trained_on)),
            ("parameters", f"{result.parameters:,}"),
            ("steps", f"{result.steps:,}{resumed}"),
            (
                "rows",
                f"{result.rows:,}" + f", and {result.replayed:,} replayed" * bool(result.replayed),
            ),
            ("loss", f"{result.loss:.3f}"),
            ("general KL", f"{result.kl:.3f}"),
        ]
    )
    yield from result.notes


def _log(entry: Entry) -> None:
    say(f"step {entry.step:,}: loss {entry.loss:.3f}, general KL {entry.kl:.3f}", err=True)


@click.command("train")
@click.argument("base")
@click.option("--data", required=True, metavar="FILE", help="Rows as JSONL, JSON, CSV or TSV.")
@options.output
@click.option(
    "--method",
    type=click.Choice(["lora", "qlora", "dora", "bottleneck", "prompt", "prefix"]),
    help="Default: lora.",
)
@click.option("--rank", type=int, metavar="N", help="Default: 16.")
@click.option("--alpha", type=float, metavar="X", help="Default: twice the rank.")
@targets
@click.option("--dropout", type=float, metavar="P", help="On LoRA's input. Default: 0.")
@click.option("--rslora", is_flag=True, help="Scale by alpha over the rank's square root.")
@click.option("--bottleneck-size", type=int, metavar="N", help="Default: 64.")
@click.option("--virtual-tokens", type=int, metavar="N", help="For prompt and prefix. Default: 16.")
@click.option("--chat", is_flag=True, help="Put prompts and completions in the chat template.")
@click.option("--max-length", type=int, metavar="N", help="In tokens. Default: the model's limit.")
@click.option("--skip-long", is_flag=True, help="Leave out longer rows, rather than stop.")
@click.option("--epochs", type=float, metavar="X", help="Default: 1.")
@click.option("--steps", type=int, metavar="N", help="In place of --epochs.")
@click.option("--batch-size", type=int, metavar="N", help="Rows at a time. Default: 8.")
@click.option("--gradient-accumulation", type=int, metavar="N", help="Batches a step. Default: 1.")
@gradient_checkpointing
@click.option(
    "--learning-rate", type=float, metavar="X", help="Default: 2e-4; 5e-3 for prompt and prefix."
)
@click.option("--replay", metavar="FILE", help="General rows to mix in, against forgetting.")
@click.option("--replay-ratio", type=float, metavar="X", help="Their share of rows. Default: 0.2.")
@click.option("--suite", multiple=True, metavar="SUITE", help="One whose items replay must avoid.")
@click.option("--kl-weight", type=float, metavar="X", help="Add this much KL from the base.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16"]),
    help="For the base. Default: bfloat16 on a GPU that has it.",
)
@click.option("--seed", type=int, metavar="N", help="Default: 0.")
@click.option("--log-every", type=int, metavar="STEPS", help="Default: a tenth of the run, or 20.")
@click.option("--save-every", type=int, metavar="STEPS", help="Default: once a minute.")
@click.option("--restart", is_flag=True, help="Discard an unfinished run of this output.")
@click.option("--register", metavar="NAME", help="Add the result to the registry.")
@options.force
@options.device
@options.trust_remote_code
@verb(_render)
def command(**arguments: Any) -> adapterctl.Trained:
    """Train an adapter on one device.

    BASE is a folder, or a Hub id[@revision]. Each row has text, or prompt and completion, or
    messages. After a kill, the same command resumes.
    """
    with progress_bar("Training", in_bytes=False) as progress:
        given = {name: value for name, value in arguments.items() if value is not None}
        return adapterctl.train(progress=progress, on_entry=_log, **given)

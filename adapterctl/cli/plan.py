from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import train
from adapterctl.cli.frame import table, verb
from adapterctl.errors import count, size

_rank = click.option("--rank", type=int, default=16, metavar="N", help="Default: 16.")
_length = click.option(
    "--length", type=int, default=2048, metavar="N", help="Tokens in a row. Default: 2048."
)
_GPU = "Such as 24GB or 80GiB. A bare number is in GB."


def _number(value: int) -> str:
    rounded = float(f"{value:.3g}")
    unit, scale = ("B", 1e9) if rounded >= 1e9 else ("M", 1e6)
    return f"{rounded / scale:,g}{unit}" if value >= 1e5 else f"{value:,}"


def _render_training(plan: adapterctl.TrainingPlan) -> Iterator[str]:
    yield f"{plan.base} has {_number(plan.parameters)} parameters."
    gpu = f"fits {size(plan.gpu_bytes)}" if plan.gpu_bytes else ""
    rows = [("method", "trainable", "share", "extra FLOPs", "state", "activations", gpu)]
    rows += [
        (
            found.method,
            _number(found.trainable),
            f"{found.trainable / plan.parameters:.3%}",
            f"{found.extra_flops / plan.base_flops:.2%}",
            " to ".join(dict.fromkeys(map(size, (found.state_bytes, found.most_state_bytes)))),
            size(found.activation_bytes),
            {True: "yes", False: "no", None: ""}[found.fits],
        )
        for found in plan.methods
    ]
    yield from table(rows)
    yield (
        f"Rank {plan.rank} on {', '.join(plan.targets)}; bottlenecks of {plan.bottleneck_size}; "
        f"{count(plan.virtual_tokens, 'virtual token')}."
    )
    batch = f"{count(plan.batch_size, 'row')} of {plan.length:,} tokens"
    yield f"Activations are estimated for {batch}."


def _render_serving(plan: adapterctl.ServingPlan) -> Iterator[str]:
    if plan.capacity:
        yield f"{plan.resident:,} of {count(plan.adapters, 'adapter')} stay on the GPU."
    else:
        lacking = size(plan.adapter_bytes - plan.free_bytes)
        yield f"It does not fit: the base, the KV cache and one adapter need {lacking} more."
    rows = [
        ("base", size(plan.base_bytes)),
        ("KV cache", f"{size(plan.kv_bytes)}, at {size(plan.kv_bytes_per_token)} a token"),
        (
            "an adapter",
            f"{size(plan.adapter_bytes)}, {_number(plan.adapter_parameters)} parameters",
        ),
        ("all adapters", size(plan.host_bytes)),
    ]
    if plan.capacity:
        paging = (
            f"{1e3 * plan.load_seconds:,.1f} ms a load, for up to {plan.miss_rate:.0%} of requests"
        )
        rows += [("room", f"{size(plan.free_bytes)}, for {plan.capacity:,}"), ("paging", paging)]
        if plan.slot_bytes:
            most = f"--max-loras {plan.max_loras:d}" if plan.max_loras else "none"
            rows.append(("in vLLM", f"{size(plan.slot_bytes)} a slot, so {most} fits"))
    yield from table(rows)


@click.group("plan")
def command() -> None:
    """Size a training run or a server, from a model's config alone."""


@command.command("train")
@click.argument("base")
@_rank
@train.targets
@click.option("--bottleneck-size", type=int, default=64, metavar="N", help="Default: 64.")
@click.option("--virtual-tokens", type=int, default=16, metavar="N", help="Default: 16.")
@click.option("--batch-size", type=int, default=1, metavar="N", help="Rows at a time. Default: 1.")
@_length
@train.gradient_checkpointing
@click.option("--gpu-memory", metavar="SIZE", help=_GPU)
@verb(_render_training)
def training(**arguments: Any) -> adapterctl.TrainingPlan:
    """Trainable parameters, FLOPs and memory for each method.

    BASE is a folder, a config.json, or a Hub id[@revision].
    """
    return adapterctl.plan_train(**arguments)


@command.command("serve")
@click.argument("base")
@click.option("--adapters", type=int, required=True, metavar="N", help="How many there are.")
@click.option("--gpu-memory", required=True, metavar="SIZE", help=_GPU)
@_rank
@train.targets
@click.option("--quantized", is_flag=True, help="The base is in NF4.")
@click.option("--batch-size", type=int, default=8, metavar="N", help="Rows at a time. Default: 8.")
@_length
@click.option(
    "--bandwidth", type=float, default=25.0, metavar="GB/S", help="To the GPU. Default: 25."
)
@verb(_render_serving)
def serving(**arguments: Any) -> adapterctl.ServingPlan:
    """How many LoRA adapters stay on a GPU, and what paging the rest costs."""
    return adapterctl.plan_serve(**arguments)

"""The ``plan`` verbs."""

import math
import os
from dataclasses import dataclass

from adapterctl.adapters.targets import Targets
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.sharding import parse_size
from adapterctl.errors import UsageError, io_errors
from adapterctl.exporters.vllm import slots
from adapterctl.training import planning, settings, shapes
from adapterctl.training.planning import HALF, USABLE, MethodPlan, Workload

_MOST_GIGABYTES = 100_000


@dataclass(frozen=True, slots=True)
class TrainingPlan:
    base: str
    parameters: int
    base_flops: int  # In the forward pass's matrix products, for each token.
    rank: int
    targets: list[str]
    bottleneck_size: int
    virtual_tokens: int
    batch_size: int
    length: int
    gpu_bytes: int | None
    methods: list[MethodPlan]


@dataclass(frozen=True, slots=True)
class ServingPlan:
    base: str
    gpu_bytes: int
    base_bytes: int
    kv_bytes_per_token: int
    kv_bytes: int
    free_bytes: int  # For adapters. It is negative when the base and the cache do not fit.
    adapters: int
    adapter_parameters: int
    adapter_bytes: int
    capacity: int
    resident: int
    host_bytes: int
    load_seconds: float
    miss_rate: float
    paging_seconds: float  # For each request, on average.
    slot_bytes: int | None  # What one takes in vLLM. None for a rank that it does not serve.
    max_loras: int


def plan_train(
    base: Location,
    *,
    rank: int = settings.RANK,
    targets: Targets | None = None,
    bottleneck_size: int = settings.BOTTLENECK,
    virtual_tokens: int = settings.VIRTUAL_TOKENS,
    batch_size: int = 1,
    length: int = 2048,
    gradient_checkpointing: bool = False,
    gpu_memory: float | str | None = None,
) -> TrainingPlan:
    """What each method would train, compute and hold in memory."""
    sizes = {"rank": rank, "bottleneck_size": bottleneck_size, "virtual_tokens": virtual_tokens}
    sizes |= {"batch_size": batch_size, "length": length}
    _require_positive(**sizes)
    gpu = None if gpu_memory is None else _bytes(gpu_memory)
    shape, names = _shape(base), settings.names(targets)
    work = Workload(batch_size, length, gradient_checkpointing)
    layers = planning.adapted_layers(shape, names)
    return TrainingPlan(
        base=os.fspath(base),
        parameters=shape.parameters,
        base_flops=2 * shape.multiplied,
        targets=names,
        gpu_bytes=gpu,
        methods=planning.training_methods(
            shape, layers, rank, bottleneck_size, virtual_tokens, work, gpu
        ),
        **sizes,
    )


def plan_serve(
    base: Location,
    *,
    adapters: int,
    gpu_memory: float | str,
    rank: int = settings.RANK,
    targets: Targets | None = None,
    quantized: bool = False,
    batch_size: int = 8,
    length: int = 2048,
    bandwidth: float = 25.0,
) -> ServingPlan:
    """How many LoRA adapters stay on a GPU beside the KV cache, and what the rest cost."""
    _require_positive(
        adapters=adapters, rank=rank, batch_size=batch_size, length=length, bandwidth=bandwidth
    )
    gpu, shape = _bytes(gpu_memory), _shape(base)
    layers = planning.adapted_layers(shape, settings.names(targets))
    each = HALF * planning.lora_parameters(layers, rank)
    weights, per_token = planning.weight_bytes(shape, quantized), HALF * shape.kv_per_token
    free = int(USABLE * gpu) - weights - batch_size * length * per_token
    capacity = max(free // each, 0)
    resident, seconds = min(capacity, adapters), each / (bandwidth * 1e9)
    misses = 1 - resident / adapters  # When all are equally popular, which is the worst case.
    everywhere = planning.adapted_layers(shape, settings.names(None))
    slot = HALF * planning.lora_parameters(everywhere, slots.rank_for(rank) or 0) or None
    return ServingPlan(
        base=os.fspath(base),
        gpu_bytes=gpu,
        base_bytes=weights,
        kv_bytes_per_token=per_token,
        kv_bytes=batch_size * length * per_token,
        free_bytes=free,
        adapters=adapters,
        adapter_parameters=each // HALF,
        adapter_bytes=each,
        capacity=capacity,
        resident=resident,
        host_bytes=adapters * each,
        load_seconds=seconds,
        miss_rate=misses,
        paging_seconds=misses * seconds,
        slot_bytes=slot,
        max_loras=min(max(free // slot, 0), adapters) if slot else 0,
    )


def _shape(base: Location) -> shapes.Shape:
    with io_errors():
        return shapes.shape_of(shapes.read_config(base), os.fspath(base))


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise UsageError(f"{settings.flag(name)} must be above 0, not {value}.")


def _bytes(memory: float | str) -> int:
    """A bare number is in gigabytes."""
    text = str(memory).strip()
    if not text[-1:].isdigit():
        return parse_size(text)
    if (found := parse_size(f"{text}GB")) > _MOST_GIGABYTES * 1e9:
        raise UsageError(f"{text} GB is more than a GPU has.", hint="Write it like 24GB.")
    return found

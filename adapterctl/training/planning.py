"""Arithmetic for memory and compute. The base is taken to be in 16 bits."""

import math
from dataclasses import dataclass

from adapterctl.adapters import targets
from adapterctl.errors import InputError
from adapterctl.training.shapes import Shape

HALF = 2
USABLE = 0.9  # Of a GPU's memory. The rest is for its context and for fragmentation.

_TRAINED = 16  # Bytes for a float32 weight, its gradient, and Adam's two moments.
_TRAINED_WITH_COPY = 18  # And a 16-bit copy to compute with.
_NF4 = 4 / 8 + 1 / 64 + 4 / (64 * 256)  # A code; a byte's scale for 64; a float for 256 of those.
_LOGITS = 2 + 4 + 4 + 4  # Bytes for a logit, its log-probability, and their gradients.


@dataclass(frozen=True, slots=True)
class Workload:
    batch_size: int
    length: int
    gradient_checkpointing: bool


@dataclass(frozen=True, slots=True)
class MethodPlan:
    method: str
    trainable: int
    extra_flops: int  # In the forward pass, for each token.
    state_bytes: int  # Weights, gradients and the optimiser.
    most_state_bytes: int  # It differs only for a full fine-tune.
    activation_bytes: int
    fits: bool | None


def adapted_layers(shape: Shape, names: list[str]) -> list[list[int]]:
    try:
        return [shape.linears[name] for name in targets.select(shape.linears, names, shape.head)]
    except ValueError as error:
        raise InputError(str(error)) from error


def lora_parameters(layers: list[list[int]], rank: int) -> int:
    return rank * sum(outputs + inputs for outputs, inputs in layers)


def weight_bytes(shape: Shape, quantised: bool) -> int:
    packed = shape.quantisable if quantised else 0
    return math.ceil(_NF4 * packed) + HALF * (shape.parameters - packed)


def activation_bytes(shape: Shape, work: Workload, virtual_tokens: int = 0) -> int:
    """What the backward pass needs, with fused attention, and with the loss on every token."""
    attention = shape.head_dim * (shape.heads + shape.kv_heads)
    in_block = shape.multiplied - shape.vocabulary * shape.width
    inner = (in_block / shape.layers / shape.width - 2 * attention) / 3  # As if it were gated.
    # Two norms keep their input in float32 and their output; attention q, k, v and its result;
    # the feed-forward layer its gate, the activation, the other branch and their product.
    block = 2 * (4 + HALF) * shape.width + HALF * (2 * attention + 4 * inner)
    kept = shape.layers * block
    if work.gradient_checkpointing:
        kept = shape.layers * HALF * shape.width + block
    row = (work.length + virtual_tokens) * kept + work.length * _LOGITS * shape.vocabulary
    return round(work.batch_size * row)


def training_methods(
    shape: Shape,
    layers: list[list[int]],
    rank: int,
    bottleneck: int,
    virtual: int,
    work: Workload,
    gpu_bytes: int | None,
) -> list[MethodPlan]:
    def plan(method: str, trainable: int, flops: int) -> MethodPlan:
        state = most = weight_bytes(shape, method == "qlora") + _TRAINED * trainable
        if method == "full":
            state, most = _TRAINED * trainable, _TRAINED_WITH_COPY * trainable
        activations = activation_bytes(shape, work, virtual if method == "prompt" else 0)
        fits = None if gpu_bytes is None else most + activations <= USABLE * gpu_bytes
        return MethodPlan(method, trainable, flops, state, most, activations, fits)

    lora, adapters = lora_parameters(layers, rank), 2 * shape.layers
    outputs, weights = sum(size[0] for size in layers), sum(map(math.prod, layers))
    norms = 2 * (rank + 1) * weights // (work.batch_size * work.length)  # Once a pass.
    matrices = 2 * shape.width * bottleneck
    body = shape.multiplied - shape.vocabulary * shape.width
    return [
        plan("full", shape.parameters, 0),
        plan("lora", lora, 2 * lora),
        plan("qlora", lora, 2 * lora),
        plan("dora", lora + outputs, 2 * (lora + outputs) + norms),
        plan(
            "bottleneck", adapters * (matrices + bottleneck + shape.width), 2 * adapters * matrices
        ),
        plan(
            "prefix",
            virtual * shape.kv_per_token,
            4 * virtual * shape.layers * shape.heads * shape.head_dim,
        ),
        plan("prompt", virtual * shape.width, 2 * body * virtual // work.length),
    ]

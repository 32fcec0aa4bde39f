"""Load a checkpoint in float32, in the class that an adapter was trained in."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from adapterctl.adapters.peft_layers import import_bitsandbytes, to_torch
from adapterctl.adapters.updates import Replacement
from adapterctl.checkpoints.architectures import model_class, quietly
from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY, Scheme, packed_weights
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.errors import AdapterctlError, InputError, size
from adapterctl.runtime.attaching import Attachment


@dataclass(frozen=True, slots=True)
class Reference:
    """What an output is judged against: adapters, and the base as they were trained on it."""

    base: Checkpoint
    scheme: Scheme | None  # The base's quantisation, whether stored or applied on loading.
    layout: Layout
    attachments: Sequence[Attachment]
    trust_remote_code: bool

    @property
    def resized(self) -> dict[str, int]:
        return {k: n for found in self.attachments for k, n in found.binding.resized.items()}


def torch_dtype(checkpoint: Checkpoint) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, FLOAT_NAMES[checkpoint.dtype])
    return dtype


def require_memory(reference: Reference, hint: str) -> None:
    needed = 4 * sum(math.prod(found.shape) for found in reference.layout.parameters.values())
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"Running {reference.base.label} in float32 takes {size(needed)} of memory, "
            f"and {size(available)} is free.",
            hint=hint,
        )


@contextmanager
def inference(hint: str = "") -> Iterator[None]:
    """The setting for loading and running models, which leaves the caller's own as it was."""
    import_bitsandbytes()
    try:
        with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except (AdapterctlError, MemoryError):
        raise
    except Exception as error:  # A model's own forward pass can raise anything.
        raise InputError(
            "transformers could not run the models.", [f"{type(error).__name__}: {error}"], hint
        ) from error


def running(reference: Reference) -> AbstractContextManager[None]:
    """`inference`, for `verify`."""
    hint = "--quick checks the digests without running a model."
    require_memory(reference, hint)
    return inference(hint)


def load(
    checkpoint: Checkpoint, reference: Reference, is_base: bool = False
) -> tuple[Any, set[str]]:
    """The model, and the parameters that the checkpoint did not supply."""
    found = model_class(checkpoint, reference.layout.role, reference.trust_remote_code)
    if found is None:
        own_code = "auto_map" in checkpoint.config and not reference.trust_remote_code
        raise InputError(
            f"transformers does not know the architecture of {checkpoint.label}, so can't run it.",
            hint="Its own code runs with --trust-remote-code." if own_code else "",
        )
    kind, config = found
    quantised = CONFIG_KEY in checkpoint.config
    if is_base and (labels := reference.resized.get("labels")):
        config.num_labels = labels
    if is_base and quantised:  # transformers can't start a new head in a quantised layer.
        packed = {reference.layout.place(f"{name}.weight") for name in packed_weights(checkpoint)}
        config.quantization_config["llm_int8_skip_modules"] = [
            Place(name).module
            for name, found in reference.layout.parameters.items()
            if found.kind in ("linear", "transposed") and Place(name) not in packed
        ]
    torch.manual_seed(0)  # Whatever is missing then starts the same in every model.
    model, report = kind.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=torch_dtype(checkpoint) if quantised else torch.float32,
        device_map="cpu" if quantised else None,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if quantised:
        from adapterctl.runtime.quantisation import decode_layers

        decode_layers(model, torch_dtype(checkpoint))
        torch.nn.Module.float(model)  # transformers' own `float` refuses, thinking it still packed.
    unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model.eval().requires_grad_(False), unfilled


def load_base(reference: Reference) -> tuple[Any, set[str]]:
    """The base as training saw it, with the new heads and resized tables that it needs to run."""
    base = reference.base
    model, unfilled = load(base, reference, is_base=True)
    rows = reference.resized.get("vocabulary")
    if rows and rows != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
        unfilled |= {
            n for n, p in reference.layout.parameters.items() if p.sized_by == "vocabulary"
        }
    if reference.scheme and CONFIG_KEY not in base.config:
        from adapterctl.runtime.quantisation import round_trip

        names = [name for name, found in reference.layout.parameters.items() if found.quantised]
        round_trip(model, set(names) - unfilled, reference.scheme, torch_dtype(base))
    state, filled = model.state_dict(), set()
    for bound in (bound for found in reference.attachments for bound in found.binding.bound):
        if isinstance(bound.update, Replacement) and bound.place.parameter in unfilled:
            state[bound.place.parameter].copy_(to_torch(bound.update.tensor))
            filled.add(state[bound.place.parameter].data_ptr())
    return model, {n for n in unfilled if n in state and state[n].data_ptr() not in filled}

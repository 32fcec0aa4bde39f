"""Adapters that were trained on an altered base, converted to plain LoRA on the original.

PiSSA and its kin train ``(W - s B0 A0) + s B A``, which is ``W + s [B, -B0] [A; A0]``.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from adapterctl.adapters import settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.tensors import Float32Array

Factors = tuple[Float32Array, Float32Array]
"""``down`` and ``up``, whose product is what was taken out of the base."""


def _principal(weight: Float32Array, rank: int) -> Factors:
    """The best approximation of that rank. The Gram matrix's top eigenvectors give it cheaply."""
    from scipy.linalg import eigh

    tall = weight.shape[0] > weight.shape[1]
    wide = (weight.T if tall else weight).astype(np.float64)
    top = (max(len(wide) - rank, 0), len(wide) - 1)
    basis = eigh(wide @ wide.T, subset_by_index=top, overwrite_a=True, check_finite=False)[1]
    down, up = (basis.T @ wide).astype(np.float32), basis.astype(np.float32)
    return (up.T, down.T) if tall else (down, up)


def _leading(weight: Float32Array, rank: int) -> Factors:
    """The first ``rank`` terms of the QR decomposition, which depend on that many columns."""
    basis = np.linalg.qr(weight[:, :rank].astype(np.float64)).Q
    return (basis.T @ weight).astype(np.float32), basis.astype(np.float32)


RECOMPUTED = ("pissa", "olora")


def alters_base(adapter: Adapter) -> bool:
    return adapter.method == "LORA" and adapter.initialisation not in settings.HARMLESS_STARTS


def problems(adapter: Adapter, initial: Adapter | None) -> list[str]:
    start = adapter.initialisation
    if not alters_base(adapter):
        unneeded = "It was trained on the base as it is, so it takes no --initial-adapter."
        return [unneeded] if initial else []
    if start == "loftq":
        return [
            "LoftQ trained it on a base that LoftQ itself quantised. Give that saved model as "
            "--base, and set init_lora_weights to true in the adapter's config."
        ]
    if initial is None:
        if start in RECOMPUTED:
            return []
        return [
            f"init_lora_weights={start} altered the base in a way that can't be recomputed. Pass "
            "the adapter as it was before training as --initial-adapter, or save it again with "
            "path_initial_model_for_weight_conversion."
        ]
    shapes = [
        {key: t.shape for key, t in a.tensors.items() if ".lora_" in key}
        for a in (adapter, initial)
    ]
    if shapes[0] != shapes[1]:
        return [f"{initial.label} has other modules or ranks, so it is not its initial adapter."]
    return initial.problems


def as_plain(
    adapter: Adapter, update: LowRank, initial: Adapter | None, weight: Callable[[], Float32Array]
) -> LowRank:
    """``weight`` reads the module's base weight, as (out, in)."""
    if initial is not None and update.keys:
        down, up = (initial.tensors[key].values() for key in update.keys)
        down, up = down.reshape(update.down.shape), up.reshape(update.up.shape)
    elif adapter.initialisation == "pissa":
        down, up = _principal(weight(), update.rank)
        up = up / np.float32(update.scale)  # PiSSA's factors allow for the scale; OLoRA's do not.
    else:
        down, up = _leading(weight(), update.rank)
    return replace(
        update, down=np.vstack([update.down, down]), up=np.hstack([update.up, -up]), keys=None
    )

"""The processor that kernels are compiled for."""

import functools
import os
from typing import NamedTuple


class Target(NamedTuple):
    triple: str
    name: str
    features: str  # Empty where LLVM can't list them. The name then implies them.


@functools.cache
def target() -> Target:
    """This machine, with numba's own overrides."""
    import llvmlite.binding as llvm

    name = os.environ.get("NUMBA_CPU_NAME")
    features = "" if name else llvm.get_host_cpu_features().flatten()
    return Target(
        llvm.get_process_triple(),
        name or llvm.get_host_cpu_name(),
        os.environ.get("NUMBA_CPU_FEATURES", features),
    )


def has_half_instructions() -> bool:
    return _has("f16c") or target().triple.startswith(("aarch64", "arm64"))


@functools.cache
def lanes() -> int:
    """Columns of the product that are computed together, which affects no result.

    Fewer would leave the multipliers idle while each sum waits for its last step, and more would
    not fit in the registers.
    """
    return 64 if _has("avx512f") else 16


def _has(feature: str) -> bool:
    return f"+{feature}" in target().features.split(",")

"""The values that bitsandbytes' codes stand for, before scaling."""

import functools

import numpy as np

from adapterctl.checkpoints.tensors import Float32Array

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / np.float32(12)

FOUR_BIT: dict[str, Float32Array] = {
    "nf4": np.array(_NF4, np.float32),
    "fp4": np.concatenate([_FP4, 0 - _FP4]),
}


@functools.cache
def nested() -> Float32Array:
    """The 256 levels of nested scales: 0, 1, and twice as many in each decade as in the last."""
    levels = [np.array([0, 1], np.float32)]
    for decade in range(7):
        count = 2**decade
        # As torch.linspace does it: in float32 steps, from the nearer end.
        start, index = np.float64(np.float32(0.1)), np.arange(count + 1)
        step = np.float64((np.float32(1) - np.float32(0.1)) / np.float32(count))
        edges = np.where(index < (count + 1) // 2, start + step * index, 1 - step * (count - index))
        middles = (edges[:-1].astype(np.float32) + edges[1:].astype(np.float32)) / np.float32(2)
        values = np.float32(10.0 ** (decade - 6)) * middles
        levels += [values, -values]
    return np.sort(np.concatenate(levels))
